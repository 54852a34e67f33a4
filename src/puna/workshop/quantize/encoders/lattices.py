"""Rounding to the exactly nearest point of a lattice, by trying them all.

A point's error is the sum of those of its two halves, and there are few distinct halves. So their errors are
tabulated first, and then each point costs one load and one comparison.
"""

from functools import reduce
from operator import xor

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu.target import Target
from puna.kernels.ir import F32, I32, U32
from puna.kernels.language import gather, loop, minimum, select, table, zeros
from puna.kernels.values import Value, Var, constant
from puna.workshop.quantize.encoders.codebooks import Rounded
from puna.workshop.quantize.encoders.lanes import ArgMin, LaneArray

_UNROLL = 4  # points with the same first half that are tried in one turn of a loop
_TAG = 255  # the low bits of an error, which are overwritten with the key of its half


class _Points:
    """Points are known by a key: the ranks of their coordinates' levels, with a byte for each half."""

    def __init__(self, points: NDArray[np.int32]) -> None:
        self.levels: list[int] = np.unique(points).tolist()
        self.size = points.shape[1]
        self._half = self.size // 2
        self._bits = (len(self.levels) - 1).bit_length()
        ranks = np.searchsorted(self.levels, points).reshape(-1, 2, self._half)
        self._keys = (ranks << self._bits * np.arange(self._half)).sum(2)

    def nearest(self, numbers: list[Value], importance: list[Value]) -> tuple[Value, Value]:
        """The least error, and the key of the point that has it."""
        lanes = numbers[0].type.lanes
        half = self._half
        firsts = self._errors(numbers[:half], importance[:half], self._keys[:, 0])
        seconds = self._errors(numbers[half:], importance[half:], self._keys[:, 1])
        runs = self._runs() * lanes
        best = ArgMin(*[zeros(I32 * lanes)] * 2)
        for at in loop(0, runs.size, 1 + _UNROLL):
            places = table(runs) + at
            first = firsts.start.load(places[0], lanes)
            second = reduce(minimum, [seconds.start.load(places[1 + i], lanes) for i in range(_UNROLL)])
            best.offer(first.view(F32) + second.view(F32), first, second)
        first, second = best.values
        return best.error.get(), (first & _TAG | (second & _TAG) << 8).view(U32)

    def ranks(self, key: Value) -> list[Value]:
        shifts = [8 * side + self._bits * i for side in range(2) for i in range(self._half)]
        return [key >> shift & (1 << self._bits) - 1 for shift in shifts]

    def index(self, key: Value) -> Value:
        keys = self._keys @ [1, 256]
        indices = np.zeros(keys.max() + 1, np.uint16)
        indices[keys] = np.arange(len(keys))
        return gather(table(indices), key.view(I32)).to(U32)

    def _errors(self, numbers: list[Value], importance: list[Value], keys: NDArray[np.int64]) -> LaneArray:
        """The error of each distinct half, tagged with its key. Non-negative floats compare as integers do."""
        sums: dict[int, Value] = {}
        for i, (number, weight) in enumerate(zip(numbers, importance)):
            misses = [number - level for level in self.levels]
            errors = [miss * miss * weight for miss in misses]
            shift = self._bits * i
            starts = np.unique(keys & (1 << shift + self._bits) - 1).tolist()
            sums = {key: errors[key >> shift] + sums[key % (1 << shift)] if i else errors[key] for key in starts}
        tagged = LaneArray.local(I32, _TAG + 1, numbers[0].type.lanes)
        for key, error in sums.items():
            tagged[key] = error.view(I32) & ~_TAG | key
        return tagged

    def _runs(self) -> NDArray[np.int32]:
        """Each row is a first half and then some second halves, repeated where they do not fill it."""
        rows = []
        for first in np.unique(self._keys[:, 0]):
            seconds = self._keys[self._keys[:, 0] == first, 1]
            rows += [[first, *run] for run in np.resize(seconds, (-(-len(seconds) // _UNROLL), _UNROLL))]
        return np.array(rows, np.int32)


class SignedLattice:
    """A point gives magnitudes, and each has a sign. With `even`, an even number of every eight must be negative."""

    span = 8

    def __init__(self, points: NDArray[np.int32], even: bool) -> None:
        self._points = _Points(abs(points))
        self._uniform = even

    def round(self, target: Target, numbers: list[Value], importance: list[Value]) -> Rounded:
        points = self._points
        negative = [number < 0.0 for number in numbers]
        if self._uniform:
            negative = self._with_even_parity(negative, numbers, importance)
        magnitudes = [select(sign, -number, number) for sign, number in zip(negative, numbers)]
        parts = [slice(start, start + points.size) for start in range(0, self.span, points.size)]
        keys = [points.nearest(magnitudes[part], importance[part])[1] for part in parts]
        entries = points.levels + [0] * (16 - len(points.levels))
        sizes = [
            (target.translate(entries, rank) & 255).view(I32).to(F32) for key in keys for rank in points.ranks(key)
        ]
        return Rounded(
            [select(sign, -size, size) for sign, size in zip(negative, sizes)],
            [sign.to(U32) << 3 for sign in negative],
            [points.index(key) for key in keys],
        )

    def _with_even_parity(self, negative: list[Value], numbers: list[Value], importance: list[Value]) -> list[Value]:
        """Where the count is odd, flip the sign that costs least, assuming that its weight gets the lowest level."""
        least = self._points.levels[0]
        cheapest = ArgMin(zeros(I32 * numbers[0].type.lanes))
        for i, (number, weight) in enumerate(zip(numbers, importance)):
            cost = weight * abs(number) * (abs(number) + 3 * least)
            cheapest.offer(cost, constant(I32 * number.type.lanes, i))
        odd = reduce(xor, negative)
        (flipped,) = cheapest.values
        return [sign ^ odd & (flipped == i) for i, sign in enumerate(negative)]


class ShiftedLattice:
    """The IQ1 lattice, with coordinates of -8, 0 and 8. All those of a span are shifted by a delta of 1 or -1."""

    def __init__(self, points: NDArray[np.int32], span: int) -> None:
        self._points = _Points((points + 1) // 8 * 8)
        self.span = span

    def round(self, target: Target, numbers: list[Value], importance: list[Value]) -> Rounded:
        points = self._points
        lanes = target.lanes
        count = self.span // self._points.size
        kept = LaneArray.local(F32, 2 * self.span, lanes)
        found = LaneArray.local(U32, count, lanes)
        for i, value in enumerate(numbers + importance):
            kept[i] = value
        best = ArgMin(zeros(F32 * lanes), *[zeros(U32 * lanes)] * count)
        for direction in loop(-1, 2, 2):
            delta = direction.to(F32).repeat(lanes)
            total = Var(zeros(F32 * lanes))
            for n in loop(count):
                part = kept + n * points.size
                moved = [number - delta for number in part.first(points.size)]
                error, found[n] = points.nearest(moved, (part + self.span).first(points.size))
                total += error
            best.offer(total.get(), delta, *found.first(count))
        delta, *keys = best.values
        levels = [rank.view(I32).to(F32) * 8 - 8 + delta for key in keys for rank in points.ranks(key)]
        return Rounded(levels, [(delta > 0.0).to(U32) << 1] * self.span, [points.index(key) for key in keys])
