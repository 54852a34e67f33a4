"""Elementary float32 functions, built from plain arithmetic so that every kernel rounds them the same way."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from puna.kernels.ir import F32, F64, I32, I64, U16, U32, for_gpu
from puna.kernels.language import fma, maximum, minimum, select
from puna.kernels.threads import constants
from puna.kernels.values import Value, apply, constant

LARGEST_HALF = 65504.0
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float32's low bits


def nearest(x: Value) -> Value:
    """The nearest int32, with ties to even, for magnitudes under 2**22."""
    return (x + _ROUNDER).view(I32) - 0x4B400000


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. The coefficient of the lowest power comes first."""
    result = constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def exp(x: Value) -> Value:
    """Exactly 1 at 0, exactly 0 below -87, and finite above 88."""
    bounded = minimum(88.0, x)
    if for_gpu.get():  # a GPU's compiler would optimize the rounding trick below away
        return select(x < -87.0, 0.0, apply("exp2", bounded * (1 / math.log(2))))
    shifted = fma(bounded, 1 / math.log(2), _ROUNDER)
    power = shifted - _ROUNDER
    rest = fma(power, 0.693359375 - math.log(2), fma(power, -0.693359375, bounded))
    small = polynomial(rest, [1 / math.factorial(n) for n in range(7)])
    return select(x < -87.0, 0.0, small * (shifted.view(I32) + 127 << 23).view(F32))


def log(x: Value) -> Value:
    """For positive numbers that are not subnormal."""
    power = x.view(I32) - 0x3F3504F3 >> 23  # leaves a mantissa between the roots of 1/2 and 2
    mantissa = (x.view(I32) - (power << 23)).view(F32)
    return fma(power.to(F32), math.log(2), _twice_artanh((mantissa - 1.0) / (mantissa + 1.0)))


def _twice_artanh(x: Value) -> Value:
    return x * polynomial(x * x, [2 / n for n in range(1, 15, 2)])


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def softplus(x: Value) -> Value:
    small = exp(-abs(x))
    return maximum(0.0, x) + _twice_artanh(small / (small + 2.0))


def tanh(x: Value) -> Value:
    series = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return select(abs(x) < 0.25, series, 1.0 - 2.0 / (exp(x + x) + 1.0))


def erf(x: Value) -> Value:
    """Formula 7.1.26 of Abramowitz and Stegun, within 1.5e-7."""
    t = 1.0 / fma(abs(x), 0.3275911, 1.0)
    tail = polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]) * exp(-x * x)
    return select(x < 0.0, tail - 1.0, 1.0 - tail)


def cosine_and_sine(angle: Value) -> tuple[Value, Value]:
    """For angles that are not negative. Whole turns are removed exactly, so large angles lose no precision."""
    if for_gpu.get():
        return _from_half_angle(_turn_fraction(angle).to(F32) * (math.pi * 2.0**-32))
    turns = angle.to(F64) * (0.5 / math.pi)
    return _from_half_angle((turns - (turns + 0.5).to(I64).to(F64)) * math.pi)


def _turn_fraction(angle: Value) -> Value:
    """Range reduction without float64. The result counts 2**-32 of a turn, so whole turns overflow and drop out."""
    bits = angle.view(U32)
    mantissa = bits & 0x7FFFFF | 0x800000
    unit = constants(_turns_per_ulp()) + (bits >> 23 & 255).view(I32) * 2
    return (mantissa * unit[1] + (mantissa.to(F32) * unit[0].to(F32) * 2.0**-32).to(U32)).view(I32)


@cache
def _turns_per_ulp() -> NDArray[np.uint32]:
    """For each exponent of a float32, the fraction of a turn in the last place of its mantissa, as two words."""
    per_radian = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410  # 2**192 / 2 pi
    fractions = [(per_radian << exponent) >> 150 + 128 & 2**64 - 1 for exponent in range(256)]
    return np.array(fractions, "<u8").view(np.uint32)


def _from_half_angle(half: Value) -> tuple[Value, Value]:
    """The cosine and sine of twice an angle that is within a quarter of a turn of zero."""
    series = [(-1) ** (n // 2) / math.factorial(n) for n in range(14)]
    cosine = polynomial(half * half, series[0::2])
    sine = half * polynomial(half * half, series[1::2])
    return (cosine * cosine - sine * sine).to(F32), (2.0 * sine * cosine).to(F32)


def within_half(x: Value) -> Value:
    """Clamp to float16's finite range. NaN becomes the lowest value."""
    return minimum(maximum(x, -LARGEST_HALF), LARGEST_HALF)


def widen_half(bits: Value) -> Value:
    """Convert the bits of a float16 to float32, for processors with no instruction for it."""
    word = bits.to(U32)
    magnitude = (word & 0x7FFF) << 13
    finite = (magnitude.view(F32) * 2.0**112).view(U32)
    return (select(magnitude >= 0x0F800000, magnitude | 0x7F800000, finite) | (word & 0x8000) << 16).view(F32)


def narrow_half(x: Value) -> Value:
    return half_bits(x).to(U16)


def half_bits(x: Value) -> Value:
    """The bits of the nearest float16 to a number in its range, without an instruction for it."""
    word = x.view(U32)
    magnitude = abs(x).view(U32)
    normal = magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1) >> 13
    subnormal = nearest(abs(x) * 2.0**24).view(U32)
    return select(abs(x) < 2.0**-14, subnormal, normal) | word >> 16 & 0x8000
