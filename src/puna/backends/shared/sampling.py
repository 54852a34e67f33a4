"""Sampling without sorting, written once for the CPU and the GPU.

Top-k, top-p and the other truncations each keep the candidates above a threshold, which is found by bisection on the
bits of a float. The token is then drawn by the Gumbel-max trick.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from puna.graph.random import XTC_DRAW, uniform
from puna.graph.step import DRY_LONGEST, MIROSTAT_SAMPLE, NONE
from puna.kernels.ir import F32, I32, U32
from puna.kernels.language import break_if, forever, loop, maximum, minimum, select, sqrt, when, zeros
from puna.kernels.maths import exp, log
from puna.kernels.values import Pointer, Record, Value, Var, constant

NEVER = float(np.finfo(np.float32).min)  # stands for -inf, since a GPU's compiler may assume that nothing is infinite

Unary = Callable[[Value], Value]
# penalize(span, measure, change) counts each token in a span of the history or, given `measure`, takes the largest
# measure of its positions. Each token with a positive count then gets the logit change(logit, count).
Penalize = Callable[[tuple[Value, Value], Unary | None, Callable[[Value, Value], Value]], None]


def identity(x: Value) -> Value:
    return x


class Candidates(ABC):
    """Tokens and their logits, strided over the lanes of a vector or the threads of a workgroup."""

    lanes: int
    ids: Pointer
    logits: Pointer

    @abstractmethod
    def vectors(self) -> Iterator[tuple[Value, Value]]:
        """A loop that yields the index and the logits of each vector."""

    @abstractmethod
    def reduce(self, combine: Callable[[Value, Value], Value], x: Value) -> Value:
        """One value from those of all the lanes or threads."""

    @abstractmethod
    def size(self) -> Value:
        """How many have been kept, as a float."""

    @abstractmethod
    def keep_from(self, threshold: Value, rank: Unary = identity, all_tokens: "Candidates | None" = None) -> None:
        """Keep the candidates whose rank reaches a threshold. With `all_tokens`, choose among those instead."""

    @abstractmethod
    def bucket_maxima(self) -> "Candidates":
        """The maxima of a few hundred buckets. The kth largest is a cheap lower bound on the kth largest logit."""

    def sum(self, term: Unary) -> Value:
        sums = Var(zeros(F32 * self.lanes))
        for _, x in self.vectors():
            sums += select(x > NEVER, term(x), 0.0)
        return self.reduce(Value.__add__, sums)

    def max(self, rank: Unary = identity) -> Value:
        maxima = Var(constant(F32 * self.lanes, NEVER))
        for _, x in self.vectors():
            maxima.set(maximum(select(x > NEVER, rank(x), NEVER), maxima))
        return self.reduce(maximum, maxima)

    def log_sum_exp(self) -> Value:
        largest = self.max()
        return largest + log(self.sum(lambda x: exp(x - largest)))

    def probability(self, scale: Value | float = 1.0) -> Unary:
        largest = self.max()
        denominator = self.sum(lambda x: exp((x - largest) * scale))
        return lambda x: exp((x - largest) * scale) / denominator

    def threshold(self, goal: Value, rank: Unary = identity, weights: Pointer | None = None) -> Value:
        """The highest rank such that the candidates at or above it weigh at least `goal`, or NEVER if none does."""
        key = Var(constant(U32, 0))  # floats in their order, as unsigned integers

        def number(key: Value) -> Value:
            return select(key.view(I32) < 0, key ^ 1 << 31, ~key).view(F32)

        for bit in loop(32):
            guess = key | constant(U32, 1 << 31) >> bit.to(U32)
            sums = Var(zeros(F32 * self.lanes))
            for at, x in self.vectors():
                weight = 1.0 if weights is None else weights.load(at, self.lanes)
                sums += select(rank(x) >= number(guess), weight, zeros(F32))
            key.set(select(self.reduce(Value.__add__, sums) >= goal, guess, key))
        return select(key < 1 << 23, NEVER, number(key))

    def keep_top_p(self, goal: Value, weights: Pointer, rank: Unary = identity) -> None:
        probability = self.probability()
        for at, x in self.vectors():
            weights[at] = probability(x)
        self.keep_from(self.threshold(goal, rank, weights), rank)

    def keep_top_k(self, all_tokens: "Candidates", count: Value, floor: Value | float = NEVER) -> None:
        """Keep the `count` best of `all_tokens` that reach `floor`, or all that reach it if `count` is 0."""
        buckets = all_tokens.bucket_maxima()
        bound = Var(constant(F32, NEVER))
        with when(count == 1):
            bound.set(buckets.max())
        with when(count > 1):
            bound.set(buckets.threshold(count.to(F32)))
        self.keep_from(maximum(bound, floor), all_tokens=all_tokens)
        with when((count > 1) & (self.size() > count.to(F32))):
            self.keep_from(self.threshold(count.to(F32)))

    def argmax(self, score: Callable[[Value, Value], Value]) -> Value:
        """The id with the highest score(id, logit), or NONE if there are no candidates. The lowest id wins a tie."""
        best = Var(constant(F32 * self.lanes, NEVER))
        best_ids = Var(constant(I32 * self.lanes, NONE))
        for at, x in self.vectors():
            ids = self.ids.load(at, self.lanes)
            scores = select(x > NEVER, score(ids, x), NEVER)
            best_ids.set(select(scores > best, ids, best_ids))
            best.set(maximum(scores, best))
        return self.reduce(minimum, select(best == self.reduce(maximum, best), best_ids, 2**31 - 1))


def penalties(penalize: Penalize, settings: Record, history: Pointer, seen: Value, breaks: Unary) -> None:
    window_start = maximum(0, seen - settings.repeat_last_n)
    with when(settings.repeat_penalty != 1):
        factor = settings.repeat_penalty
        penalize((window_start, seen), None, lambda x, _: select(x > 0, x / factor, x * factor))
    with when((settings.frequency_penalty != 0) | (settings.presence_penalty != 0)):
        frequency = settings.frequency_penalty
        presence = settings.presence_penalty
        start = select(settings.windowed_penalties != 0, window_start, settings.reply_start)
        penalize((start, seen), None, lambda x, n: x - (n * frequency + presence))
    with when(settings.dry_multiplier != 0):
        first = maximum(0, seen - settings.dry_last_n)

        def longest(place: Value) -> Value:
            length = Var(zeros(I32))
            with forever():
                break_if(length >= minimum(place - first, DRY_LONGEST))
                last = history[seen - 1 - length]
                break_if((history[place - 1 - length] != last) | breaks(last))
                length += 1
            return select(breaks(history[place]), 0, length)

        def lowered(x: Value, length: Value) -> Value:
            excess = length - settings.dry_allowed_length.to(F32)
            return select(
                excess < 0, x, x - settings.dry_multiplier * exp(minimum(60.0, excess * log(settings.dry_base)))
            )

        penalize((first, seen), longest, lowered)


def pick(
    all_tokens: Candidates,
    candidates: Candidates,
    weights: Pointer,
    settings: Record,
    key: tuple[Value, Value],
    vocabulary: Value,
) -> tuple[Value, Value]:
    """A token or NONE, and its surprise. `candidates` and `weights` are scratch."""

    def chance(counter: Value) -> Value:
        return uniform(counter.view(U32), *key).view(I32).to(F32) * 2**-24

    greedy = settings.temperature == 0
    count = Var(select(greedy, 1, settings.top_k))
    token = Var(constant(I32, NONE))
    surprise = Var(zeros(F32))
    with when(~greedy & (settings.mirostat == 1)):
        candidates.keep_top_k(all_tokens, constant(I32, MIROSTAT_SAMPLE))
        count.set(_zipf_count(candidates, vocabulary, settings))
    candidates.keep_top_k(all_tokens, count.get(), _sigma_floor(all_tokens, settings.top_n_sigma))
    with when(greedy):
        token.set(candidates.argmax(lambda ids, x: x))
    with when(~greedy):
        _truncate(candidates, weights, settings, chance(constant(U32, XTC_DRAW)))
        scale = 1 / settings.temperature
        largest = candidates.max()
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        token.set(
            candidates.argmax(lambda ids, x: select(x < largest, (x - largest) * scale, 0.0) - log(-log(chance(ids))))
        )
        surprise.set(log(candidates.probability(scale)(all_tokens.logits[maximum(token, 0)])) * (-1 / math.log(2)))
    return token.get(), select(token == NONE, 0.0, surprise)


def _sigma_floor(all_tokens: Candidates, sigmas: Value) -> Value:
    floor = Var(constant(F32, NEVER))
    with when(sigmas > 0):
        count = all_tokens.sum(lambda x: constant(x.type, 1))
        mean = all_tokens.sum(identity) / count
        floor.set(all_tokens.max() - sigmas * sqrt(all_tokens.sum(lambda x: (x - mean) * (x - mean)) / count))
    return floor


def _zipf_count(top: Candidates, vocabulary: Value, settings: Record) -> Value:
    """Mirostat 1: how many tokens to keep for the surprise limit, if probabilities follow Zipf's law."""
    logit = Var(top.max())
    products = Var(zeros(F32))
    squares = Var(zeros(F32))
    for place in loop(constant(F32, 1), minimum(top.size(), MIROSTAT_SAMPLE)):
        tied = top.sum(lambda x: select(x >= logit, constant(F32, 1), 0)) > place
        following = select(tied, logit, top.max(lambda x: select(x < logit, x, NEVER)))
        step = log(1 + 1 / place)
        products += step * (logit - following) / settings.temperature
        squares += step * step
        logit.set(following)
    power = products / squares
    ratio = (power - 1) / (1 - exp((1 - power) * log(vocabulary)))
    count = exp((log(ratio) + settings.surprise_limit * math.log(2)) / power)
    return select((ratio > 0) & (count > 1), minimum(count, vocabulary), 1.0).to(I32)


def _truncate(candidates: Candidates, weights: Pointer, settings: Record, xtc_chance: Value) -> None:
    with when(settings.typical_p < 1):
        probability = candidates.probability()
        typical = candidates.sum(lambda x: probability(x) * x)
        candidates.keep_top_p(settings.typical_p, weights, lambda x: -abs(x - typical))
    with when(settings.top_p < 1):
        candidates.keep_top_p(maximum(settings.top_p, 1e-30), weights)
    with when(settings.min_p > 0):
        candidates.keep_from(candidates.max() + log(settings.min_p))
    with when(xtc_chance < settings.xtc_probability):
        probability = candidates.probability()
        least = candidates.max(lambda x: select(probability(x) >= settings.xtc_threshold, -x, NEVER))
        candidates.keep_from(least, lambda x: -x)
    with when(settings.mirostat == 2):
        largest = candidates.max()
        probability = candidates.probability(1 / settings.temperature)
        least = exp(settings.surprise_limit * -math.log(2))
        candidates.keep_from(least, lambda x: select(x == largest, -NEVER, probability(x)))
