"""Sampling with a workgroup for each row. Tokens are strided over its threads, and each keeps its own candidates."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from puna.backends.gpu.descriptor import Descriptor
from puna.backends.gpu.lowering import GpuLowering, lower
from puna.backends.gpu.workgroup import Workgroup, power_of_two
from puna.backends.shared.calls import Buffer, Matrix, kernel
from puna.backends.shared.sampling import NEVER, Candidates, Unary, identity, penalties, pick
from puna.backends.shared.simd import Combine
from puna.graph import ops
from puna.graph.build import Graph
from puna.graph.step import NONE, PICK
from puna.kernels.ir import F32, I32, U32
from puna.kernels.language import loop, maximum, select, when, zeros
from puna.kernels.threads import Fields, Words, barrier, workgroup_id
from puna.kernels.values import Pointer, Value, Var, constant

_WORKGROUPS = 32  # only so many share the rows, since each needs scratch of several times the vocabulary
_SCRATCH = 5  # rows of the size of the vocabulary, for each workgroup


class _ThreadCandidates(Candidates):
    lanes = 1

    def __init__(self, workgroup: Workgroup, ids: Words, logits: Words, end: int) -> None:
        self.workgroup = workgroup
        self.ids = ids
        self.logits = logits
        self._end = Var(end)

    def vectors(self) -> Iterator[tuple[Value, Value]]:
        return ((at, self.logits[at]) for at in loop(self.workgroup.thread, self._end.get(), self.workgroup.threads))

    def reduce(self, combine: Combine, x: Value) -> Value:
        return self.workgroup.reduce(combine, x)

    def size(self) -> Value:
        return self.sum(lambda x: constant(F32, 1))

    def keep_from(self, threshold: Value, rank: Unary = identity, all_tokens: Candidates | None = None) -> None:
        kept = Var(self.workgroup.thread)
        for at, x in (all_tokens or self).vectors():
            with when((rank(x) >= threshold) & (x > NEVER)):
                self.ids[kept] = at if all_tokens else self.ids[at]
                self.logits[kept] = x
                kept += self.workgroup.threads
        self._end.set(kept)

    def bucket_maxima(self) -> Candidates:
        return _ThreadMaxima(self)


class _ThreadMaxima(_ThreadCandidates):
    def __init__(self, all_tokens: _ThreadCandidates) -> None:
        self.workgroup = all_tokens.workgroup
        self._max = Var(constant(F32, NEVER))
        for _, x in all_tokens.vectors():
            self._max.set(maximum(x, self._max))

    def vectors(self) -> Iterator[tuple[Value, Value]]:
        yield self.workgroup.thread, self._max.get()


class _SamplerBuffers(NamedTuple):
    """What the sampler writes: results for each output, and then scratch for each workgroup.

    Scratch is in few blocks, since a kernel may have only eight arrays.
    """

    picks: Any
    top_ids: Any
    top_logprobs: Any
    logits: Any
    kept_ids: Any
    kept_logits: Any
    weights: Any
    counts: Any


def _report_top(
    candidates: _ThreadCandidates, count: Value, shift: Value, listed: Words, ids: Words, logprobs: Words
) -> None:
    """Write the top log-probabilities. A tie for the last place goes to the lowest ids."""
    last = -candidates.max(lambda x: -x)
    bound = Var(0)
    for bit in loop(23, 47):  # the highest id below which no more than `count` are listed
        guess = bound | constant(I32, 1 << 23) >> bit - 23
        found = Var(0)
        for at, x in candidates.vectors():
            found += select((x > last) | (candidates.ids[at] < guess), 1, 0)
        bound.set(select(candidates.workgroup.total(found) <= count, guess, bound))
    with when(candidates.workgroup.thread == 0):
        listed[0] = 0
    barrier(storage=True)
    for at, x in candidates.vectors():
        with when((x > last) | (candidates.ids[at] < bound)):
            place = listed.atomic_add(0, 1)
            ids[place] = candidates.ids[at]
            logprobs[place] = x - shift


def _adjust(workgroup: Workgroup, logits: Words, counts: Words, step: Descriptor, row: Value, vocabulary: int) -> None:
    run = step.token(step.output(row).token).run
    settings = step.sampling(run)
    history = step.extra("history", run)
    breakers = step.extra("breakers", run)

    def penalize(span: tuple[Value, Value], measure: Unary | None, change: Callable[[Value, Value], Value]) -> None:
        for token in workgroup.strided(vocabulary):
            counts[token] = 0
        barrier(storage=True)
        for place in loop(span[0] + workgroup.thread, span[1], workgroup.threads):
            if measure:
                counts.atomic_max(history[place], measure(place))
            else:
                counts.atomic_add(history[place], 1)
        barrier(storage=True)
        for token in workgroup.strided(vocabulary):
            with when(counts[token] > 0):
                logits[token] = change(logits[token], counts[token].to(F32))

    barrier(storage=True)
    for i in loop(workgroup.thread, settings.biases, workgroup.threads):
        logits[step.extra("bias_ids", run)[i]] += step.extra("bias_values", run).cast(F32)[i]
    barrier(storage=True)
    penalties(penalize, settings, history, step.output(row).seen, lambda id: breakers[id // 4] >> id % 4 * 8 & 255 != 0)
    with when(settings.masked != 0):
        mask = step.extra("masks", run) + row * -(-vocabulary // 32)
        for token in workgroup.strided(vocabulary):
            logits[token] = select(mask[token // 32] >> token % 32 & 1 != 0, logits[token], NEVER)
    barrier(storage=True)


def _sample_row(
    workgroup: Workgroup, out: _SamplerBuffers, raw: Pointer, step: Descriptor, row: Value, vocabulary: int
) -> None:
    # `row % _WORKGROUPS` is the workgroup's id. With the id itself, ptxas hoists every address out of the loop over
    # rows, and spills them.
    logits, kept_ids, kept_logits, weights, counts = (scratch[row % _WORKGROUPS] for scratch in out[3:])
    settings = step.sampling(step.token(step.output(row).token).run)
    picked = Fields(out.picks[row], PICK, 0)
    all_tokens = _ThreadCandidates(workgroup, kept_ids, logits, vocabulary)
    candidates = _ThreadCandidates(workgroup, kept_ids, kept_logits, 0)
    faults = Var(0)
    shift = Var(zeros(F32))
    token = Var(NONE)
    surprise = Var(zeros(F32))
    for at in workgroup.strided(vocabulary):
        logits[at] = x = raw[at]
        faults += select(x.view(U32) & 0x7F800000 == 0x7F800000, 1, 0)
    with when(workgroup.total(faults) == 0):
        with when(settings.top_logprobs >= 0):
            shift.set(all_tokens.log_sum_exp())
        with when(settings.top_logprobs > 0):
            candidates.keep_top_k(all_tokens, settings.top_logprobs)
            _report_top(candidates, settings.top_logprobs, shift, counts, out.top_ids[row], out.top_logprobs[row])
        _adjust(workgroup, logits, counts, step, row, vocabulary)
        drawn = pick(
            all_tokens, candidates, weights, settings, step.output(row).halves("random"), constant(F32, vocabulary)
        )
        token.set(drawn[0])
        surprise.set(drawn[1])
    with when(workgroup.thread == 0):
        picked.token = token
        picked.logprob = raw[maximum(token, 0)] - shift
        picked.surprise = surprise
    barrier(storage=True)


@kernel
def _sample(workgroup: Workgroup, out: _SamplerBuffers, x: Matrix, step: Descriptor, vocabulary: int) -> None:
    for row in loop(workgroup_id(0), step.header.outputs, _WORKGROUPS):
        with when(step.sampling(step.token(step.output(row).token).run).sample != 0):
            _sample_row(workgroup, out, x[row], step, row, vocabulary)


def scratch_bytes(graph: Graph) -> int:
    vocabularies = sum(value.inputs[0].width for value in graph.values if isinstance(value.op, ops.Sample))
    return 4 * _SCRATCH * _WORKGROUPS * vocabularies


@lower.register
def _lower_sample(op: ops.Sample, to: GpuLowering, logits: Buffer) -> None:
    step = to.step
    vocabulary = to.value.inputs[0].width

    def reports() -> bool:
        return bool((step.sampling["top_logprobs"][: step.run_count[0]] > 0).any())

    picks = to.downloaded(step.picks.view(np.int32).reshape(len(step.picks), -1))
    top_ids, top_logprobs = (to.downloaded(array, reports) for array in (step.top_ids, step.top_logprobs))
    all_tokens, kept = (to.scratch(_WORKGROUPS, 2 * vocabulary) for _ in range(2))
    kept_ids = replace(kept + vocabulary, dtype=np.dtype(np.int32))
    counts = to.scratch(_WORKGROUPS, vocabulary, "i4")
    out = _SamplerBuffers(picks, top_ids, top_logprobs, all_tokens, kept_ids, kept, all_tokens + vocabulary, counts)
    threads = min(to.traits.threads, power_of_two(max(32, vocabulary // 16)))
    to.schedule.add_launch(
        to.kind, _sample(out, logits, to.descriptor, vocabulary), threads, lambda n: (min(n, _WORKGROUPS), 1, 1)
    )
