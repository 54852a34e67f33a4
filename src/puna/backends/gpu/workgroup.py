"""A workgroup (CUDA's thread block) inside a kernel: strided loops over its threads, and reductions across them."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from puna.backends.shared.simd import Combine, LaneGroup, Simd, Term
from puna.kernels.ir import U32
from puna.kernels.language import loop, minimum, select, when
from puna.kernels.threads import WARP, barrier, shared, thread_id, uniform_load, workgroup_id
from puna.kernels.values import Index, Value, Var

SLICE = 512  # the columns that one workgroup takes, when a row is split among several
_FAN_IN = 16  # values that a thread combines between two barriers


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def tree_reduce(combine: Combine, values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return combine(tree_reduce(combine, values[:half]), tree_reduce(combine, values[half:])) if half else values[0]


def strided_loop(count: int, thread: Value, threads: int) -> Iterator[Value]:
    """`range(thread, count, threads)`, as a loop of fixed length so that compilers can unroll it."""
    firsts: Sequence[Index] | Iterator[Index] = loop(0, count, threads) if count > threads else [0] if count else []
    for first in firsts:
        number = thread + first
        with when(number < count) if count % threads else nullcontext():
            yield number


class Workgroup(Simd):
    def __init__(self, threads: int, sliced: bool = False) -> None:
        self.threads = threads
        self.thread = thread_id()
        self._sliced = sliced
        self._scratch = shared(U32, threads)

    def strided(self, count: int) -> Iterator[Value]:
        """A loop over the numbers under `count`. Adjacent threads take adjacent numbers, so their loads coalesce."""
        return strided_loop(count, self.thread, self.threads)

    def columns(self, width: int, step: int = 1) -> Iterator[Value]:
        """A strided loop over every `step`th column of the row, or of this workgroup's slice of it."""
        if not self._sliced:
            yield from (at * step for at in self.strided(width // step))
            return
        for at in self.strided(SLICE // step):
            with when((column := workgroup_id(1) * SLICE + at * step) < width):
                yield column

    def vector_lanes(self, unroll: int) -> int:
        return 1

    def vectors(self, width: int, unroll: int = 1) -> Iterator[tuple[Index, int]]:
        return ((column, 1) for column in self.columns(width))

    def reduce(self, combine: Combine, x: Value, size: int | None = None, stride: int = 1) -> Value:
        """A tree reduction in shared memory, over all threads or within each set of `size` that are `stride` apart.

        Every thread of the workgroup must call it, and `size` is a power of two.
        """
        size = size or self.threads
        if size == 1:
            return x
        whole = size == self.threads
        scratch = self._scratch.cast(x.type)
        lane = self.thread // stride % size
        scratch[self.thread] = x
        while size > (1 if whole else _FAN_IN):
            fan_in = min(_FAN_IN, size)
            size = max(1, size // _FAN_IN)
            barrier()
            with when(lane < size):
                values = [scratch[self.thread + i * size * stride] for i in range(fan_in)]
                scratch[self.thread] = tree_reduce(combine, values)
        if whole:
            return uniform_load(scratch)
        barrier()
        result = tree_reduce(combine, [scratch[self.thread - lane * stride + i * stride] for i in range(size)])
        barrier()
        return result

    def total(self, x: Value, size: int | None = None, stride: int = 1) -> Value:
        return self.reduce(Value.__add__, x, size, stride)

    def split(self, stop: Index, step: int, width: int) -> Iterator[tuple[Value, LaneGroup]]:
        """Narrow parts are done side by side, each by a few adjacent threads."""
        assert isinstance(stop, int)
        count = stop // step
        size = min(power_of_two(width), max(self.threads // power_of_two(count), min(self.threads, WARP)))
        for first in loop(0, count, self.threads // size):
            part = first + self.thread // size
            yield minimum(part, count - 1) * step, _ThreadGroup(self, size, part < count)

    def top_k(self, width: int, count: Index, keys: Term) -> Iterator[tuple[Value, Value]]:
        """A column's rank is the number of columns that beat it, which its thread can count with no barrier."""
        for column in self.strided(width):
            own = keys(column, 1)
            rank = Var(0)
            for other in loop(width):
                key = keys(other, 1)
                rank += select((key > own) | (key == own) & (other < column), 1, 0)
            with when(rank < count):
                yield rank, column


class _ThreadGroup(LaneGroup):
    """Adjacent threads of a workgroup. Those that are not `active` skip the loops, but still reach every barrier."""

    def __init__(self, workgroup: Workgroup, size: int, active: Value) -> None:
        self._workgroup = workgroup
        self._size = size
        self._active = active

    def vector_lanes(self, unroll: int) -> int:
        return 1

    def vectors(self, width: int, unroll: int = 1) -> Iterator[tuple[Index, int]]:
        with when(self._active):
            yield from ((column, 1) for column in strided_loop(width, self._workgroup.thread % self._size, self._size))

    def reduce(self, combine: Combine, x: Value) -> Value:
        return self._workgroup.reduce(combine, x, self._size)
