"""Drafts for speculative decoding from a model: either a small draft model, or the main model's own heads (MTP).

A drafter has its own runner and KV cache. It catches up with a job's tokens only when it is asked for a draft, and
extends the draft on a fork of its sequence, which it then drops.
"""

import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from puna.engine.costs import CostCurve
from puna.engine.jobs import Job
from puna.engine.jobs.generation import Generation
from puna.engine.memory_plan import STEP_TOKENS
from puna.engine.runner import Runner
from puna.engine.runs import Run
from puna.engine.sampler import DraftSampler
from puna.graph.step import NONE
from puna.state.kv_cache import Sequence, scope_of

_MOST_WAITING = 64  # hidden states that may wait for a drafting head


@dataclass
class _DraftContext:
    """What a drafter keeps for one job."""

    sequence: Sequence
    sampler: DraftSampler
    tokens: list[int]
    rate: float = 0.6  # of drafted tokens that are accepted
    # For a drafting head: the main model's states before the last of `tokens`, and those that drafts came from.
    states: deque[NDArray[np.float32]] = field(default_factory=lambda: deque(maxlen=STEP_TOKENS + _MOST_WAITING))
    draft_states: list[NDArray[np.float32]] = field(default_factory=list)


class ModelDrafter:
    """Drafts with a small model that has the same vocabulary."""

    _shift = 0  # how many of a job's first tokens it skips

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._cost = CostCurve()
        self._size = runner.model.config.vocabulary
        self._contexts: dict[Job, _DraftContext] = {}
        runner.kv_cache.block = 1  # it reuses no more of a prompt than the main model did, so it leaks nothing more

    def acceptance_rate(self, job: Generation) -> float:
        return self._context(job).rate

    def cost(self, jobs: int) -> float:
        return self._cost(jobs) if self._cost.known else 0

    def draft(self, jobs: list[Generation], length: int) -> dict[Job, list[int]]:
        """Drafts for those of the jobs that it has caught up with."""
        drafts = {job: [token] for job, token in self._catch_up(jobs).items()}
        self._extend(drafts, 1, length)
        return drafts

    def _extend(self, drafts: dict[Job, list[int]], drafted: int, length: int) -> None:
        """Bring the drafts that have `drafted` tokens to a greater length."""
        kv_cache = self._runner.kv_cache
        forks = {job: kv_cache.fork(self._contexts[job].sequence, len(job.tokens) - self._shift) for job in drafts}
        for i in range(drafted, length):
            runs = {}
            for job, fork in forks.items():
                start = fork.length
                end = len(job.tokens) - self._shift + i
                if len(drafts[job]) == i and end <= self._runner.context and kv_cache.reserve(fork, end):
                    uncomputed = drafts[job][start - end :]
                    sampler = self._contexts[job].sampler
                    runs[job] = Run(fork, [], start, start, range(end - 1, end), uncomputed, sampler)
            for job, token in self._run(runs).items():
                drafts[job].append(token)
        for fork in forks.values():
            kv_cache.release(fork)

    def resize_cache(self, share: float) -> None:
        self._runner.kv_cache.resize(share)

    def learn(self, job: Job, offered: int, accepted: int) -> None:
        context = self._contexts[job]
        for right in [True] * accepted + [False] * (accepted < offered):
            context.rate += 0.06 * (right - context.rate)
        context.rate += 0.002 * (offered == 0) * (1 - context.rate)  # a job that gave up on drafts tries again in time

    def release(self, job: Job) -> None:
        if context := self._contexts.pop(job, None):
            if job.uses_cache:
                self._runner.kv_cache.cache_prefix(
                    context.sequence, _scope(job), context.tokens[: context.sequence.length]
                )
            self._runner.kv_cache.release(context.sequence)

    def _context(self, job: Generation) -> _DraftContext:
        if job not in self._contexts:
            tokens = self._tokens_after(job, 0)
            sequence = self._runner.kv_cache.match(_scope(job), tokens[:-1], job.cached if job.uses_cache else 0)
            self._contexts[job] = _DraftContext(sequence, DraftSampler(job.sampler, self._shift), tokens)
        context = self._contexts[job]
        context.tokens += self._tokens_after(job, len(context.tokens))
        return context

    def _tokens_after(self, job: Generation, count: int) -> list[int]:
        """As far as the first that the main model has not computed. Padding can make the vocabularies differ."""
        return [min(token, self._size - 1) for token in job.tokens[count + self._shift : job.sequence.length + 1]]

    def _catch_up(self, jobs: list[Generation], but: int = 0) -> dict[Job, int]:
        """Prefill a step's worth of new tokens, less the last `but`. Returns the next token of each job caught up."""
        runs: dict[Job, Run] = {}
        room = self._runner.step_tokens
        for job in jobs:
            context = self._context(job)
            start = context.sequence.length
            end = min(len(context.tokens) - but, start + room)
            if start < end and self._runner.kv_cache.reserve(context.sequence, end):
                outputs = range(len(context.tokens) - 1, end)
                runs[job] = Run(context.sequence, context.tokens, start, end, outputs, [], context.sampler)
                room -= end - start
        return self._run(runs)

    def _run(self, runs: dict[Job, Run]) -> dict[Job, int]:
        if not runs:
            return {}
        start = time.perf_counter()
        self._runner.run(list(runs.values()))
        if self._runner.step.token_count[0] == len(runs):
            self._cost.observe(len(runs), time.perf_counter() - start)
        for run in runs.values():
            self._runner.kv_cache.commit(run.sequence, run.end + len(run.draft))
        picks = {
            job: int(self._runner.step.picks[run.first_output]["token"]) for job, run in runs.items() if run.outputs
        }
        return {job: token for job, token in picks.items() if token != NONE}


