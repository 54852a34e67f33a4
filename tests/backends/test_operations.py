from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from support import relative_error
from support.sweeps import sweep

from puna.backends.cases import CASES, CompiledCase
from puna.backends.cpu import CpuBackend
from puna.backends.cpu.target import supported
from puna.backends.cpu.weight_cache import WeightCache
from puna.backends.reference import ReferenceBackend
from puna.graph import ops
from puna.graph.value import Op

# Long runs, short ones that cross a page and an attention block, and every size of register tile.
STEPS = [
    [range(250), range(1), range(20)],
    [range(250, 263), range(1, 3), range(20, 21)],
    *([range(0), range(n * (n - 1) // 2 + 3, n * (n + 1) // 2 + 3)] for n in range(1, 8)),
    [range(263, 530), range(31, 66)],
    [range(530, 531), range(66, 67), range(21, 22)],
]
TARGETS = {target.name: target for target in supported()}
BEST = next(iter(TARGETS))
# One format for each way of unpacking, each range of codes and each size of group.
KINDS = ["F32", "F16", "BF16", "Q4_0", "Q5_1", "Q8_0", "Q2_K", "Q4_K", "Q6_K", "Q1_0", "IQ4_NL", "NVFP4", "IQ3_XXS"]


def is_quick(pair):
    case, target = pair
    return target == BEST and (case.operation not in ("Embed", "MatMul", "ExpertMatMul") or case.variant in KINDS)


PAIRS = sweep([(case, name) for case in CASES for name in TARGETS], quick=is_quick)


@cache
def expected(case):
    compiled = CompiledCase(case, ReferenceBackend())
    return [compiled.run(spans) for spans in STEPS]


@pytest.mark.parametrize(("case", "target"), PAIRS, ids=str)
def test_matches_the_reference_and_writes_nowhere_else(case, target):
    compiled = CompiledCase(case, CpuBackend(TARGETS[target], threads=2))
    arena = compiled.program.memory
    for spans, wanted in zip(STEPS, expected(case)):
        arena[:] = 255  # not a number, so that reading what was never written shows too
        assert relative_error(compiled.run(spans), wanted) <= case.tolerance
        assert (arena[~writable(compiled, rows=len(wanted))] == 255).all()


def writable(compiled, rows):
    arena = compiled.program.memory
    allowed = np.zeros(len(compiled.program.memory), bool)
    for storage in compiled.program.schedule.users:
        stride = storage.row_stride or storage.thread_stride
        count = 2 if storage.thread_stride else rows if storage.rows == compiled.step.capacity else storage.rows
        start = storage.address - arena.ctypes.data
        np.lib.stride_tricks.as_strided(allowed[start:], (count, storage.row_bytes), (stride, 1))[:] = True
    return allowed


CAUSAL = [c for c in CASES if not any(word in c.variant for word in ("bidirectional", "source", "relative"))]


@pytest.mark.parametrize(
    "case", sweep([case for case in CAUSAL if case.operation not in ("Embed", "SelectOutputs")], every=3), ids=str
)
def test_bits_do_not_depend_on_threads_chunks_neighbours_or_mapping(case):
    whole = CompiledCase(case, CpuBackend(TARGETS[BEST], threads=1)).run([range(300)])
    compiled = CompiledCase(case, CpuBackend(TARGETS[BEST], threads=3, weight_cache=WeightCache()))
    cuts = [0, 1, 3, 6, 10, 15, 21, 28, 50, 250, 255, 256, 257, 270, 300]
    pieces = [compiled.run([range(a, b), range(i, i + 1)])[: b - a] for i, (a, b) in enumerate(pairwise(cuts))]
    np.testing.assert_array_equal(np.concatenate(pieces), whole)


def test_every_operation_has_a_case():
    kinds = {*Op.__subclasses__(), *ops.SequenceOp.__subclasses__()} - {ops.SequenceOp}
    used = {type(value.op) for case in CASES for value in CompiledCase(case, ReferenceBackend()).graph.values}
    assert kinds - used == {ops.Sample, ops.GraphInput, ops.GraphOutput}  # which have tests of their own
