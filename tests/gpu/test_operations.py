import copy
from itertools import pairwise

import numpy as np
import pytest
from support.gpus import BY_NAME, FEW, HALF_ROUNDING, MIDDLE, ONE, assert_matches, web
from support.sweeps import sweep

from puna.backends.cases import CASES, Case, CompiledCase
from puna.backends.gpu import GpuBackend, gemm
from puna.backends.gpu.lowering import lower
from puna.backends.reference.operations import compute
from puna.graph import ops
from puna.graph.value import constant, derive
from puna.kernels.ir import F32, U32
from puna.kernels.language import loop
from puna.kernels.threads import barrier, half_of, shared, thread_id
from puna.kernels.values import Var
from puna.quant import FORMATS

WEIGHTS = ("Embed", "MatMul", "ExpertMatMul")
THOROUGH = ("F16", "Q4_0", "Q6_K")


def test_every_operation_has_a_kernel():
    assert set(compute.registry) <= set(lower.registry)


@pytest.mark.parametrize("case", sweep([case for case in CASES if case.operation not in WEIGHTS], every=8), ids=str)
def test_operations_match_the_reference(case):
    assert_matches(case, web())


@pytest.mark.parametrize("name", sweep([name for name in FORMATS if name not in THOROUGH], every=8))
def test_each_format_streams_and_decodes(name):
    """Tiles decode as `Embed` does, and experts differ from plain products only in where they look."""
    assert_matches(BY_NAME[f"MatMul {name}"], web(), [ONE])
    assert_matches(BY_NAME[f"Embed {name}"], web(), [MIDDLE])


@pytest.mark.parametrize(
    "case",
    sweep([c for c in CASES if c.operation in WEIGHTS and c.variant not in set(FORMATS) - {*THOROUGH}], every=8),
    ids=str,
)
def test_products_of_every_size(case):
    assert_matches(case, web())


def many_inputs(builder):
    halves = [sum((builder.input(83) for _ in range(5)), constant(builder.normal(83))) for _ in range(2)]
    return halves[0] * halves[1] + builder.input(1)


def test_a_formula_may_have_more_inputs_than_a_kernel_has_arrays(monkeypatch):
    monkeypatch.setattr(web(), "traits", web().traits._replace(arrays=7))  # the fewest that WebGPU promises
    case = Case("Elementwise", "many inputs", many_inputs)
    assert max(len(value.inputs) for value in CompiledCase(case, GpuBackend(web())).graph.values) > web().traits.arrays
    assert_matches(case, web(), [FEW])


def joined(builder):
    x = builder.exact_input(96)
    formats = [FORMATS[name] for name in ("Q4_0", "F16", "Q4_0")]
    parts = [derive(ops.MatMul(builder.weight(f, rows, 96)), x, width=rows) for f, rows in zip(formats, (70, 5, 90))]
    return derive(ops.Concat(), *parts, width=165)


@pytest.mark.slow
@pytest.mark.parametrize("case", [Case("MatMul", "joined", joined), BY_NAME["ExpertMatMul Q4_0"]], ids=str)
def test_a_weight_may_be_larger_than_a_binding(case):
    backend = GpuBackend(device := web())
    backend._weights._heap = copy.copy(backend._heap)
    backend._weights._heap.device = small = copy.copy(device)
    small.largest_block = 16 * 96 * 4  # one stripe of the inputs
    whole = CompiledCase(case, GpuBackend(device))
    cut = CompiledCase(case, backend)
    for spans in (MIDDLE, FEW):
        np.testing.assert_array_equal(cut.run(spans), whole.run(spans))
    assert all(len(chunks) > 1 for (first, *_), chunks in backend._weights._chunks.values() if first.format.quantized)
    assert_matches(case, device, [FEW])


@pytest.mark.parametrize(
    "name", ["MatMul Q4_0", "MatMul F16", "ExpertMatMul Q6_K", "Attention causal", "LinearRecurrence delta rule"]
)
def test_bits_do_not_depend_on_the_batch_in_small_steps(name):
    def pieces(cuts, others):
        compiled = CompiledCase(BY_NAME[name], GpuBackend(web()))
        steps = [[range(a, b), range(i * others, (i + 1) * others)] for i, (a, b) in enumerate(pairwise(cuts))]
        return np.concatenate([compiled.run(spans)[: len(spans[0])] for spans in steps])

    np.testing.assert_array_equal(pieces([0, 1, 3, *range(7, 80, 12)], 4), pieces(range(80), 0))


def emulated(scratch, a, b, sums):
    """`mma`, as its description has it, through shared memory."""
    thread = thread_id()
    for i, word in enumerate((*a, *b)):
        scratch[thread * 6 + i] = word
    barrier()
    warp = scratch + thread // 32 * 192
    group = thread % 32 // 4
    within = thread % 4
    totals = [Var(x) for x in sums]
    for word in loop(8):
        for i, total in enumerate(totals):
            left = warp[(4 * group + word % 4) * 6 + word // 4 * 2 + i // 2]
            right = warp[(4 * (2 * within + i % 2) + word % 4) * 6 + 4 + word // 4]
            total += half_of(left, 0) * half_of(right, 0) + half_of(left, 1) * half_of(right, 1)
    barrier()
    return [total.get().view(F32) for total in totals]


def test_the_tensor_core_product_with_its_instruction_emulated(monkeypatch):
    begin = gemm._MmaTile.__init__

    def with_scratch(tile, workgroup, shape):
        scratch = shared(U32, 6 * workgroup.threads)
        monkeypatch.setattr(gemm, "mma", lambda *operands: emulated(scratch, *operands))
        begin(tile, workgroup, shape)

    monkeypatch.setattr(gemm._MmaTile, "__init__", with_scratch)
    monkeypatch.setattr(web(), "traits", web().traits._replace(tensor_cores=True))
    assert_matches(BY_NAME["MatMul Q6_K"], web(), [MIDDLE], tolerance=2 * HALF_ROUNDING)  # WebGPU may round down
    assert gemm.mma.__name__ == "<lambda>"
