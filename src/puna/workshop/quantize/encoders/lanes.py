"""Small arrays of vectors. Every search works on many rows at once, one in each lane, and never looks across lanes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from puna.kernels.ir import F32, Type
from puna.kernels.language import fma, local, maximum, minimum, select
from puna.kernels.maths import nearest
from puna.kernels.values import Index, Operand, Pointer, Value, Var, as_type, constant


@dataclass(frozen=True)
class LaneArray:
    start: Pointer
    lanes: int

    @classmethod
    def local(cls, element: Type, count: int, lanes: int) -> "LaneArray":
        return cls(local(element * lanes, count).cast(element), lanes)

    def __add__(self, count: Index) -> "LaneArray":
        return replace(self, start=self.start + count * self.lanes)

    def __getitem__(self, index: Index) -> Value:
        return self.start.load(index * self.lanes, self.lanes)

    def __setitem__(self, index: Index, value: Operand) -> None:
        self.start[index * self.lanes] = as_type(self.start.element * self.lanes, value)

    def first(self, count: int) -> list[Value]:
        return [self[i] for i in range(count)]


class ArgMin:
    """In each lane, the values that were offered with the least error. The first offer wins a tie."""

    def __init__(self, *defaults: Value) -> None:
        self.error = Var(constant(F32 * defaults[0].type.lanes, float("inf")))
        self._values = [Var(value) for value in defaults]

    def offer(self, error: Value, *values: Value) -> None:
        better = error < self.error
        self.error.set(minimum(error, self.error))
        for kept, value in zip(self._values, values, strict=True):
            kept.set(select(better, value, kept))

    @property
    def values(self) -> list[Value]:
        return [kept.get() for kept in self._values]


def clamp(x: Value, low: float, high: float) -> Value:
    """NaN becomes `low`."""
    return minimum(maximum(x, low), high)


def rounded_float(x: Value) -> Value:
    """The nearest whole number, as a float."""
    return nearest(x).to(F32)


def safe_divide(a: Operand, b: Value) -> Value:
    """Zero where the divisor is next to nothing."""
    return select(abs(b) > 1e-30, a / b, 0.0)


def dot(a: Sequence[Value], b: Sequence[Value]) -> Value:
    total = a[0] * b[0]
    for x, y in zip(a[1:], b[1:], strict=True):
        total = fma(x, y, total)
    return total
