"""Functions without weights."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from puna.graph.ops import Concat, WeightedSum
from puna.graph.value import Value, apply, constant, derive, require

Activation = Callable[[Value], Value]


def identity(x: Value) -> Value:
    return x


def sigmoid(x: Value) -> Value:
    return apply("sigmoid", x)


def tanh(x: Value) -> Value:
    return apply("tanh", x)


def silu(x: Value) -> Value:
    return x * sigmoid(x)


def relu(x: Value) -> Value:
    return apply("max", x, 0)


def gelu(x: Value) -> Value:
    """The tanh approximation of GELU, written as the equivalent sigmoid."""
    return x * sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


def quick_gelu(x: Value) -> Value:
    return x * sigmoid(x * 1.702)


def exact_gelu(x: Value) -> Value:
    return x * (apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)


def softcap(x: Value, cap: float | None) -> Value:
    return tanh(x * (1 / cap)) * cap if cap else x


def concat(parts: Sequence[Value], groups: int = 1) -> Value:
    """Concatenate columns. This is the inverse of `Value.split`."""
    joined = derive(Concat(), *parts, width=sum(part.width for part in parts))
    if groups == 1:
        return joined
    columns = np.split(np.arange(joined.width), np.cumsum([part.width for part in parts[:-1]]))
    return joined.columns(np.hstack([part.reshape(groups, -1) for part in columns]))


def weighted_sum(parts: Value, weights: Value) -> Value:
    """The weighted sum of the parts, of which there is one for each weight."""
    require(parts.width % weights.width == 0, f"{parts.width} columns do not form {weights.width} parts")
    return derive(WeightedSum(), parts, weights, width=parts.width // weights.width)


def total(x: Value, width: int = 1) -> Value:
    """The sum of the parts of x, each `width` wide."""
    return weighted_sum(x, constant(np.ones(x.width // width)))


def mean(x: Value) -> Value:
    return total(total(x, math.gcd(x.width, 64))) / x.width  # in two stages, so that the first works on vectors


def clip(x: Value, low: Value | float, high: Value | float) -> Value:
    return apply("min", apply("max", x, low), high)
