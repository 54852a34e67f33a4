"""Functions without weights."""

import math
from collections.abc import Callable, Sequence

from puna.graph.ops import Join
from puna.graph.value import Value, apply, derive

Activation = Callable[[Value], Value]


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


def softcap(x: Value, cap: float) -> Value:
    return apply("tanh", x * (1 / cap)) * cap


def side_by_side(parts: Sequence[Value]) -> Value:
    return derive(Join(), *parts, width=sum(part.width for part in parts))
