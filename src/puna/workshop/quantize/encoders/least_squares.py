"""Fits a scale and an offset to a group of weights by weighted least squares."""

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
from puna.workshop.quantize.encoders.codebooks import Codebook, Rounded
from puna.workshop.quantize.encoders.lanes import ArgMin, LaneArray, dot, safe_divide


class Affine(NamedTuple):
    """weight = scale * level - offset"""

    scale: Value
    offset: Value


class ErrorSums(NamedTuple):
    """The terms of the normal equations: importance-weighted sums of products of the residual r and the level q."""

    rr: Value
    rq: Value
    qq: Value
    r: Value
    q: Value
    one: Value

    def of_multiples(self, multiples: Affine) -> "ErrorSums":
        """The same sums in terms of the block's scale and offset, of which the group's are these multiples."""
        m, n = multiples
        return ErrorSums(self.rr, self.rq * m, self.qq * m * m, self.r * n, self.q * m * n, self.one * n * n)


class ErrorAccumulator:
    def __init__(self, lanes: int) -> None:
        self._sums = [Var(zeros(F32 * lanes)) for _ in ErrorSums._fields]

    def add(self, sums: ErrorSums) -> None:
        for total, term in zip(self._sums, sums):
            total += term

    def get(self) -> ErrorSums:
        return ErrorSums(*(total.get() for total in self._sums))


