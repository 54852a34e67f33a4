"""How the CPU runs row kernels: one thread goes along the row, a vector at a time."""

from collections.abc import Iterator

from puna.backends.shared.simd import Combine, LaneGroup, Simd, Term
from puna.kernels.ir import I32, I64
from puna.kernels.language import lane_numbers, loop, maximum, pad, reduce, select, vectors
from puna.kernels.values import Index, Value, Var, constant

_LOWEST = -(2**63)
_LAST_COLUMN = 2**31 - 1


class VectorUnit(Simd):
    lanes: int  # of 32 bits, in one register

    def vector_lanes(self, unroll: int) -> int:
        return unroll * self.lanes

    def vectors(self, width: int, unroll: int = 1) -> Iterator[tuple[Index, int]]:
        return vectors(width, self.vector_lanes(unroll))

    def reduce(self, combine: Combine, x: Value) -> Value:
        return reduce(combine, x)

    def split(self, stop: Index, step: int, width: int) -> Iterator[tuple[Value, LaneGroup]]:
        return ((start, self) for start in loop(0, stop, step))

    def top_k(self, width: int, count: Index, keys: Term) -> Iterator[tuple[Value, Value]]:
        """Each pass finds the largest key under the one before. A key's low bits hold its column, to make it unique."""
        bound = Var(2**63 - 1)
        for rank in loop(count):
            best = Var(constant(I64 * self.lanes, _LOWEST))
            for at, lanes in self.vectors(width):
                unique = keys(at, lanes).to(I64) << 32 | _LAST_COLUMN - (lane_numbers(I64 * lanes) + at)
                best.set(maximum(best, pad(select(unique < bound, unique, _LOWEST), self.lanes, _LOWEST)))
            bound.set(reduce(maximum, best))
            yield rank, _LAST_COLUMN - bound.to(I32)
