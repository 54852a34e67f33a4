"""Sampling, with the candidates in the lanes of vectors."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from puna.backends.cpu.calls import buffer
from puna.backends.cpu.lowering import CpuLowering, lower
from puna.backends.cpu.target import Target
from puna.backends.shared.calls import Buffer, Matrix, kernel
from puna.backends.shared.sampling import NEVER, Candidates, Unary, identity, penalties, pick
from puna.graph import ops
from puna.graph.step import NONE
from puna.kernels.ir import F32, I32, I64, U16, U32
from puna.kernels.language import (
    any_lane,
    lane_numbers,
    local,
    loop,
    maximum,
    minimum,
    reduce,
    return_if,
    select,
    total,
    when,
    zeros,
)
from puna.kernels.values import Pointer, Records, Value, Var, constant

_LANES = 16
_FLAGS = U16  # a bit for each lane
_BUCKETS = 256


class _VectorCandidates(Candidates):
    """Candidates in order of id, padded to whole vectors with NEVER."""

    lanes = _LANES

    def __init__(self, ids: Pointer, logits: Pointer, count: Value) -> None:
        self.ids = ids
        self.logits = logits
        self.count = Var(count)

    def vectors(self) -> Iterator[tuple[Value, Value]]:
        for at in loop(0, self.count, _LANES):
            yield at, self.logits.load(at, _LANES)

    def reduce(self, combine: Callable[[Value, Value], Value], x: Value) -> Value:
        return reduce(combine, x)

    def size(self) -> Value:
        return self.count.to(F32)

    def keep_from(self, threshold: Value, rank: Unary = identity, all_tokens: Candidates | None = None) -> None:
        kept = Var(0)
        source = all_tokens or self
        for at, x in source.vectors():
            good = ~(rank(x) < threshold) & (x > NEVER)
            with when(any_lane(good)):
                flags = good.view(_FLAGS).to(I64)
                ids = local(I32, _LANES)
                logits = local(F32, _LANES)
                ids[0] = lane_numbers(I32 * _LANES) + at.to(I32) if all_tokens else self.ids.load(at, _LANES)
                logits[0] = x
                for lane in loop(_LANES):
                    self.ids[kept] = ids[lane]
                    self.logits[kept] = logits[lane]
                    kept += flags >> lane & 1
        self.count.set(kept)
        self.logits[kept] = constant(F32 * _LANES, NEVER)

    def bucket_maxima(self) -> Candidates:
        buckets = _VectorCandidates(self.ids, local(F32, _BUCKETS), constant(I64, _BUCKETS))
        for at in loop(0, _BUCKETS, _LANES):
            buckets.logits[at] = self.logits.load(at, _LANES)
        for start in loop(_BUCKETS, self.count, _BUCKETS):
            for i in range(0, _BUCKETS, _LANES):
                buckets.logits[i] = maximum(self.logits.load(start + i, _LANES), buckets.logits.load(i, _LANES))
        return buckets


def _penalize(
    logits: Pointer,
    counts: Pointer,
    history: Pointer,
    span: tuple[Value, Value],
    measure: Unary | None,
    change: Callable[[Value, Value], Value],
) -> None:
    for place in loop(*span):
        counts[history[place]] = 0
    for place in loop(*span):
        counts[history[place]] = (
            maximum(counts[history[place]], measure(place)) if measure else counts[history[place]] + 1
        )
    for place in loop(*span):
        token = history[place]
        with when(counts[token] > 0):
            logits[token] = change(logits[token], counts[token].to(F32))
            counts[token] = 0


def _report_top(candidates: _VectorCandidates, count: Value, shift: Value, ids: Pointer, logprobs: Pointer) -> None:
    """Write the top log-probabilities. A tie for the last place goes to the lowest ids."""
    last = -candidates.max(lambda x: -x)
    listed = Var(zeros(I32))
    for tied in (False, True):
        for i in loop(candidates.count):
            with when(((candidates.logits[i] == last) == tied) & (listed < count)):
                ids[listed] = candidates.ids[i]
                logprobs[listed] = candidates.logits[i] - shift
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
    run = tokens[outputs[row].token].run
    picked = picks[row]
    settings = sampling[run]
    raw = x[row]
    history, bias_ids, bias_values, breakers = (rows[run] for rows in by_run)
    return_if(settings.sample == 0)
    logits, kept_logits, weights, kept_ids = (scratch[0] + i * (padded + _LANES) for i in range(4))
    all_tokens = _VectorCandidates(kept_ids, logits, padded)
    candidates = _VectorCandidates(kept_ids.cast(I32), kept_logits, zeros(I64))

    picked.token = NONE
    return_if(_copy(logits, raw, vocabulary, padded) != 0)
    shift = Var(zeros(F32))
    with when(settings.top_logprobs >= 0):
        shift.set(all_tokens.log_sum_exp())
        with when(settings.top_logprobs > 0):
            candidates.keep_top_k(all_tokens, settings.top_logprobs)
            _report_top(candidates, settings.top_logprobs, shift, top_ids[row], top_logprobs[row])

    for i in loop(settings.biases):
        logits[bias_ids[i]] += bias_values[i]
    penalize = partial(_penalize, logits, weights.cast(I32), history)
    penalties(penalize, settings, history, outputs[row].seen, lambda token: breakers[token] != 0)
    with when(settings.masked != 0):
        for at in loop(0, vocabulary, _LANES):
            allowed = masks[row].cast(_FLAGS)[at // _LANES].to(U32) >> lane_numbers(U32 * _LANES) & 1
            logits[at] = select(allowed != 0, logits.load(at, _LANES), NEVER)

    key = outputs[row].random.to(U32), (outputs[row].random >> 32).to(U32)
    token, picked.surprise = pick(all_tokens, candidates, weights, settings, key, vocabulary.to(F32))
    picked.token = token
    picked.logprob = raw[maximum(token, 0)] - shift


def _copy(logits: Pointer, raw: Pointer, vocabulary: Value, padded: Value) -> Value:
    """Copy and pad the logits. Returns zero if all are finite."""
    whole = vocabulary & -_LANES
    faults = Var(zeros(F32 * _LANES))
    for at in loop(0, whole, _LANES):
        logits[at] = x = raw.load(at, _LANES)
        faults.set(select(x - x == 0, faults, 1.0))
    for at in loop(whole, padded):
        x = raw[minimum(at, vocabulary - 1)]
        logits[at] = select(at < vocabulary, x, NEVER)
        faults.set(select(x - x == 0, faults, 1.0))
    return total(faults)


@lower.register
def _lower_sample(op: ops.Sample, to: CpuLowering, logits: Buffer) -> Buffer:
    step = to.step
    vocabulary = to.value.inputs[0].width
    padded = -(-vocabulary // _BUCKETS) * _BUCKETS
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
