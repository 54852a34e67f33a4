"""Sampling, with a team for each row. Tokens are dealt to its threads, and each keeps a list of its own candidates."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from puna.backends.gpu.descriptor import Descriptor
from puna.backends.gpu.lowering import GpuLowering, lower
from puna.backends.gpu.team import Team, power_of_two
from puna.backends.shared.calls import Buffer, Matrix, kernel
from puna.backends.shared.sampling import NEVER, Candidates, Function, itself, penalties, pick
from puna.backends.shared.simd import Combine
from puna.graph import ops
from puna.graph.build import Graph
from puna.graph.step import NONE, PICK
from puna.kernels.ir import F32, I32, U32
from puna.kernels.language import loop, maximum, select, when, zeros
from puna.kernels.threads import Fields, Words, barrier, team_number
from puna.kernels.values import Pointer, Value, Var, constant

_TEAMS = 32  # which take the rows in turn, since each needs scratch for several vocabularies
_SCRATCH = 5  # rows of the size of the vocabulary, for each team


class _Candidates(Candidates):
    lanes = 1

    def __init__(self, team: Team, ids: Words, logits: Words, end: int) -> None:
        self.team = team
        self.ids = ids
        self.logits = logits
        self._end = Var(end)

    def vectors(self) -> Iterator[tuple[Value, Value]]:
        return ((at, self.logits[at]) for at in loop(self.team.thread, self._end.get(), self.team.threads))

    def reduce(self, combine: Combine, x: Value) -> Value:
        return self.team.reduce(combine, x)

    def size(self) -> Value:
        return self.sum(lambda x: constant(F32, 1))

    def keep_from(self, level: Value, rank: Function = itself, every: Candidates | None = None) -> None:
        kept = Var(self.team.thread)
        for at, x in (every or self).vectors():
            with when((rank(x) >= level) & (x > NEVER)):
                self.ids[kept] = at if every else self.ids[at]
                self.logits[kept] = x
                kept += self.team.threads
        self._end.set(kept)

    def hands(self) -> Candidates:
        return _Hands(self)


class _Hands(_Candidates):
    def __init__(self, every: _Candidates) -> None:
        self.team = every.team
        self._peak = Var(constant(F32, NEVER))
        for _, x in every.vectors():
            self._peak.set(maximum(x, self._peak))

    def vectors(self) -> Iterator[tuple[Value, Value]]:
        yield self.team.thread, self._peak.get()


class _Rows(NamedTuple):
    """What the sampler writes: results for each output, and then scratch for each team.

    Scratch is in few blocks, since a kernel may have only eight arrays.
    """

    picks: Any
    top_ids: Any
    top_logprobs: Any
    logits: Any
    kept_ids: Any
    kept_logits: Any
    weights: Any
    marks: Any


def _report_top(left: _Candidates, count: Value, shift: Value, listed: Words, ids: Words, logprobs: Words) -> None:
    """Ties at the last place are cut by id."""
    last = -left.peak(lambda x: -x)
    bound = Var(0)
    for bit in loop(23, 47):  # the highest id below which no more than `count` are listed
        trial = bound | constant(I32, 1 << 23) >> bit - 23
        counts = Var(0)
        for at, x in left.vectors():
            counts += select((x > last) | (left.ids[at] < trial), 1, 0)
        bound.set(select(left.team.total(counts) <= count, trial, bound))
    with when(left.team.thread == 0):
        listed[0] = 0
    barrier(storage=True)
    for at, x in left.vectors():
        with when((x > last) | (left.ids[at] < bound)):
            place = listed.add_atomically(0, 1)
            ids[place] = left.ids[at]
            logprobs[place] = x - shift


def _adjust(team: Team, logits: Words, marks: Words, step: Descriptor, row: Value, vocabulary: int) -> None:
    run = step.token(step.output(row).token).run
    settings = step.sampling(run)
    history = step.extra("history", run)
    breakers = step.extra("breakers", run)

    def penalize(span: tuple[Value, Value], mark: Function | None, change: Callable[[Value, Value], Value]) -> None:
        for token in team.strided(vocabulary):
            marks[token] = 0
        barrier(storage=True)
        for place in loop(span[0] + team.thread, span[1], team.threads):
            if mark:
                marks.raise_atomically(history[place], mark(place))
            else:
                marks.add_atomically(history[place], 1)
        barrier(storage=True)
        for token in team.strided(vocabulary):
            with when(marks[token] > 0):
                logits[token] = change(logits[token], marks[token].to(F32))

    barrier(storage=True)
    for i in loop(team.thread, settings.biases, team.threads):
        logits[step.extra("bias_ids", run)[i]] += step.extra("bias_values", run).cast(F32)[i]
    barrier(storage=True)
    penalties(penalize, settings, history, step.output(row).seen, lambda id: breakers[id // 4] >> id % 4 * 8 & 255 != 0)
    with when(settings.masked != 0):
        mask = step.extra("masks", run) + row * -(-vocabulary // 32)
        for token in team.strided(vocabulary):
            logits[token] = select(mask[token // 32] >> token % 32 & 1 != 0, logits[token], NEVER)
    barrier(storage=True)


def _sample_row(team: Team, out: _Rows, raw: Pointer, step: Descriptor, row: Value, vocabulary: int) -> None:
    # That is the team's number. Given it directly, ptxas computes all addresses before the first row, and spills them.
    logits, kept_ids, kept_logits, weights, marks = (scratch[row % _TEAMS] for scratch in out[3:])
    settings = step.sampling(step.token(step.output(row).token).run)
    picked = Fields(out.picks[row], PICK, 0)
    every = _Candidates(team, kept_ids, logits, vocabulary)
    left = _Candidates(team, kept_ids, kept_logits, 0)
    faults = Var(0)
    shift = Var(zeros(F32))
    token = Var(NONE)
    surprise = Var(zeros(F32))
    for at in team.strided(vocabulary):
        logits[at] = x = raw[at]
        faults += select(x.view(U32) & 0x7F800000 == 0x7F800000, 1, 0)
    with when(team.total(faults) == 0):
        with when(settings.top_logprobs >= 0):
            shift.set(every.log_mass())
        with when(settings.top_logprobs > 0):
            left.keep_best(every, settings.top_logprobs)
            _report_top(left, settings.top_logprobs, shift, marks, out.top_ids[row], out.top_logprobs[row])
        _adjust(team, logits, marks, step, row, vocabulary)
        drawn = pick(every, left, weights, settings, step.output(row).halves("random"), constant(F32, vocabulary))
        token.set(drawn[0])
        surprise.set(drawn[1])
    with when(team.thread == 0):
        picked.token = token
        picked.logprob = raw[maximum(token, 0)] - shift
        picked.surprise = surprise
    barrier(storage=True)


@kernel
def _sample(team: Team, out: _Rows, x: Matrix, step: Descriptor, vocabulary: int) -> None:
    for row in loop(team_number(0), step.header.outputs, _TEAMS):
        with when(step.sampling(step.token(step.output(row).token).run).sample != 0):
            _sample_row(team, out, x[row], step, row, vocabulary)


def scratch_bytes(graph: Graph) -> int:
    vocabularies = sum(value.inputs[0].width for value in graph.values if isinstance(value.op, ops.Sample))
    return 4 * _SCRATCH * _TEAMS * vocabularies


@lower.register
def _lower_sample(op: ops.Sample, to: GpuLowering, logits: Buffer) -> None:
    step = to.step
    vocabulary = to.value.inputs[0].width

    def reports() -> bool:
        return bool((step.sampling["top_logprobs"][: step.run_count[0]] > 0).any())

    picks = to.downloaded(step.picks.view(np.int32).reshape(len(step.picks), -1))
    top_ids, top_logprobs = (to.downloaded(array, reports) for array in (step.top_ids, step.top_logprobs))
    every, kept = (to.scratch(_TEAMS, 2 * vocabulary) for _ in range(2))
    kept_ids = replace(kept + vocabulary, dtype=np.dtype(np.int32))
    marks = to.scratch(_TEAMS, vocabulary, "i4")
    out = _Rows(picks, top_ids, top_logprobs, every, kept_ids, kept, every + vocabulary, marks)
    threads = min(to.traits.threads, power_of_two(max(32, vocabulary // 16)))
    to.schedule.spread(
        to.kind, _sample(out, logits, to.descriptor, vocabulary), threads, lambda n: (min(n, _TEAMS), 1, 1)
    )
