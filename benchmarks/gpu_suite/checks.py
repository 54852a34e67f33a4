"""The checks that need neither PyTorch nor transformers."""

import os
import platform
import shutil
import subprocess
from dataclasses import replace
from importlib.metadata import distributions

import numpy as np

import puna
from gpu_suite import models
from gpu_suite.runner import Part
from puna.backends import devices
from puna.backends.cases import CASES
from puna.backends.cases.agreement import worst_error
from puna.backends.gpu import GpuBackend, check
from puna.system import usable_cores
from puna.workshop.bench import machine

# Each size takes other kernels.
_STEPS = [[range(125), range(1), range(20)], [range(125, 145)], [range(145, 150), range(1, 3)], [range(150, 151)]]
_BY_NAME = {repr(case): case for case in CASES}
_PACKAGES = {"cuda-bindings", "llvmlite", "numpy", "tokenizers", "torch", "transformers", "wgpu"}
_CARD_FACTS = "name,driver_version,memory.total,clocks.max.sm,clocks.max.memory,power.limit"
# initcheck would find nothing, since puna zeroes all that it allocates.
_SANITIZERS = ("memcheck", "racecheck", "synccheck")
# puna checks the status of each call itself, and Python's imports may outlast the wait for the first one.
_SANITIZER_FLAGS = (
    "--error-exitcode",
    "86",
    "--print-limit",
    "5",
    "--report-api-errors",
    "no",
    "--launch-timeout",
    "0",
)


def compared(what, error, bound):
    return {"of": what, "error": float(error), "bound": bound, "right": bool(error <= bound)}


def first_device(setup):
    return devices.find(setup.driver, named=True)[0]


def environment(setup):
    yield {"puna": puna.__version__, "software": machine.software(), "system": platform.platform()}
    yield {"processor": machine.processor_name(), "cores": usable_cores(), "threads": os.cpu_count()}
    # Of two with one name, the earlier on the path is the one that is imported.
    yield {each.name: each.version for each in reversed(list(distributions())) if each.name in _PACKAGES}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", f"--query-gpu={_CARD_FACTS}", "--format=csv"]
        yield {"nvidia-smi": subprocess.run(query, capture_output=True, text=True).stdout}


def first_use(setup):
    """It includes sampling."""
    device = first_device(setup)
    yield {"device": device.identity, "imitated": device.imitated}
    check.verify(device)


def small_model(setup):
    """Through the whole engine, by both kinds of matrix product. Activations of 8 bits cost a hundredth or two."""
    setup = replace(setup, tiny=True)
    with models.load_on_gpu(setup, "7B Q4_0") as gpu, models.load(setup, "7B Q4_0", device="reference") as reference:
        for count, bound in ((40, 1e-2), (3, 5e-2)):
            ours, right = (model.logits(list(range(count))) for model in (gpu, reference))
            yield compared(f"{count} tokens", np.linalg.norm(ours - right) / np.linalg.norm(right), bound)
        written = gpu.generate([1, 2, 3], max_tokens=4, ignore_eos=True).tokens
        yield {"decoded": written, "right": len(written) == 4}


def operation(setup, name):
    """Tensor cores round to float16, and a quantized cache can round the other way."""
    case = _BY_NAME[name]
    device = first_device(setup)
    rounds = (device.traits.tensor_cores and "MatMul" in case.operation) or "cache" in case.variant
    yield compared(name, worst_error(case, GpuBackend(device), _STEPS), 1e-3 if rounds else 1e-5)


def operation_parts(setup):
    return [Part(f"operation {name}", "checks.operation", [name]) for name in _BY_NAME]


def sanitizer_parts(setup):
    """Each runs in a process of its own, so that a finding names its operation."""
    if setup.driver != "cuda":
        return
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if not (program := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)):
        raise FileNotFoundError("compute-sanitizer, of the CUDA toolkit, is neither on the PATH nor under CUDA_HOME")
    parts = [
        Part("first use", "checks.first_use"),
        Part("a small model", "checks.small_model"),
        *operation_parts(setup),
    ]
    for tool in _SANITIZERS:
        command = [program, "--tool", tool, *_SANITIZER_FLAGS]
        yield from (replace(part, name=f"{tool} {part.name}", tool=command) for part in parts)
