"""The searches for a block's symbols, one for each way in which formats store their scales."""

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
from puna.workshop.quantize.encoders.lanes import Best, Vectors, clamp, ratio, whole
from puna.workshop.quantize.encoders.least_squares import Line, Magnitude, Run, Starts, Sums, Totals

Symbols = dict[str, Vectors]


class Search(Protocol):
    def __call__(self, block: Run, format: Inverse, symbols: Symbols) -> None: ...


def _keeper(symbols: Symbols, run: Run, number: Index) -> Callable[[Value, Rounded], None]:
    """Stores the symbols of the spans of a block's run of this number."""

    def keep(span: Value, rounded: Rounded) -> None:
        at = span + number * (run.size // run.alphabet.span)
        codes = rounded.codes
        for i in range(0, len(codes), 4):
            word = codes[i] | codes[i + 1] << 8 | codes[i + 2] << 16 | codes[i + 3] << 24
            symbols["codes"][at * (len(codes) // 4) + i // 4] = word
        for i, point in enumerate(rounded.points):
            symbols["point"][at * len(rounded.points) + i] = point

    return keep


def _half(target: Target, x: Value) -> Value:
    return target.narrow_half(within_half(x)).to(U32)


def _in_halves(target: Target, line: Line) -> Line:
    return Line(*(target.widen_half(_half(target, x)) for x in line))


def _finish(block: Run, line: Line, sums: Sums, symbols: Symbols, offset_unit: float = 1) -> None:
    """Store the block's line, refitted to the codes that were kept."""
    line, _ = block.refit(line, sums)
    symbols["half"][0] = _half(block.target, line.scale)
    if block.offsets:
        symbols["half"][1] = _half(block.target, line.offset * offset_unit)


@dataclass(frozen=True)
class OneLevel:
    """A float16 scale for the whole block, and perhaps an offset."""

    starts: Starts

    def __call__(self, block: Run, format: Inverse, symbols: Symbols) -> None:
        line = _in_halves(block.target, block.best_line(self.starts))
        sums = block.round(line, _keeper(symbols, block, 0))
        _finish(block, line, sums, symbols, format.minima().values[0] if block.offsets else 1)


class _Steps:
    """The evenly spaced multiples of a block's number that a group can have."""

    def __init__(self, ladder: Ladder) -> None:
        self._ladder = ladder
        self.step = ladder.values[1] - ladder.values[0]
        self.farthest = max(ladder.values, key=abs)

    def near(self, wish: Value, count: int) -> Iterator[Value]:
        """A loop over so many of the nearest multiples."""
        low = self._ladder.values[0]
        last = len(self._ladder.values) - 1
        first = whole(clamp((wish - low) * (1 / self.step) - (count - 1) / 2, 0, last - (count - 1)))
        for i in loop(count):
            yield fma(first + i.to(F32), self.step, low)

    def symbol(self, multiple: Value) -> Value:
        first, second = self._ladder.symbols[:2]
        return (nearest((multiple - self._ladder.values[0]) * (1 / self.step)) * (second - first) + first).view(U32)


@dataclass(frozen=True)
class TwoLevel:
    """Each group's scale, and perhaps its offset, is a small multiple of the block's.

    The groups' own best lines set the block's. Rounding those lines would lose much of what made them good, so each
    group then tries so many `scales` near its own, and for each so many `offsets`.
    """

    starts: Starts
    scales: int
    offsets: int = 1

    def __call__(self, block: Run, format: Inverse, symbols: Symbols) -> None:
        target = block.target
        size = format.format.group
        scales = _Steps(format.multiples())
        offsets = _Steps(format.minima()) if block.offsets else scales
        wishes, extreme = self._wishes(block, size)
        unit = _in_halves(target, Line(extreme.scale / scales.farthest, extreme.offset / offsets.farthest))
        totals = Totals(target.lanes)
        for g in loop(block.size // size):
            group = block.part(g, size)
            wish = Line(*(wishes + 2 * g).first(2))
            multiples = self._multiples(group, wish, unit, scales, offsets, format.format.top / 2)
            totals.add(group.round(_times(unit, multiples), _keeper(symbols, group, g)).of_multiples(multiples))
            symbols["multiple"][g] = scales.symbol(multiples.scale)
            if block.offsets:
                symbols["minimum"][g] = offsets.symbol(multiples.offset)
        _finish(block, unit, totals.get(), symbols)

    def _wishes(self, block: Run, size: int) -> tuple[Vectors, Line]:
        """The best line of each group, and the scale and the offset of the largest magnitudes."""
        lanes = block.target.lanes
        count = block.size // size
        wishes = Vectors.local(F32, 2 * count, lanes)
        extremes = [Var(zeros(F32 * lanes)) for _ in range(2)]
        for g in loop(count):
            for i, wish in enumerate(block.part(g, size).best_line(self.starts, lowest_offset=0)):
                wishes[2 * g + i] = wish
                extremes[i].set(select(abs(wish) > abs(extremes[i]), wish, extremes[i]))
        return wishes, Line(*(extreme.get() for extreme in extremes))

    def _multiples(self, group: Run, wish: Line, unit: Line, scales: _Steps, offsets: _Steps, middle: float) -> Line:
        best = Best(*[zeros(wish.scale.type)] * 2)
        per_offset = ratio(1.0, unit.offset)
        for scale in scales.near(ratio(wish.scale, unit.scale), self.scales):
            offset = fma(scale * unit.scale - wish.scale, middle, wish.offset)  # leaves the middle level in place
            for shift in offsets.near(offset * per_offset, self.offsets):
                line = _times(unit, Line(scale, shift))
                best.offer(group.round(line).rr if self.scales > 1 else zeros(scale.type), scale, shift)
        return Line(*best.values)


def _times(unit: Line, multiples: Line) -> Line:
    return Line(unit.scale * multiples.scale, unit.offset * multiples.offset)


@dataclass(frozen=True)
class SmallFloats:
    """Each group's scale is a float of one byte. Those are tried that are near the one that just holds the group."""

    steps: range

    def __call__(self, block: Run, format: Inverse, symbols: Symbols) -> None:
        values = format.multiples().values
        size = format.format.group
        top = format.levels().values[-1]
        scales = table(np.array(values, np.float32))

        def line(rung: Value) -> Line:
            return Line(gather(scales, rung), zeros(F32 * rung.type.lanes))

        for g in loop(block.size // size):
            group = block.part(g, size)
            below = zeros(I32 * block.target.lanes)
            holding = Magnitude(()).measure(group) * (1 / top)
            for bit in reversed(range(len(values).bit_length())):
                higher = minimum(below + (1 << bit), len(values) - 1)
                below = select(line(higher).scale <= holding, higher, below)
            best = Best(below)
            for step in loop(self.steps.start, self.steps.stop):
                rung = minimum(maximum(below + step.to(I32), 0), len(values) - 1)
                best.offer(group.round(line(rung)).rr, rung)
            (rung,) = best.values
            group.round(line(rung), _keeper(symbols, group, g))
            symbols["multiple"][g] = rung.view(U32)
