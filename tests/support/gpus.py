"""Cases on a GPU. WebGPU's is whatever it offers, which in CI is Mesa's driver for processors."""

from functools import cache

import numpy as np
import pytest

from puna.backends.cases import CASES, CompiledCase
from puna.backends.gpu import GpuBackend, webgpu
from puna.backends.reference import ReferenceBackend
from support import relative_error

BY_NAME = {repr(case): case for case in CASES}
# Each size takes other kernels. The sequences cross pages, and the last two steps read what the others wrote.
LARGE = [range(125), range(1), range(20)]
MIDDLE = [range(125, 145), range(1, 4)]
FEW = [range(145, 150), range(4, 6), range(20, 21)]
ONE = [range(0), range(6, 7)]
EVERY_SIZE = [LARGE, MIDDLE, FEW, ONE]
HALF_ROUNDING = 2**-11  # tensor cores multiply float16


def web():
    if not webgpu.adapters():
        pytest.skip("WebGPU has no driver here; Debian's mesa-vulkan-drivers has one for processors")
    return webgpu.devices()[0]


@cache
def _expected(case, steps):
    compiled = CompiledCase(case, ReferenceBackend())
    return [compiled.run(spans) for spans in steps]


def assert_matches(case, device, steps=EVERY_SIZE, tolerance=None):
    compiled = CompiledCase(case, GpuBackend(device))
    for spans, wanted in zip(steps, _expected(case, tuple(map(tuple, steps)))):
        actual = compiled.run(spans)
        assert np.array_equal(actual, wanted) or relative_error(actual, wanted) <= (tolerance or case.tolerance)
