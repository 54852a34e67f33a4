"""The threads that work on one part of a launch, inside a kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

from puna.kernels.ir import U32
from puna.kernels.language import loop, when
from puna.kernels.threads import agreed, barrier, shared, team_number, thread_number
from puna.kernels.values import Index, Value

SLICE = 512  # columns of a row that one team takes, where a row is shared out
_FAN = 16  # values that a thread combines between two barriers

Combine = Callable[[Value, Value], Value]


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def tree(combine: Combine, values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return combine(tree(combine, values[:half]), tree(combine, values[half:])) if half else values[0]


def dealt(count: int, hand: Value, hands: int) -> Iterator[Value]:
    """One hand's share of the numbers under `count`. The loop has a fixed length, so that compilers can unroll it."""
    firsts: Iterator[Index] = loop(0, count, hands) if count > hands else iter([0])
    for first in firsts:
        number = hand + first
        with when(number < count) if count % hands else nullcontext():
            yield number


class Team:
    def __init__(self, threads: int, sliced: bool = False) -> None:
        self.threads = threads
        self.thread = thread_number()
        self._sliced = sliced
        self._scratch = shared(U32, threads)

    def each(self, count: int) -> Iterator[Value]:
        """Neighbouring threads take neighbouring numbers, so their loads coalesce."""
        return dealt(count, self.thread, self.threads)

    def columns(self, width: int, step: int = 1) -> Iterator[Value]:
        """Every `step`th column of the row, or of this team's slice of it."""
        if not self._sliced:
            yield from (at * step for at in self.each(width // step))
            return
        for at in self.each(SLICE // step):
            with when((column := team_number(1) * SLICE + at * step) < width):
                yield column

    def combined(self, combine: Combine, x: Value, width: int | None = None, apart: int = 1) -> Value:
        """The values of all threads, or of each `width` threads that are `apart`, combined in a fixed order.

        The whole team must call it, and `width` is a power of two.
        """
        width = width or self.threads
        if width == 1:
            return x
        whole = width == self.threads
        scratch = self._scratch.cast(x.type)
        lane = self.thread // apart % width
        scratch[self.thread] = x
        while width > (1 if whole else _FAN):
            fan = min(_FAN, width)
            width = max(1, width // _FAN)
            barrier()
            with when(lane < width):
                scratch[self.thread] = tree(combine, [scratch[self.thread + i * width * apart] for i in range(fan)])
        if whole:
            return agreed(scratch)
        barrier()
        result = tree(combine, [scratch[self.thread - lane * apart + i * apart] for i in range(width)])
        barrier()
        return result

    def total(self, x: Value, width: int | None = None, apart: int = 1) -> Value:
        return self.combined(Value.__add__, x, width, apart)
