"""Sampling, without sorting. Every cut is a threshold, found by bisection over the candidates that are left."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from puna.backends.cpu.calls import Buffer, Matrix, buffer, kernel
from puna.backends.cpu.lowering import Lowering, lower
from puna.backends.cpu.target import Target
from puna.graph import ops
from puna.graph.random import XTC_DRAW, uniform
from puna.graph.step import DRY_LONGEST, MIROSTAT_SAMPLE, NONE
from puna.kernels.form import F32, I32, I64, U16, U32
from puna.kernels.language import (
    any_lane,
    forever,
    lane_numbers,
    leave_if,
    local,
    loop,
    maximum,
    minimum,
    reduce,
    return_if,
    select,
    sqrt,
    total,
    when,
    zeros,
)
from puna.kernels.maths import exp, log
from puna.kernels.values import Pointer, Record, Records, Value, Var, constant

_LANES, _FLAGS = 16, U16  # a bit for each lane
_PEAKS = 256  # the vocabulary is dealt into this many hands; the kth best hand's peak bounds the kth best logit
_NEVER = -math.inf

Function = Callable[[Value], Value]


class _Candidates:
    """Tokens in order of id, and their logits. Both are padded to whole vectors with logits that never count."""

    def __init__(self, ids: Pointer, logits: Pointer, count: Value) -> None:
        self.ids, self.logits, self.count = ids, logits, Var(count)

    def vectors(self) -> Iterator[tuple[Value, Value]]:
        for at in loop(0, self.count, _LANES):
            yield at, self.logits.load(at, _LANES)

    def sum(self, term: Function) -> Value:
        sums = Var(zeros(F32 * _LANES))
        for _, x in self.vectors():
            sums += select(x > _NEVER, term(x), 0.0)
        return total(sums)

    def peak(self, rank: Function = lambda x: x) -> Value:
        peaks = Var(constant(F32 * _LANES, _NEVER))
        for _, x in self.vectors():
            peaks.set(maximum(select(x > _NEVER, rank(x), _NEVER), peaks))
        return reduce(maximum, peaks)

    def probability(self, scale: Value | float = 1.0) -> Function:
        peak = self.peak()
        mass = self.sum(lambda x: exp((x - peak) * scale))
        return lambda x: exp((x - peak) * scale) / mass

    def level(self, goal: Value, rank: Function = lambda x: x, weights: Pointer | None = None) -> Value:
        """The highest rank at which the candidates from there up weigh `goal`, or NaN if all together weigh less."""
        key = Var(constant(U32, 0))  # floats in their order, as unsigned integers

        def number(key: Value) -> Value:
            return select(key.view(I32) < 0, key ^ 1 << 31, ~key).view(F32)

        for bit in loop(32):
            trial, sums = key | constant(U32, 1 << 31) >> bit.to(U32), Var(zeros(F32 * _LANES))
            for at, x in self.vectors():
                sums += select(
                    rank(x) >= number(trial), 1.0 if weights is None else weights.load(at, _LANES), zeros(F32)
                )
            key.set(select(total(sums) >= goal, trial, key))
        return number(key)

    def keep_from(self, level: Value, rank: Function = lambda x: x, every: "_Candidates | None" = None) -> None:
        """Keep those that do not rank below a level, of these or of `every` token."""
        kept, source = Var(0), every or self
        for at, x in source.vectors():
            good = ~(rank(x) < level) & (x > _NEVER)
            with when(any_lane(good)):
                flags, ids, logits = good.view(_FLAGS).to(I64), local(I32, _LANES), local(F32, _LANES)
                ids[0], logits[0] = lane_numbers(I32 * _LANES) + at.to(I32) if every else self.ids.load(at, _LANES), x
                for lane in loop(_LANES):
                    self.ids[kept], self.logits[kept] = ids[lane], logits[lane]
                    kept += flags >> lane & 1
        self.count.set(kept)
        self.logits[kept] = constant(F32 * _LANES, _NEVER)

    def keep_mass(self, goal: Value, weights: Pointer, rank: Function = lambda x: x) -> None:
        probability = self.probability()
        for at, x in self.vectors():
            weights[at] = probability(x)
        self.keep_from(self.level(goal, rank, weights), rank)

    def keep_best(self, every: "_Candidates", count: Value, floor: Value | float = _NEVER) -> None:
        """Become the `count` best of every token that reach a floor, or all of those if `count` is 0."""
        hands = _Candidates(self.ids, local(F32, _PEAKS), constant(I64, _PEAKS))
        for at in loop(0, _PEAKS, _LANES):
            hands.logits[at] = every.logits.load(at, _LANES)
        for start in loop(_PEAKS, every.count, _PEAKS):
            for i in range(0, _PEAKS, _LANES):
                hands.logits[i] = maximum(every.logits.load(start + i, _LANES), hands.logits.load(i, _LANES))
        goal = select(count > 0, count.to(F32), math.inf)
        self.keep_from(maximum(hands.level(goal), floor), every=every)
        with when((count > 0) & (self.count > count.to(I64))):
            self.keep_from(self.level(goal))


def _penalize(
    logits: Pointer,
    marks: Pointer,
    history: Pointer,
    span: tuple[Value, Value],
    mark: Callable[[Value], Value],
    change: Callable[[Value, Value], Value],
) -> None:
    """Mark each token in a span of the history, then change the logit of each that has a mark, once."""
    for place in loop(*span):
        marks[history[place]] = 0
    for place in loop(*span):
        marks[history[place]] = mark(place)
    for place in loop(*span):
        token = history[place]
        with when(marks[token] > 0):
            logits[token], marks[token] = change(logits[token], marks[token].to(F32)), 0


def _penalties(
    logits: Pointer, marks: Pointer, settings: Record, history: Pointer, seen: Value, breakers: Pointer
) -> None:
    def count(place: Value) -> Value:
        return marks[history[place]] + 1

    with when(settings.repeat_penalty != 1):
        span, factor = (maximum(0, seen - settings.repeat_last_n), seen), settings.repeat_penalty
        _penalize(logits, marks, history, span, count, lambda x, _: select(x > 0, x / factor, x * factor))
    with when((settings.frequency_penalty != 0) | (settings.presence_penalty != 0)):
        each, once = settings.frequency_penalty, settings.presence_penalty
        _penalize(logits, marks, history, (settings.reply_start, seen), count, lambda x, n: x - (n * each + once))
    with when(settings.dry_multiplier != 0):
        first = maximum(0, seen - settings.dry_last_n)

        def longest(place: Value) -> Value:
            length = Var(zeros(I32))
            with forever():
                leave_if(length >= minimum(place - first, DRY_LONGEST))
                last = history[seen - 1 - length]
                leave_if((history[place - 1 - length] != last) | (breakers[last] != 0))
                length += 1
            return maximum(marks[history[place]], select(breakers[history[place]] != 0, 0, length))

        def lowered(x: Value, length: Value) -> Value:
            excess = length - settings.dry_allowed_length.to(F32)
            return select(
                excess < 0, x, x - settings.dry_multiplier * exp(minimum(60.0, excess * log(settings.dry_base)))
            )

        _penalize(logits, marks, history, (first, seen), longest, lowered)


def _sigma_floor(every: _Candidates, sigmas: Value) -> Value:
    floor = Var(constant(F32, _NEVER))
    with when(sigmas > 0):
        count = every.sum(lambda x: constant(x.type, 1))
        mean = every.sum(lambda x: x) / count
        floor.set(every.peak() - sigmas * sqrt(every.sum(lambda x: (x - mean) * (x - mean)) / count))
    return floor


def _zipf_count(top: _Candidates, vocabulary: Value, settings: Record) -> Value:
    """How many tokens to keep for the surprise limit, if probabilities follow Zipf's law. Sorts `top`'s logits."""
    size, products, squares = minimum(top.count, MIROSTAT_SAMPLE), Var(zeros(F32)), Var(zeros(F32))
    for i in loop(size):
        for j in loop(i + 1, top.count):
            a, b = top.logits[i], top.logits[j]
            top.logits[i], top.logits[j] = maximum(a, b), minimum(a, b)
    for i in loop(1, size):
        step = log(1 + 1 / i.to(F32))
        products += step * (top.logits[i - 1] - top.logits[i]) / settings.temperature
        squares += step * step
    power = products / squares
    ratio = (power - 1) / (1 - exp((1 - power) * log(vocabulary)))
    count = exp((log(ratio) + settings.surprise_limit * math.log(2)) / power)
    return select((ratio > 0) & (count > 1), minimum(count, vocabulary), 1.0).to(I32)


def _draw(left: _Candidates, weights: Pointer, settings: Record, random: Value) -> tuple[Value, Value]:
    """The place of the drawn candidate, and its surprise."""

    def chance(counter: Value) -> Value:
        return uniform(counter, random.to(U32), (random >> 32).to(U32)).view(I32).to(F32) * 2**-24

    with when(settings.typical_p < 1):
        probability = left.probability()
        typical = left.sum(lambda x: probability(x) * x)
        left.keep_mass(settings.typical_p, weights, lambda x: -abs(x - typical))
    with when(settings.top_p < 1):
        left.keep_mass(maximum(settings.top_p, 1e-30), weights)
    with when(settings.min_p > 0):
        left.keep_from(left.peak() + log(settings.min_p))
    with when(chance(constant(U32, XTC_DRAW)) < settings.xtc_probability):
        probability = left.probability()
        least = left.peak(lambda x: select(probability(x) >= settings.xtc_threshold, -x, _NEVER))
        left.keep_from(least, lambda x: -x)
    scale, peak = 1 / settings.temperature, left.peak()
    with when(settings.mirostat == 2):
        probability = left.probability(scale)
        least = exp(settings.surprise_limit * -math.log(2))
        left.keep_from(least, lambda x: select(x == peak, math.inf, probability(x)))

    best, places = Var(constant(F32 * _LANES, _NEVER)), Var(zeros(I32 * _LANES))
    for at, x in left.vectors():
        noisy = (x - peak) * scale - log(-log(chance(left.ids.load(at, _LANES).view(U32))))
        places.set(select(noisy > best, lane_numbers(I32 * _LANES) + at.to(I32), places))
        best.set(maximum(noisy, best))
    place = reduce(minimum, select(best == reduce(maximum, best), places, 2**31 - 1))
    return place, log(left.probability(scale)(left.logits[place])) * (-1 / math.log(2))


def _report_top(left: _Candidates, count: Value, shift: Value, ids: Pointer, logprobs: Pointer) -> None:
    """Ties at the last place are cut by id."""
    last, listed = -left.peak(lambda x: -x), Var(zeros(I32))
    for tied in (False, True):
        for i in loop(left.count):
            with when(((left.logits[i] == last) == tied) & (listed < count)):
                ids[listed], logprobs[listed] = left.ids[i], left.logits[i] - shift
                listed += 1


@kernel
def _sample(
    target: Target,
    row: Value,
    done: Matrix,
    x: Matrix,
    scratch: Matrix,
    outputs: Records,
    tokens: Records,
    sampling: Records,
    by_run: list[Matrix],
    masks: Matrix,
    picks: Records,
    top_ids: Matrix,
    top_logprobs: Matrix,
    vocabulary: Value,
    padded: Value,
) -> None:
    run, pick = tokens[outputs[row].token].run, picks[row]
    settings, raw, (history, bias_ids, bias_values, breakers) = sampling[run], x[row], (rows[run] for rows in by_run)
    return_if(settings.sample == 0)
    logits, kept_logits, weights, kept_ids = (scratch[0] + i * (padded + _LANES) for i in range(4))
    every, left = _Candidates(kept_ids, logits, padded), _Candidates(kept_ids.cast(I32), kept_logits, zeros(I64))

    pick.token = NONE
    return_if(_copy(logits, raw, vocabulary, padded) != 0)
    shift = Var(zeros(F32))
    with when(settings.top_logprobs >= 0):
        peak = every.peak()
        shift.set(peak + log(every.sum(lambda x: exp(x - peak))))
        with when(settings.top_logprobs > 0):
            left.keep_best(every, settings.top_logprobs)
            _report_top(left, settings.top_logprobs, shift, top_ids[row], top_logprobs[row])

    for i in loop(settings.biases):
        logits[bias_ids[i]] += bias_values[i]
    _penalties(logits, weights.cast(I32), settings, history, outputs[row].seen, breakers)
    with when(settings.masked != 0):
        for at in loop(0, vocabulary, _LANES):
            allowed = masks[row].cast(_FLAGS)[at // _LANES].to(U32) >> lane_numbers(U32 * _LANES) & 1
            logits[at] = select(allowed != 0, logits.load(at, _LANES), _NEVER)

    greedy = settings.temperature == 0
    count = Var(select(greedy, 1, settings.top_k))
    with when(~greedy & (settings.mirostat == 1)):
        left.keep_best(every, constant(I32, MIROSTAT_SAMPLE))
        count.set(_zipf_count(left, vocabulary.to(F32), settings))
    left.keep_best(every, count.get(), _sigma_floor(every, settings.top_n_sigma))
    return_if(left.count == 0)
    place, pick.surprise = Var(zeros(I32)), zeros(F32)
    with when(~greedy):
        drawn, pick.surprise = _draw(left, weights, settings, outputs[row].random)
        place.set(drawn)
    with when(place.to(I64) < left.count):  # unless the adjusted logits overflowed
        pick.token, pick.logprob = left.ids[place], raw[left.ids[place]] - shift


def _copy(logits: Pointer, raw: Pointer, vocabulary: Value, padded: Value) -> Value:
    """Returns zero if all are finite."""
    whole, faults = vocabulary & -_LANES, Var(zeros(F32 * _LANES))
    for at in loop(0, whole, _LANES):
        logits[at] = x = raw.load(at, _LANES)
        faults.set(select(x - x == 0, faults, 1.0))
    for at in loop(whole, padded):
        x = raw[minimum(at, vocabulary - 1)]
        logits[at] = select(at < vocabulary, x, _NEVER)
        faults.set(select(x - x == 0, faults, 1.0))
    return total(faults)


@lower.register
def _lower_sample(op: ops.Sample, to: Lowering, logits: Buffer) -> Buffer:
    step, vocabulary = to.step, to.value.inputs[0].width
    padded = -(-vocabulary // _PEAKS) * _PEAKS
    by_run = [step.history, step.bias_ids, step.bias_values, step.breakers]
    results = step.picks, step.top_ids, step.top_logprobs
    arguments = (
        buffer(0, 4 * (padded + _LANES), np.float32),
        step.outputs,
        step.tokens,
        step.sampling,
        by_run,
        step.masks,
    )
    return to.each_row(_sample, logits, *arguments, *results, vocabulary, padded)
