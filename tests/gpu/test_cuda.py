"""The CUDA path without a GPU: its PTX runs in an interpreter, and NVIDIA's assembler takes it."""

import gc
import re
import shutil
import subprocess
import threading
from contextlib import nullcontext

import numpy as np
import pytest
from support import ptx
from support.cuda import RESULT, stand_in
from support.gpus import BY_NAME, EVERY_SIZE, FEW, HALF_ROUNDING, LARGE, MIDDLE, ONE, assert_matches
from support.sweeps import sweep

from puna.backends import devices
from puna.backends.cases import CASES, CompiledCase, harness
from puna.backends.gpu import GpuBackend, check, cuda, weights
from puna.backends.gpu.workgroup import Workgroup
from puna.backends.reference import ReferenceBackend
from puna.errors import DeviceError, ResourceError
from puna.kernels.ir import F32
from puna.kernels.ptx import compile_ptx
from puna.kernels.threads import Words, barrier, shared, trace_kernel, workgroup_id
from puna.quant import FORMATS

ARCHITECTURES = ("sm_80", "sm_90", "sm_120")
MOST_SPILLED = 64  # bytes of a thread, at the 128 registers that let two workgroups share a multiprocessor
# Attention's options change a few lines of one kernel, and the tests of WebGPU have them all.
OPERATIONS = [
    *(case for case in CASES if case.operation not in ("Embed", "MatMul", "ExpertMatMul", "Attention")),
    *(BY_NAME[f"Attention {name}"] for name in ("sinks", "relative bias", "latent q4_0 cache")),
    *(BY_NAME[name] for name in ("MatMul F32", "MatMul F16", "MatMul Q4_K", "ExpertMatMul Q4_K, an input each")),
]


def assemble(texts, folder):
    """The bytes that any kernel spills on any architecture. They are put in one file, which is quicker."""
    if not shutil.which("ptxas"):
        pytest.skip("ptxas, from NVIDIA's package nvidia-cuda-nvcc, is not on the path")
    head = texts[0][: texts[0].index("\n", texts[0].index(".address_size"))]
    bodies = (re.sub(r"\b(kernel|table\d)", rf"\g<1>_{i}", text[len(head) :]) for i, text in enumerate(texts))
    (source := folder / "kernels.ptx").write_text(head + "".join(bodies))
    spilled = []
    for architecture in ARCHITECTURES:
        command = ["ptxas", "--verbose", "--warning-as-error", "-arch", architecture, source, "-o", folder / "kernels"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        spilled += re.findall(r"(\d+) bytes spill stores", done.stderr)
    assert len(spilled) == len(ARCHITECTURES) * len(texts)
    return max(map(int, spilled))


@pytest.fixture(scope="module")
def card():
    return stand_in(), cuda.devices()[0]


def run_and_assemble(card, case, steps, folder):
    driver, device = card
    known = len(driver.texts)
    for some in [steps] if "MatMul" not in case.operation else ([spans] for spans in steps):
        rounds = "MatMul" in case.operation and some[0] in (LARGE, MIDDLE) and case.variant != "F32"
        assert_matches(case, device, some, HALF_ROUNDING if rounds else None)
    if driver.texts[known:]:
        assert assemble(driver.texts[known:], folder) <= MOST_SPILLED


@pytest.mark.parametrize("case", sweep(OPERATIONS, every=8), ids=str)
def test_operations(card, case, tmp_path):
    run_and_assemble(card, case, EVERY_SIZE, tmp_path)


@pytest.mark.parametrize("name", sweep(FORMATS, every=8))
def test_formats(card, name, tmp_path):
    run_and_assemble(card, BY_NAME[f"MatMul {name}"], [MIDDLE, ONE], tmp_path)


def exchange(workgroup, out, wait):
    scratch = shared(F32, 32) if workgroup.threads > 1 else out
    scratch[own := workgroup.thread + workgroup_id(0)] = 1.0
    if wait:
        barrier()
    out[32 + own] = scratch[own ^ 1]


@pytest.mark.parametrize(("workgroups", "threads", "wait"), [(1, 32, False), (1, 32, True), (32, 1, True)])
def test_the_interpreter_finds_races(workgroups, threads, wait):
    """A barrier orders the threads of one workgroup, and nothing orders workgroups."""
    kernel = trace_kernel(lambda arrays: exchange(Workgroup(threads), Words(arrays[0], F32), wait), 1, threads)
    with nullcontext() if wait and workgroups == 1 else pytest.raises(AssertionError, match="a race"):
        ptx.Kernel(compile_ptx(kernel)).launch((workgroups, 1, 1), threads, [1 << 32], {1: np.zeros(256, np.uint8)})


@pytest.mark.slow
def test_sampling(tmp_path):
    driver = stand_in()
    np.testing.assert_array_equal(check.draws(GpuBackend(cuda.devices()[0])), check.draws(ReferenceBackend()))
    assert assemble(driver.texts, tmp_path) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [*map(BY_NAME.get, ["MatMul Q4_0", "Attention causal", "LinearRecurrence delta rule"]), check.SAMPLE],
    ids=str,
)
def test_kernels_of_a_real_size_keep_to_their_registers(case, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "random_weights", lambda *arguments: np.zeros(0, np.uint8))
    monkeypatch.setattr(weights, "_pieces", lambda *arguments: [])
    driver = stand_in()
    program = CompiledCase(case, GpuBackend(cuda.devices()[0]), large=True).program
    for rows in (1, 4, 32, 512):
        program.recorded(rows, rows)
    assert assemble(driver.texts, tmp_path) <= (MOST_SPILLED if case is check.SAMPLE else 0)  # 1,024 threads sample