class HeadDrafter(ModelDrafter):
    """Drafts with the model's own head, which takes each token with the hidden state from which it was picked.

    Zeros stand in for states that are gone, as when the main model's cache had more of a prompt than the head's.
    Of several heads, each runs over the whole text and adds one token to the draft, and the last adds the rest.
    """

    _shift = 1

    def __init__(self, runner: Runner, *later: Runner) -> None:
        super().__init__(runner)
        self._next = HeadDrafter(*later) if later else None

    def draft(self, jobs: list[Generation], length: int) -> dict[Job, list[int]]:
        drafts = super().draft(jobs, 1 if self._next else length)
        head = self
        drafted = 1
        while (following := head._next) and drafted < length:
            ready = following._catch_up([job for job in jobs if len(drafts.get(job, ())) == drafted])
            for job in ready:
                following._contexts[job].draft_states = head._contexts[job].draft_states
            following._extend({job: drafts[job] for job in ready}, drafted, drafted + 1 if following._next else length)
            head = following
            drafted += 1
        return drafts

    def release(self, job: Job) -> None:
        super().release(job)
        if self._next:
            self._next.release(job)

    def resize_cache(self, share: float) -> None:
        super().resize_cache(share)
        if self._next:
            self._next.resize_cache(share)

    def follow(self, job: Generation, states: NDArray[np.float32]) -> None:
        """Take the main model's hidden states for the tokens that it has just committed."""
        if self._next:
            self._next.follow(job, states)
        context = self._context(job)
        context.states.extend(states.copy())
        while len(context.states) > len(context.tokens) - context.sequence.length:  # its own cache had these
            context.states.popleft()
        if len(context.states) >= _MOST_WAITING or (job.finished and job.uses_cache):
            self._catch_up([job], but=1)  # the last is left, for its logits

    def _run(self, runs: dict[Job, Run]) -> dict[Job, int]:
        states = self._runner.step.states
        for row, state in enumerate(state for job, run in runs.items() for state in self._take_states(job, run)):
            states[row] = 0 if state is None else state
        picks = super()._run(runs)
        for job in picks:
            earlier = self._contexts[job].draft_states if runs[job].draft else []
            self._contexts[job].draft_states = [*earlier, states[runs[job].first_output].copy()]
        return picks

    def _take_states(self, job: Job, run: Run) -> list[NDArray[np.float32] | None]:
        context = self._contexts[job]
        if run.draft:
            return list(context.draft_states[-len(run.draft) :])
        first = len(context.tokens) - len(context.states)
        return [context.states.popleft() if i >= first else None for i in range(run.start, run.end)]


def _scope(job: Job) -> list[int]:
    return scope_of(b"", job.handle.salt, [])
