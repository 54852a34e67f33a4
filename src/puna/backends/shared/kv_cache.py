"""Quantization of the KV cache. What is stored is always finite, so that an attention weight of zero cancels it."""

from puna.graph.layout import KV_GROUP
from puna.kernels.language import maximum, minimum, select
from puna.kernels.maths import nearest
from puna.kernels.values import Value

HALF_GROUP = KV_GROUP // 2  # with 4-bit codes, elements this far apart share a byte


def group_scale(high: Value, low: Value, bits: int) -> Value:
    """The scale that maps a group's element of the largest magnitude to the most negative code."""
    return select(high >= -low, high, low) / -(1 << bits - 1)


def codes_of(numbers: list[Value], scale: Value, bits: int) -> list[Value]:
    inverse = select(scale != 0, 1 / scale, 0)
    half = 1 << bits - 1
    return [nearest(minimum(maximum(x * inverse, -half), half - 1)) for x in numbers]
