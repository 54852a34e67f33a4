import ctypes
import math

import numpy as np
import pytest

from puna.kernels import maths
from puna.kernels.ir import ADDRESS
from puna.kernels.language import trace, vectors
from puna.kernels.native import compile_object, host, load_object
from puna.kernels.values import Pointer, element_of


def apply(function, x, dtype=np.float32):
    result = np.empty(len(x), dtype)

    def body(source, out):
        for at, lanes in vectors(len(x), 8):
            numbers = Pointer(source.op, element_of(x.dtype)).load(at, lanes)
            Pointer(out.op, element_of(result.dtype))[at] = function(numbers)

    address = load_object(compile_object(trace(body, [ADDRESS, ADDRESS]), host()))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address)(x.ctypes.data, result.ctypes.data)
    return result


SIGNED = np.concatenate([sign * np.geomspace(1e-6, 80, 5001, dtype=np.float32) for sign in (1, -1)])


@pytest.mark.parametrize(
    ("function", "exact", "x"),
    [
        (maths.exp, np.exp, SIGNED),
        (maths.log, np.log, np.geomspace(1e-37, 1e38, 9999, dtype=np.float32)),
        (maths.sigmoid, lambda x: 1 / (1 + np.exp(-x)), SIGNED),
        (maths.softplus, lambda x: np.logaddexp(0, x), SIGNED),
        (maths.tanh, np.tanh, SIGNED),
    ],
)
def test_relative_error_is_a_few_units_in_the_last_place(function, exact, x):
    np.testing.assert_allclose(apply(function, x), exact(x.astype(float)), rtol=1e-6)


def test_erf():
    np.testing.assert_allclose(apply(maths.erf, SIGNED), [math.erf(x) for x in SIGNED], atol=6e-7)


def test_exp_is_exact_where_attention_relies_on_it():
    assert apply(maths.exp, np.float32([0, -0.0, -88, -1e30, -np.inf])).tolist() == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(("index", "exact"), [(0, np.cos), (1, np.sin)])
def test_angles_as_large_as_any_position(index, exact):
    x = np.geomspace(1e-5, 2**24, 9999, dtype=np.float32)
    np.testing.assert_allclose(apply(lambda x: maths.cosine_and_sine(x)[index], x), exact(x.astype(float)), atol=1e-7)


def test_every_float16_widens_as_in_numpy():
    bits = np.arange(2**16).astype(np.uint16)
    np.testing.assert_array_equal(apply(maths.widen_half, bits), bits.view(np.float16).astype(np.float32))


def test_narrowing_rounds_as_in_numpy_even_at_ties():
    halves = np.arange(0x7C00).astype(np.uint16).view(np.float16).astype(np.float32)
    middles = (halves[1:] + halves[:-1]) / 2
    x = np.concatenate([halves, -middles, np.nextafter(middles, 0), np.nextafter(middles, np.inf)])
    np.testing.assert_array_equal(apply(maths.narrow_half, x, np.uint16), x.astype(np.float16).view(np.uint16))