def test_a_step_is_one_graph_that_is_replayed_from_any_thread():
    driver = stand_in()
    compiled = CompiledCase(BY_NAME["Norm centred"], GpuBackend(cuda.devices()[0]))
    right = CompiledCase(BY_NAME["Norm centred"], ReferenceBackend())
    compiled.run(FEW)
    results = []
    (thread := threading.Thread(target=lambda: results.append(compiled.run([range(9, 15)])))).start()
    thread.join()
    np.testing.assert_allclose(results[0], right.run([range(9, 15)]), atol=1e-5)
    assert len(driver.launched) == 2 and len(set(driver.launched)) == 1


def test_memory_and_graphs_are_given_back():
    driver = stand_in()
    CompiledCase(BY_NAME["CausalConv"], GpuBackend(cuda.devices()[0])).run(ONE)
    gc.collect()
    assert not driver.memory[0] and {kind.__name__ for _, kind, _ in driver.objects.values()} == {
        "CUmodule",
        "CUfunction",
    }


def test_an_old_card_does_not_hide_a_new_one(caplog):
    stand_in(cards=2, old=[0])
    assert [device.name for device in devices.find("cuda", named=True)] == ["Stand-in 1 through CUDA"]
    assert "Stand-in 0 has compute capability 7.5" in caplog.text


@pytest.mark.filterwarnings("error")  # as an exception in a finalizer becomes
def test_a_fault_is_reported_once_and_memory_may_run_out_in_any_call():
    driver = stand_in()
    compiled = CompiledCase(BY_NAME["Softmax"], GpuBackend(cuda.devices()[0]))
    driver.failure = RESULT.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(ResourceError, match="has run out of memory; close"):
        compiled.program.recorded(1, 1)
    driver.failure = RESULT.CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(DeviceError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        compiled.run(ONE)
    del compiled
    gc.collect()


def test_failures_name_their_cause():
    stand_in(memory=100_000)
    with pytest.raises(ResourceError, match="Stand-in 0 through CUDA has run out of memory"):
        CompiledCase(BY_NAME["MatMul Q4_0"], GpuBackend(cuda.devices()[0]))
    stand_in(old=[0])
    with pytest.raises(DeviceError, match=r"compute capability 7\.5, and puna needs 8\.0"):
        devices.find("cuda", named=True)
    stand_in(cards=0)
    with pytest.raises(DeviceError, match="CUDA_ERROR_NO_DEVICE"):
        devices.find("cuda", named=True)
    from cuda.bindings import driver as real

    gc.collect()
    cuda.driver = real
    with pytest.raises(DeviceError, match="NVIDIA's driver is not installed"):
        devices.find("cuda", named=True)
