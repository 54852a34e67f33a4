"""The searches for a block's scales and codes, one for each way in which formats store their scales."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from puna.backends.cpu.target import Target
from puna.kernels.ir import F32, I32, U32
from puna.kernels.language import fma, gather, loop, maximum, minimum, select, table, zeros
from puna.kernels.maths import nearest, within_half
from puna.kernels.values import Index, Value, Var
from puna.quant.inverse import Inverse, Ladder
from puna.workshop.quantize.encoders.codebooks import Rounded
from puna.workshop.quantize.encoders.lanes import ArgMin, LaneArray, clamp, rounded_float, safe_divide
from puna.workshop.quantize.encoders.least_squares import (
    AbsMax,
    Affine,
    ErrorAccumulator,
    ErrorSums,
    InitialGuesses,
    WeightGroup,
)

Symbols = dict[str, LaneArray]


class Search(Protocol):
    def __call__(self, block: WeightGroup, format: Inverse, symbols: Symbols) -> None: ...


def _symbol_writer(symbols: Symbols, group: WeightGroup, number: Index) -> Callable[[Value, Rounded], None]:
    """A function that stores the codes of each span of the block's group with this number."""

    def store(span: Value, rounded: Rounded) -> None:
        at = span + number * (group.size // group.codebook.span)
        codes = rounded.codes
        for i in range(0, len(codes), 4):
            word = codes[i] | codes[i + 1] << 8 | codes[i + 2] << 16 | codes[i + 3] << 24
            symbols["codes"][at * (len(codes) // 4) + i // 4] = word
        for i, point in enumerate(rounded.points):
            symbols["point"][at * len(rounded.points) + i] = point

    return store


def _half(target: Target, x: Value) -> Value:
    return target.narrow_half(within_half(x)).to(U32)


def _in_halves(target: Target, affine: Affine) -> Affine:
    return Affine(*(target.widen_half(_half(target, x)) for x in affine))


def _finish(block: WeightGroup, affine: Affine, sums: ErrorSums, symbols: Symbols, offset_unit: float = 1) -> None:
    """Store the block's scale and offset, refitted to the codes that were kept."""
    affine, _ = block.refit(affine, sums)
    symbols["half"][0] = _half(block.target, affine.scale)
    if block.offsets:
        symbols["half"][1] = _half(block.target, affine.offset * offset_unit)


@dataclass(frozen=True)
class BlockScaleSearch:
    """A float16 scale for the whole block, and perhaps an offset."""

    guesses: InitialGuesses

    def __call__(self, block: WeightGroup, format: Inverse, symbols: Symbols) -> None:
        affine = _in_halves(block.target, block.best_affine(self.guesses))
        sums = block.round(affine, _symbol_writer(symbols, block, 0))
        _finish(block, affine, sums, symbols, format.minima().values[0] if block.offsets else 1)


class _GroupMultiples:
    """The evenly spaced multiples of a block's scale, or of its offset, that a group can have."""

    def __init__(self, ladder: Ladder) -> None:
        self._ladder = ladder
        self.step = ladder.values[1] - ladder.values[0]
        self.farthest = max(ladder.values, key=abs)

    def near(self, ideal: Value, count: int) -> Iterator[Value]:
        """A kernel loop over the `count` multiples that are nearest to `ideal`."""
        low = self._ladder.values[0]
        last = len(self._ladder.values) - 1
        first = rounded_float(clamp((ideal - low) * (1 / self.step) - (count - 1) / 2, 0, last - (count - 1)))
        for i in loop(count):
            yield fma(first + i.to(F32), self.step, low)

    def symbol(self, multiple: Value) -> Value:
        first, second = self._ladder.symbols[:2]
        return (nearest((multiple - self._ladder.values[0]) * (1 / self.step)) * (second - first) + first).view(U32)


@dataclass(frozen=True)
class SuperBlockSearch:
    """The K-quants' layout: each group's scale, and perhaps its offset, is a small multiple of the block's.

    The block's scale comes from the groups' ideal ones. Simply rounding those to multiples would add much error, so
    each group tries the `scales` nearest multiples, and with each of them the `offsets` nearest offsets.
    """

    guesses: InitialGuesses
    scales: int
    offsets: int = 1

    def __call__(self, block: WeightGroup, format: Inverse, symbols: Symbols) -> None:
        target = block.target
        size = format.format.group
        scales = _GroupMultiples(format.multiples())
        offsets = _GroupMultiples(format.minima()) if block.offsets else scales
        ideals, extreme = self._ideals(block, size)
        unit = _in_halves(target, Affine(extreme.scale / scales.farthest, extreme.offset / offsets.farthest))
        totals = ErrorAccumulator(target.lanes)
        for g in loop(block.size // size):
            group = block.part(g, size)
            ideal = Affine(*(ideals + 2 * g).first(2))
            multiples = self._multiples(group, ideal, unit, scales, offsets, format.format.max_code / 2)
            totals.add(group.round(_times(unit, multiples), _symbol_writer(symbols, group, g)).of_multiples(multiples))
            symbols["multiple"][g] = scales.symbol(multiples.scale)
            if block.offsets:
                symbols["minimum"][g] = offsets.symbol(multiples.offset)
        _finish(block, unit, totals.get(), symbols)

    def _ideals(self, block: WeightGroup, size: int) -> tuple[LaneArray, Affine]:
        """The ideal scale and offset of each group, and the largest in magnitude of each kind."""
        lanes = block.target.lanes
        count = block.size // size
        ideals = LaneArray.local(F32, 2 * count, lanes)
        extremes = [Var(zeros(F32 * lanes)) for _ in range(2)]
        for g in loop(count):
            for i, ideal in enumerate(block.part(g, size).best_affine(self.guesses, lowest_offset=0)):
                ideals[2 * g + i] = ideal
                extremes[i].set(select(abs(ideal) > abs(extremes[i]), ideal, extremes[i]))
        return ideals, Affine(*(extreme.get() for extreme in extremes))

    def _multiples(
        self,
        group: WeightGroup,
        ideal: Affine,
        unit: Affine,
        scales: _GroupMultiples,
        offsets: _GroupMultiples,
        middle: float,
    ) -> Affine:
        best = ArgMin(*[zeros(ideal.scale.type)] * 2)
        per_offset = safe_divide(1.0, unit.offset)
        for scale in scales.near(safe_divide(ideal.scale, unit.scale), self.scales):
            offset = fma(scale * unit.scale - ideal.scale, middle, ideal.offset)  # leaves the middle level in place
            for shift in offsets.near(offset * per_offset, self.offsets):
                affine = _times(unit, Affine(scale, shift))
                best.offer(group.round(affine).rr if self.scales > 1 else zeros(scale.type), scale, shift)
        return Affine(*best.values)


def _times(unit: Affine, multiples: Affine) -> Affine:
    return Affine(unit.scale * multiples.scale, unit.offset * multiples.offset)


@dataclass(frozen=True)
class ByteScaleSearch:
    """Each group's scale is a float of one byte. The search tries those near the smallest that clips nothing."""

    steps: range

    def __call__(self, block: WeightGroup, format: Inverse, symbols: Symbols) -> None:
        values = format.multiples().values
        size = format.format.group
        top = format.levels().values[-1]
        scales = table(np.array(values, np.float32))

        def affine(scale_code: Value) -> Affine:
            return Affine(gather(scales, scale_code), zeros(F32 * scale_code.type.lanes))

        for g in loop(block.size // size):
            group = block.part(g, size)
            below = zeros(I32 * block.target.lanes)
            holding = AbsMax(()).statistic(group) * (1 / top)
            for bit in reversed(range(len(values).bit_length())):
                higher = minimum(below + (1 << bit), len(values) - 1)
                below = select(affine(higher).scale <= holding, higher, below)
            best = ArgMin(below)
            for step in loop(self.steps.start, self.steps.stop):
                scale_code = minimum(maximum(below + step.to(I32), 0), len(values) - 1)
                best.offer(group.round(affine(scale_code)).rr, scale_code)
            (scale_code,) = best.values
            group.round(affine(scale_code), _symbol_writer(symbols, group, g))
            symbols["multiple"][g] = scale_code.view(U32)
