"""How a group of keys or values is quantized. What is stored is always finite, so that a weight of zero cancels it."""

from puna.graph.layout import KV_GROUP
from puna.kernels.language import maximum, minimum, select
from puna.kernels.maths import nearest
from puna.kernels.values import Value

HALF_GROUP = KV_GROUP // 2  # numbers that are so far apart share a byte of 4-bit codes


def group_scale(high: Value, low: Value, bits: int) -> Value:
    """It gives the lowest code to the number of the largest magnitude."""
    return select(high >= -low, high, low) / -(1 << bits - 1)


def codes_of(numbers: list[Value], scale: Value, bits: int) -> list[Value]:
    inverse = select(scale != 0, 1 / scale, 0)
    half = 1 << bits - 1
    return [nearest(minimum(maximum(x * inverse, -half), half - 1)) for x in numbers]
