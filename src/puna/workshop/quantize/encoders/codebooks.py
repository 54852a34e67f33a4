"""Rounds weights, which have been divided by their scale, to the nearest levels of a format."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

from puna.backends.cpu.target import Target
from puna.kernels.ir import F32, I32, U32
from puna.kernels.language import select
from puna.kernels.maths import nearest
from puna.kernels.values import Value, constant
from puna.quant.inverse import Ladder
from puna.workshop.quantize.encoders.lanes import clamp, rounded_float


class Rounded(NamedTuple):
    levels: list[Value]
    codes: list[Value]  # one for each weight
    points: Sequence[Value] = ()


class Codebook(Protocol):
    span: int  # weights that are rounded together

    def round(self, target: Target, numbers: list[Value], importance: list[Value]) -> Rounded: ...


class UniformCodebook:
    """Levels that are evenly spaced."""

    span = 8

    def __init__(self, levels: Ladder) -> None:
        self._low = levels.values[0]
        self._high = levels.values[-1]
        self._zero = levels.symbols[0] - int(self._low)

    def round(self, target: Target, numbers: list[Value], importance: list[Value]) -> Rounded:
        levels = [self._level(number) for number in numbers]
        return Rounded(levels, [(nearest(level) + self._zero).view(U32) for level in levels])

    def _level(self, number: Value) -> Value:
        return rounded_float(clamp(number, self._low, self._high))


class SignCodebook(UniformCodebook):
    """Only -1 and 1."""

    def _level(self, number: Value) -> Value:
        return select(number < 0.0, constant(number.type, -1), 1)


class NonUniformCodebook:
    """Up to sixteen unevenly spaced levels. The nearest is found by binary search in tables of bytes."""

    span = 8

    def __init__(self, levels: Ladder) -> None:
        self._low = int(levels.values[0])
        self._high = int(levels.values[-1])
        self._resolution = 254 // (self._high - self._low)
        # Each table begins with 0, which is then what the three unused bytes of a lane look up.
        self._heights = _sixteen([int(level) - self._low for level in levels.values], 0)
        borders = [(a + b) * self._resolution // 2 for a, b in pairwise(self._heights[: len(levels.values)])]
        self._borders = _sixteen([0, *borders], 255)
        self._codes = _sixteen(levels.symbols, 0)

    def round(self, target: Target, numbers: list[Value], importance: list[Value]) -> Rounded:
        ranks = [self._rank(target, number) for number in numbers]
        levels = [target.translate(self._heights, rank).view(I32).to(F32) + self._low for rank in ranks]
        return Rounded(levels, [target.translate(self._codes, rank) & 255 for rank in ranks])

    def _rank(self, target: Target, number: Value) -> Value:
        height = ((clamp(number, self._low, self._high) - self._low) * self._resolution).to(I32)
        rank = select(height >= self._borders[8], constant(U32 * number.type.lanes, 8), 0)
        for step in (4, 2, 1):
            rank = select(height >= target.translate(self._borders, rank | step).view(I32), rank | step, rank)
        return rank


def _sixteen(entries: Sequence[int], filler: int) -> list[int]:
    return [*entries, *[filler] * (16 - len(entries))]
