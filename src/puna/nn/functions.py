"""Functions without weights."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from puna.graph.ops import Join, Mix
from puna.graph.value import Value, apply, constant, derive

Activation = Callable[[Value], Value]


def identity(x: Value) -> Value:
    return x


def sigmoid(x: Value) -> Value:
    return apply("sigmoid", x)


def silu(x: Value) -> Value:
    return x * sigmoid(x)


def relu(x: Value) -> Value:
    return apply("max", x, 0)


def gelu(x: Value) -> Value:
    """The usual approximation by tanh, written as the sigmoid that it equals."""
    return x * sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


def exact_gelu(x: Value) -> Value:
    return x * (apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)


def softcap(x: Value, cap: float | None) -> Value:
    return apply("tanh", x * (1 / cap)) * cap if cap else x


def side_by_side(parts: Sequence[Value], groups: int = 1) -> Value:
    """The reverse of `Value.split`."""
    joined = derive(Join(), *parts, width=sum(part.width for part in parts))
    if groups == 1:
        return joined
    columns = np.split(np.arange(joined.width), np.cumsum([part.width for part in parts[:-1]]))
    return joined.columns(np.hstack([part.reshape(groups, -1) for part in columns]))


def total(x: Value, width: int = 1) -> Value:
    """The sum of the parts of x, each `width` wide."""
    return derive(Mix(), x, constant(np.ones(x.width // width)), width=width)
