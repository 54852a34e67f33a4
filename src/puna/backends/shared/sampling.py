"""Sampling, without sorting. Every cut is a threshold, found by bisection over the candidates that are left."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from puna.graph.random import XTC_DRAW, uniform
from puna.graph.step import DRY_LONGEST, MIROSTAT_SAMPLE, NONE
from puna.kernels.ir import F32, I32, U32
from puna.kernels.language import forever, leave_if, loop, maximum, minimum, select, sqrt, when, zeros
from puna.kernels.maths import exp, log
from puna.kernels.values import Pointer, Record, Value, Var, constant

NEVER = float(np.finfo(np.float32).min)  # the compilers of GPUs may take it that nothing is infinite

Function = Callable[[Value], Value]
# Marks each token in a span of the history with the largest value of a function of its places, or else with their
# number. Then it changes the logit of each token that has a mark, by a function of the two.
Penalize = Callable[[tuple[Value, Value], Function | None, Callable[[Value, Value], Value]], None]


def itself(x: Value) -> Value:
    return x


class Candidates(ABC):
    """Tokens and their logits, dealt to the lanes of a vector or to the threads of a team."""

    lanes: int
    ids: Pointer
    logits: Pointer

    @abstractmethod
    def vectors(self) -> Iterator[tuple[Value, Value]]:
        """A loop over places and their logits."""

    @abstractmethod
    def reduce(self, combine: Callable[[Value, Value], Value], x: Value) -> Value:
        """One value from those of all the lanes or threads."""

    @abstractmethod
    def size(self) -> Value:
        """How many have been kept, as a float."""

    @abstractmethod
    def keep_from(self, level: Value, rank: Function = itself, every: "Candidates | None" = None) -> None:
        """Keep those that do not rank below a level, of these or of `every` token."""

    @abstractmethod
    def hands(self) -> "Candidates":
        """The peaks of a few hundred hands into which these are dealt. The kth best bounds the kth best logit."""

    def sum(self, term: Function) -> Value:
        sums = Var(zeros(F32 * self.lanes))
        for _, x in self.vectors():
            sums += select(x > NEVER, term(x), 0.0)
        return self.reduce(Value.__add__, sums)

    def peak(self, rank: Function = itself) -> Value:
        peaks = Var(constant(F32 * self.lanes, NEVER))
        for _, x in self.vectors():
            peaks.set(maximum(select(x > NEVER, rank(x), NEVER), peaks))
        return self.reduce(maximum, peaks)

    def log_mass(self) -> Value:
        peak = self.peak()
        return peak + log(self.sum(lambda x: exp(x - peak)))

    def probability(self, scale: Value | float = 1.0) -> Function:
        peak = self.peak()
        mass = self.sum(lambda x: exp((x - peak) * scale))
        return lambda x: exp((x - peak) * scale) / mass

    def level(self, goal: Value, rank: Function = itself, weights: Pointer | None = None) -> Value:
        """The highest rank at which the candidates from there up weigh `goal`, or NEVER if all together weigh less."""
        key = Var(constant(U32, 0))  # floats in their order, as unsigned integers

        def number(key: Value) -> Value:
            return select(key.view(I32) < 0, key ^ 1 << 31, ~key).view(F32)

        for bit in loop(32):
            trial = key | constant(U32, 1 << 31) >> bit.to(U32)
            sums = Var(zeros(F32 * self.lanes))
            for at, x in self.vectors():
                weight = 1.0 if weights is None else weights.load(at, self.lanes)
                sums += select(rank(x) >= number(trial), weight, zeros(F32))
            key.set(select(self.reduce(Value.__add__, sums) >= goal, trial, key))
        return select(key < 1 << 23, NEVER, number(key))

    def keep_mass(self, goal: Value, weights: Pointer, rank: Function = itself) -> None:
        probability = self.probability()
        for at, x in self.vectors():
            weights[at] = probability(x)
        self.keep_from(self.level(goal, rank, weights), rank)

    def keep_best(self, every: "Candidates", count: Value, floor: Value | float = NEVER) -> None:
        """Become the `count` best of every token that reach a floor, or all of those if `count` is 0."""
        hands = every.hands()
        bound = Var(constant(F32, NEVER))
        with when(count == 1):
            bound.set(hands.peak())
        with when(count > 1):
            bound.set(hands.level(count.to(F32)))
        self.keep_from(maximum(bound, floor), every=every)
        with when((count > 1) & (self.size() > count.to(F32))):
            self.keep_from(self.level(count.to(F32)))

    def winner(self, score: Callable[[Value, Value], Value]) -> Value:
        """The id with the highest score, given ids and logits. The lowest wins a tie, and NONE if there are none."""
        best = Var(constant(F32 * self.lanes, NEVER))
        winners = Var(constant(I32 * self.lanes, NONE))
        for at, x in self.vectors():
            ids = self.ids.load(at, self.lanes)
            scores = select(x > NEVER, score(ids, x), NEVER)
            winners.set(select(scores > best, ids, winners))
            best.set(maximum(scores, best))
        return self.reduce(minimum, select(best == self.reduce(maximum, best), winners, 2**31 - 1))


def penalties(penalize: Penalize, settings: Record, history: Pointer, seen: Value, breaks: Function) -> None:
    window_start = maximum(0, seen - settings.repeat_last_n)
    with when(settings.repeat_penalty != 1):
        factor = settings.repeat_penalty
        penalize((window_start, seen), None, lambda x, _: select(x > 0, x / factor, x * factor))
    with when((settings.frequency_penalty != 0) | (settings.presence_penalty != 0)):
        each = settings.frequency_penalty
        once = settings.presence_penalty
        start = select(settings.windowed_penalties != 0, window_start, settings.reply_start)
        penalize((start, seen), None, lambda x, n: x - (n * each + once))
    with when(settings.dry_multiplier != 0):
        first = maximum(0, seen - settings.dry_last_n)

        def longest(place: Value) -> Value:
            length = Var(zeros(I32))
            with forever():
                leave_if(length >= minimum(place - first, DRY_LONGEST))
                last = history[seen - 1 - length]
                leave_if((history[place - 1 - length] != last) | breaks(last))
                length += 1
            return select(breaks(history[place]), 0, length)

        def lowered(x: Value, length: Value) -> Value:
            excess = length - settings.dry_allowed_length.to(F32)
            return select(
                excess < 0, x, x - settings.dry_multiplier * exp(minimum(60.0, excess * log(settings.dry_base)))
            )

        penalize((first, seen), longest, lowered)


def pick(
    every: Candidates, left: Candidates, weights: Pointer, settings: Record, key: tuple[Value, Value], vocabulary: Value
) -> tuple[Value, Value]:
    """A token or NONE, and its surprise. `left` and `weights` are scratch."""

    def chance(counter: Value) -> Value:
        return uniform(counter.view(U32), *key).view(I32).to(F32) * 2**-24

    greedy = settings.temperature == 0
    count = Var(select(greedy, 1, settings.top_k))
    token = Var(constant(I32, NONE))
    surprise = Var(zeros(F32))
    with when(~greedy & (settings.mirostat == 1)):
        left.keep_best(every, constant(I32, MIROSTAT_SAMPLE))
        count.set(_zipf_count(left, vocabulary, settings))
    left.keep_best(every, count.get(), _sigma_floor(every, settings.top_n_sigma))
    with when(greedy):
        token.set(left.winner(lambda ids, x: x))
    with when(~greedy):
        _cut(left, weights, settings, chance(constant(U32, XTC_DRAW)))
        scale = 1 / settings.temperature
        peak = left.peak()
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        token.set(left.winner(lambda ids, x: select(x < peak, (x - peak) * scale, 0.0) - log(-log(chance(ids)))))
        surprise.set(log(left.probability(scale)(every.logits[maximum(token, 0)])) * (-1 / math.log(2)))
    return token.get(), select(token == NONE, 0.0, surprise)


def _sigma_floor(every: Candidates, sigmas: Value) -> Value:
    floor = Var(constant(F32, NEVER))
    with when(sigmas > 0):
        count = every.sum(lambda x: constant(x.type, 1))
        mean = every.sum(itself) / count
        floor.set(every.peak() - sigmas * sqrt(every.sum(lambda x: (x - mean) * (x - mean)) / count))
    return floor


def _zipf_count(top: Candidates, vocabulary: Value, settings: Record) -> Value:
    """How many tokens to keep for the surprise limit, if probabilities follow Zipf's law."""
    logit = Var(top.peak())
    products = Var(zeros(F32))
    squares = Var(zeros(F32))
    for place in loop(constant(F32, 1), minimum(top.size(), MIROSTAT_SAMPLE)):
        tied = top.sum(lambda x: select(x >= logit, constant(F32, 1), 0)) > place
        following = select(tied, logit, top.peak(lambda x: select(x < logit, x, NEVER)))
        step = log(1 + 1 / place)
        products += step * (logit - following) / settings.temperature
        squares += step * step
        logit.set(following)
    power = products / squares
    ratio = (power - 1) / (1 - exp((1 - power) * log(vocabulary)))
    count = exp((log(ratio) + settings.surprise_limit * math.log(2)) / power)
    return select((ratio > 0) & (count > 1), minimum(count, vocabulary), 1.0).to(I32)


def _cut(left: Candidates, weights: Pointer, settings: Record, xtc_chance: Value) -> None:
    with when(settings.typical_p < 1):
        probability = left.probability()
        typical = left.sum(lambda x: probability(x) * x)
        left.keep_mass(settings.typical_p, weights, lambda x: -abs(x - typical))
    with when(settings.top_p < 1):
        left.keep_mass(maximum(settings.top_p, 1e-30), weights)
    with when(settings.min_p > 0):
        left.keep_from(left.peak() + log(settings.min_p))
    with when(xtc_chance < settings.xtc_probability):
        probability = left.probability()
        least = left.peak(lambda x: select(probability(x) >= settings.xtc_threshold, -x, NEVER))
        left.keep_from(least, lambda x: -x)
    with when(settings.mirostat == 2):
        peak = left.peak()
        probability = left.probability(1 / settings.temperature)
        least = exp(settings.surprise_limit * -math.log(2))
        left.keep_from(least, lambda x: select(x == peak, -NEVER, probability(x)))
