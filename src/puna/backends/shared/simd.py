"""What a row kernel needs of the hardware: how a row is strided over lanes, and how lanes are reduced.

The lanes are those of a vector on the CPU, and the threads of a workgroup on a GPU. There a kernel is scalar code, so
each of its "vectors" has one element.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from puna.kernels.ir import F32
from puna.kernels.language import pad
from puna.kernels.values import Index, Value, Var, constant

Combine = Callable[[Value, Value], Value]
Term = Callable[[Index, int], Value]  # computes a vector, given its first column and its number of lanes


class LaneGroup(ABC):
    """Lanes that work on some columns together."""

    @abstractmethod
    def vector_lanes(self, unroll: int) -> int:
        """The length of a full vector. On the CPU it spans `unroll` registers, whose operations then overlap."""

    @abstractmethod
    def vectors(self, width: int, unroll: int = 1) -> Iterator[tuple[Index, int]]:
        """A loop over `width` columns, which yields the first column and the number of lanes of each vector."""

    @abstractmethod
    def reduce(self, combine: Combine, x: Value) -> Value:
        """Combine the values of all the lanes into a scalar, always in the same order."""

    def fold(self, combine: Combine, identity: float, width: int, term: Term, unroll: int = 1) -> Value:
        """Combine a term over `width` columns: first within each lane, and then across lanes."""
        length = self.vector_lanes(unroll)
        partials = Var(constant(F32 * length, identity))
        for at, lanes in self.vectors(width, unroll):
            terms = pad(term(at, lanes), length, identity)
            partials.set(combine(partials, terms))
        return self.reduce(combine, partials)

    def sum(self, width: int, term: Term) -> Value:
        return self.fold(Value.__add__, 0, width, term, unroll=2)


class Simd(LaneGroup):
    """All the lanes that work on one row."""

    @abstractmethod
    def split(self, stop: Index, step: int, width: int) -> Iterator[tuple[Value, LaneGroup]]:
        """`loop(0, stop, step)` over independent parts of `width` columns, each with the lanes that work on it."""

    @abstractmethod
    def top_k(self, width: int, count: Index, keys: Term) -> Iterator[tuple[Value, Value]]:
        """A loop over the rank and the column of the `count` largest int32 keys. The earliest column wins a tie."""
