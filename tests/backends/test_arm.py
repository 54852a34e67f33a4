"""The Arm targets, detected, loaded and run by a real aarch64 Python under qemu-user.

PUNA_TEST_ARM names the folder that .ci/run fills with that Python. LLVM is slow when emulated, so most kernels are
compiled here into the cache that both share.
"""

import json
import os
import subprocess
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from support.kernels import SAMPLER, routines, tolerance

import puna
from puna.backends.cpu import calls
from puna.kernels.native import Processor

ROOT = os.environ.get("PUNA_TEST_ARM")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ROOT, reason="PUNA_TEST_ARM is not set")]

# Each target runs on the least core that has it, where an instruction from a better one is illegal.
CORES = {"neon-i8mm": "max,pauth=off,sve=off", "neon-dotprod": "neoverse-n1", "portable": "cortex-a53"}
# Only a native compiler can pin values to registers, so this case is left to the emulated one.
COMPILED_THERE = "MatMul Q8_0"
# Codes with a zero point, with offsets, in small groups, from a table, and from a grid.
PRODUCTS = ["MatMul Q4_0", "MatMul Q4_K", "MatMul Q6_K", "MatMul MXFP4", "MatMul IQ2_XS"]
# These differ in nothing but the dot product, so each runs on one target.
CROSS_COMPILED = {
    "neon-i8mm": [*PRODUCTS, "ExpertMatMul Q4_0", "Attention causal", "CausalConv", "LinearRecurrence delta rule"],
    "neon-dotprod": [
        *PRODUCTS,
        "MatMul F16",
        "MatMul BF16",
        "Attention q8_0 cache",
        "Embed IQ4_NL",
        "ApplyRope halves",
    ],
    "portable": [
        "MatMul Q4_K",
        "Attention q4_0 cache",
        "Norm centred",
        "Softmax",
        "Elementwise erf",
        "Elementwise softplus",
        SAMPLER,
    ],
}


def emulated(target, *arguments):
    here = Path(__file__).parent
    folders = [Path(ROOT, "packages"), Path(puna.__file__).parents[1], here.parent]
    guest = {"LD_LIBRARY_PATH": f"{ROOT}/lib", "PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = ["qemu-aarch64", "-cpu", CORES[target], "-L", f"{ROOT}/aarch64-conda-linux-gnu/sysroot"]
    command += [f"{ROOT}/bin/python", here / "on_arm.py", *arguments]
    environment = os.environ | guest | {"OPENBLAS_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=environment, timeout=600))


@cache
def detected(target):
    return {
        name: Processor(found["triple"], found["name"], frozenset(found["features"]))
        for name, found in emulated(target).items()
    }


@pytest.mark.parametrize("target", CORES)
def test_each_core_gets_its_own_target_and_those_below(target):
    assert list(detected(target)) == list(CORES)[list(CORES).index(target) :]


@pytest.mark.parametrize("name", CORES)
def test_kernels_match_the_reference(name):
    target, needed = routines(name, detected(name)[name], CROSS_COMPILED[name])
    with patch.object(calls, "load_object", lambda code: 1):
        for routine in needed:
            calls.Library(target).address(routine)
    cases = [COMPILED_THERE, *CROSS_COMPILED[name]]
    errors = emulated(name, name, *cases)
    assert {case: errors[case] for case in cases if not all(e <= tolerance(case) for e in errors[case])} == {}
