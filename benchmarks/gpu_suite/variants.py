"""Other values for the GPU back end's constants, which only a real card can choose among. Each is checked and timed."""

import os
import tempfile
from contextlib import ExitStack
from unittest import mock

from gpu_suite import checks, launches, models
from gpu_suite.runner import Part
from puna.backends.gpu.matmul import MMA_TILES
from puna.backends.gpu.packing import PANEL

_MODEL = "4 layers of 7B Q4_0"


def _gemv_threads(threads):
    return {"gemv.THREADS": threads, "gemv._THREADS_PER_ROW": threads // PANEL}


def _large_tile(**changes):
    return {"matmul.MMA_TILES": (MMA_TILES[0], MMA_TILES[1]._replace(**changes))}


VARIANTS = {
    "as it is": {},
    "GEMV with 128 threads": _gemv_threads(128),
    "GEMV with 512 threads": _gemv_threads(512),
    "GEMV with 8 rows a pass": {"matmul._GEMV_BATCH": 8},
    "GEMM from 5 rows": {"matmul.MAX_GEMV_ROWS": 4},
    "large tiles from 33 rows": {"matmul._LARGE_FROM": 33},
    "small tiles throughout": {"matmul._LARGE_FROM": 513},
    "MMA tiles of 128 by 64": _large_tile(tokens=64),
    "MMA tiles of 64 by 64": _large_tile(rows=64, tokens=64, subblocks=4),
    "MMA tiles 32 deep": _large_tile(subblocks=1),
    "attention in 8 splits": {"descriptor._MAX_SPLITS": 8},
    "attention shared from 9 tokens": {"attention._MAX_DECODE_TOKENS": 8},
}


def patched(name):
    stack = ExitStack()
    for constant, value in VARIANTS[name].items():
        stack.enter_context(mock.patch(f"puna.backends.gpu.{constant}", value))
    return stack


def variant(setup, name):
    """The cache's key cannot see a patch, so these kernels get a home of their own, and a process too."""
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, PUNA_HOME=home), patched(name):
        for case in ("MatMul Q4_0", "Attention causal"):
            yield from checks.operation(setup, case)
        with launches.spying(setup) as spy, models.load_on_gpu(setup, _MODEL) as model:
            for step in launches.steps(setup, model):
                yield step | {"microseconds": round(spy.microseconds(len(spy.launches), 1 if setup.tiny else 9), 1)}


def variant_parts(setup):
    names = [name for name in VARIANTS if setup.driver == "cuda" or not name.startswith("MMA")]
    return [Part(name, "variants.variant", [name]) for name in names]