@dataclass(frozen=True)
class WeightGroup:
    """Consecutive weights that share a scale and an offset. Results that a kernel does not use are not compiled."""

    target: Target
    codebook: Codebook
    weights: LaneArray
    importance: Pointer  # of each column, so the same in all lanes
    size: int
    offsets: bool
    magnitude_weight: Value | None = None  # if given, a weight's importance grows by this times its square

    def part(self, number: Index, size: int) -> "WeightGroup":
        start = number * size
        return replace(self, weights=self.weights + start, importance=self.importance + start, size=size)

    def magnitude_weighted(self) -> "WeightGroup":
        """The same group, in which a weight as large as the root mean square is twice as important as a zero."""
        rms = self.rms()
        return replace(self, magnitude_weight=1.0 / maximum(rms * rms, 1e-30))

    def numbers(self) -> tuple[list[Value], list[Value]]:
        """The weights, and their importance."""
        weights = self.weights.first(self.size)
        columns = [self.importance[i].repeat(self.target.lanes) for i in range(self.size)]
        if self.magnitude_weight is None:
            return weights, columns
        return weights, [w * fma(x * x, self.magnitude_weight, 1.0) for w, x in zip(columns, weights)]

    def round(self, affine: Affine, store: Callable[[Value, Rounded], None] | None = None) -> ErrorSums:
        """Quantize with this scale and offset. `store` is given the index and the result of each span."""
        inverse = safe_divide(1.0, affine.scale)
        span = self.codebook.span
        totals = ErrorAccumulator(self.target.lanes)
        for number in loop(self.size // span):
            weights, importance = self.part(number, span).numbers()
            raised = [x + affine.offset if self.offsets else x for x in weights]
            rounded = self.codebook.round(self.target, [x * inverse for x in raised], importance)
            q = rounded.levels
            r = [fma(-affine.scale, level, x) for level, x in zip(q, raised)]
            wr, wq = ([w * x for w, x in zip(importance, xs)] for xs in (r, q))
            totals.add(ErrorSums(dot(wr, r), dot(wr, q), dot(wq, q), *(reduce(add, xs) for xs in (wr, wq, importance))))
            if store:
                store(number, rounded)
        return totals.get()

    def refit(self, affine: Affine, sums: ErrorSums, lowest_offset: float = -np.inf) -> tuple[Affine, Value]:
        """The least-squares scale and offset for the levels that gave these sums, and its error."""
        if not self.offsets:
            rise = safe_divide(sums.rq, sums.qq)
            return Affine(affine.scale + rise, affine.offset), sums.rr - rise * sums.rq
        determinant = sums.qq * sums.one - sums.q * sums.q
        solvable = determinant > 1e-5 * sums.qq * sums.one  # not if all the levels are the same
        drop = select(
            solvable, safe_divide(sums.rq * sums.q - sums.r * sums.qq, determinant), -safe_divide(sums.r, sums.one)
        )
        drop = maximum(drop, lowest_offset - affine.offset)
        slope = fma(drop, sums.q, sums.rq)
        rise = safe_divide(slope, sums.qq)
        error = sums.rr + drop * fma(drop, sums.one, 2.0 * sums.r) - rise * slope
        return Affine(affine.scale + rise, affine.offset + drop), error

    def bounds(self) -> tuple[Value, Value]:
        low = Var(self.weights[0])
        high = Var(self.weights[0])
        for number in loop(self.size // 8):
            some = self.part(number, 8).weights.first(8)
            low.set(minimum(reduce(minimum, some), low))
            high.set(maximum(reduce(maximum, some), high))
        return low.get(), high.get()

    def rms(self) -> Value:
        """The root mean square, weighted by importance."""
        squares, total = (Var(zeros(F32 * self.target.lanes)) for _ in range(2))
        for number in loop(self.size // 8):
            x, w = self.part(number, 8).numbers()
            squares += dot([a * b for a, b in zip(w, x)], x)
            total += reduce(add, w)
        return sqrt(safe_divide(squares.get(), total.get()))

    def best_affine(self, guesses: "InitialGuesses", lowest_offset: float = -np.inf) -> Affine:
        """Refit each initial guess, unless there is only one, and then refit the best result a few more times."""
        start = guesses.candidates(self, lowest_offset)
        count = len(guesses.levels)
        best = ArgMin(*start(0))
        for trial in loop(count * (count > 1) + guesses.refits):
            fresh = start(minimum(trial, count - 1))
            affine = Affine(*(select(trial < count, a, b) for a, b in zip(fresh, best.values)))
            affine, error = self.refit(affine, self.round(affine), lowest_offset)
            best.offer(error, *affine)
        return Affine(*best.values)


@dataclass(frozen=True)
class InitialGuesses:
    """Scales to start from. Each maps a statistic of the group, such as its largest weight, to one of `levels`."""

    levels: Sequence[float] | Sequence[tuple[float, float]]
    refits: int = 0

    def candidates(self, group: WeightGroup, lowest_offset: float) -> Callable[[Index], Affine]:
        statistic = self.statistic(group)
        levels = table(np.array(self.levels, np.float32))
        return lambda trial: Affine(statistic * (1.0 / levels[trial]), zeros(statistic.type))

    def statistic(self, group: WeightGroup) -> Value:
        raise NotImplementedError


class SignedAbsMax(InitialGuesses):
    """The weight of the largest magnitude, with its sign. The scale may then be negative."""

    def statistic(self, group: WeightGroup) -> Value:
        low, high = group.bounds()
        return select(high > -low, high, low)


class AbsMax(SignedAbsMax):
    """The largest magnitude."""

    def statistic(self, group: WeightGroup) -> Value:
        return abs(super().statistic(group))


class Rms(InitialGuesses):
    """The root mean square, weighted by importance."""

    def statistic(self, group: WeightGroup) -> Value:
        return group.rms()


class MinMax(InitialGuesses):
    """The least weight and the greatest, with a level for each."""

    def candidates(self, group: WeightGroup, lowest_offset: float) -> Callable[[Index], Affine]:
        low, high = group.bounds()
        levels = table(np.array(self.levels, np.float32))
        low = minimum(low, -lowest_offset)

        def affine(trial: Index) -> Affine:
            scale = (high - low) * (1.0 / (levels[2 * trial + 1] - levels[2 * trial]))
            return Affine(scale, scale * levels[2 * trial] - low)

        return affine
