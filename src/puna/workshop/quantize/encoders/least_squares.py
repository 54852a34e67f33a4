"""The error of one scale and offset for a run of weights, and the search for good ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from puna.backends.cpu.target import Target
from puna.kernels.ir import F32
from puna.kernels.language import fma, loop, maximum, minimum, select, sqrt, table, zeros
from puna.kernels.values import Index, Pointer, Value, Var
from puna.workshop.quantize.encoders.codebooks import Alphabet, Rounded
from puna.workshop.quantize.encoders.lanes import Best, Vectors, dot, ratio


class Line(NamedTuple):
    """weight = scale * level - offset"""

    scale: Value
    offset: Value


class Sums(NamedTuple):
    """Sums over weights, each times its importance, of products of its residual r and its level q."""

    rr: Value
    rq: Value
    qq: Value
    r: Value
    q: Value
    one: Value

    def of_multiples(self, multiples: Line) -> "Sums":
        """The sums for a line that is multiplied by these to give the group's."""
        m, n = multiples
        return Sums(self.rr, self.rq * m, self.qq * m * m, self.r * n, self.q * m * n, self.one * n * n)


class Totals:
    def __init__(self, lanes: int) -> None:
        self._sums = [Var(zeros(F32 * lanes)) for _ in Sums._fields]

    def add(self, sums: Sums) -> None:
        for total, term in zip(self._sums, sums):
            total += term

    def get(self) -> Sums:
        return Sums(*(total.get() for total in self._sums))


@dataclass(frozen=True)
class Run:
    """Consecutive weights that share a line. What a caller does not use of a result is never computed."""

    target: Target
    alphabet: Alphabet
    weights: Vectors
    importance: Pointer  # of each column, so the same in all lanes
    size: int
    offsets: bool
    stress: Value | None = None  # if given, a weight's importance grows by this times its square

    def part(self, number: Index, size: int) -> "Run":
        start = number * size
        return replace(self, weights=self.weights + start, importance=self.importance + start, size=size)

    def stressed(self) -> "Run":
        """The same, with a weight as large as their root mean square counting twice as much as a zero."""
        spread = self.spread()
        return replace(self, stress=1.0 / maximum(spread * spread, 1e-30))

    def numbers(self) -> tuple[list[Value], list[Value]]:
        """The weights, and their importance."""
        weights = self.weights.first(self.size)
        columns = [self.importance[i].repeat(self.target.lanes) for i in range(self.size)]
        if self.stress is None:
            return weights, columns
        return weights, [w * fma(x * x, self.stress, 1.0) for w, x in zip(columns, weights)]

    def round(self, line: Line, keep: Callable[[Value, Rounded], None] | None = None) -> Sums:
        """`keep` is given the number of each span, and what it was rounded to."""
        inverse = ratio(1.0, line.scale)
        span = self.alphabet.span
        totals = Totals(self.target.lanes)
        for number in loop(self.size // span):
            weights, importance = self.part(number, span).numbers()
            raised = [x + line.offset if self.offsets else x for x in weights]
            rounded = self.alphabet.round(self.target, [x * inverse for x in raised], importance)
            q = rounded.levels
            r = [fma(-line.scale, level, x) for level, x in zip(q, raised)]
            wr, wq = ([w * x for w, x in zip(importance, xs)] for xs in (r, q))
            totals.add(Sums(dot(wr, r), dot(wr, q), dot(wq, q), *(reduce(add, xs) for xs in (wr, wq, importance))))
            if keep:
                keep(number, rounded)
        return totals.get()

    def refit(self, line: Line, sums: Sums, lowest_offset: float = -np.inf) -> tuple[Line, Value]:
        """The least-squares line for the levels that gave these sums, and its error."""
        if not self.offsets:
            rise = ratio(sums.rq, sums.qq)
            return Line(line.scale + rise, line.offset), sums.rr - rise * sums.rq
        determinant = sums.qq * sums.one - sums.q * sums.q
        solvable = determinant > 1e-5 * sums.qq * sums.one  # not if all the levels are the same
        drop = select(solvable, ratio(sums.rq * sums.q - sums.r * sums.qq, determinant), -ratio(sums.r, sums.one))
        drop = maximum(drop, lowest_offset - line.offset)
        slope = fma(drop, sums.q, sums.rq)
        rise = ratio(slope, sums.qq)
        error = sums.rr + drop * fma(drop, sums.one, 2.0 * sums.r) - rise * slope
        return Line(line.scale + rise, line.offset + drop), error

    def bounds(self) -> tuple[Value, Value]:
        low = Var(self.weights[0])
        high = Var(self.weights[0])
        for number in loop(self.size // 8):
            some = self.part(number, 8).weights.first(8)
            low.set(minimum(reduce(minimum, some), low))
            high.set(maximum(reduce(maximum, some), high))
        return low.get(), high.get()

    def spread(self) -> Value:
        """The root mean square, by importance."""
        squares, total = (Var(zeros(F32 * self.target.lanes)) for _ in range(2))
        for number in loop(self.size // 8):
            x, w = self.part(number, 8).numbers()
            squares += dot([a * b for a, b in zip(w, x)], x)
            total += reduce(add, w)
        return sqrt(ratio(squares.get(), total.get()))

    def best_line(self, starts: "Starts", lowest_offset: float = -np.inf) -> Line:
        """Refit each start unless there is only one, and then the best line so far a few times more."""
        start = starts.lines(self, lowest_offset)
        count = len(starts.levels)
        best = Best(*start(0))
        for trial in loop(count * (count > 1) + starts.refits):
            fresh = start(minimum(trial, count - 1))
            line = Line(*(select(trial < count, a, b) for a, b in zip(fresh, best.values)))
            line, error = self.refit(line, self.round(line), lowest_offset)
            best.offer(error, *line)
        return Line(*best.values)


@dataclass(frozen=True)
class Starts:
    """Lines to start from. Each puts some measure of the run at given levels."""

    levels: Sequence[float] | Sequence[tuple[float, float]]
    refits: int = 0

    def lines(self, run: Run, lowest_offset: float) -> Callable[[Index], Line]:
        measure = self.measure(run)
        levels = table(np.array(self.levels, np.float32))
        return lambda trial: Line(measure * (1.0 / levels[trial]), zeros(measure.type))

    def measure(self, run: Run) -> Value:
        raise NotImplementedError


class Peak(Starts):
    """The weight of the largest magnitude, with its sign, which the scale then takes."""

    def measure(self, run: Run) -> Value:
        low, high = run.bounds()
        return select(high > -low, high, low)


class Magnitude(Peak):
    """The largest magnitude."""

    def measure(self, run: Run) -> Value:
        return abs(super().measure(run))


class Spread(Starts):
    """The root mean square, by importance."""

    def measure(self, run: Run) -> Value:
        return run.spread()


class Ends(Starts):
    """The least weight and the greatest, with a level for each."""

    def lines(self, run: Run, lowest_offset: float) -> Callable[[Index], Line]:
        (low, high) = run.bounds()
        levels = table(np.array(self.levels, np.float32))
        low = minimum(low, -lowest_offset)

        def line(trial: Index) -> Line:
            scale = (high - low) * (1.0 / (levels[2 * trial + 1] - levels[2 * trial]))
            return Line(scale, scale * levels[2 * trial] - low)

        return line
