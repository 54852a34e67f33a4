"""Speculation: choose the drafts that are worth checking. A draft can change the speed, but never the output."""

import math
import time
from bisect import bisect_right
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from puna.engine.jobs import Generation, Job
from puna.engine.memory_plan import STEP_TOKENS
from puna.engine.runner import Run, Runner
from puna.engine.sampler import DraftSampler
from puna.graph.step import NONE
from puna.models.trace import LONGEST_MODEL_DRAFT
from puna.state.kv_cache import Sequence, scope_of

_LONGEST_DRAFT = 23
_MOST_UNREAD = 64  # hidden states that may wait for a drafting head
_MOST_INDEXED = 32768  # tokens in one step
_KNOTS = (1, 2, 4, 8, 16, 32, 64, 128, 1024)


class CostCurve:
    """The seconds that a step takes for its number of rows, learnt from the steps that have run.

    Its logarithm is a level, which follows the depth and the machine's load, plus a shape that is linear between knots.
    """

    def __init__(self) -> None:
        self._level: float | None = None
        self._shape = [math.log(0.88 + 0.12 * rows) for rows in _KNOTS]

    @property
    def known(self) -> bool:
        return self._level is not None

    def __call__(self, rows: int) -> float:
        knot, share = self._place(rows)
        return math.exp((self._level or 0) + self._shape[knot] * (1 - share) + self._shape[knot + 1] * share)

    def observe(self, rows: int, seconds: float) -> None:
        error = math.log(max(seconds, 1e-9) / self(rows))
        (knot, share) = self._place(rows)
        if self._level is None:
            self._level = error
            return
        error = max(-0.4, min(0.4, error))  # one stalled step must not teach much
        self._level += 0.2 * error
        self._shape[knot] += 0.3 * error * (1 - share)
        self._shape[knot + 1] += 0.3 * error * share

    def _place(self, rows: int) -> tuple[int, float]:
        knot = min(bisect_right(_KNOTS, rows), len(_KNOTS) - 1) - 1
        return knot, math.log(rows / _KNOTS[knot]) / math.log(_KNOTS[knot + 1] / _KNOTS[knot])


@dataclass
class _Shadow:
    """A job as the draft model sees it."""

    sequence: Sequence
    sampler: DraftSampler
    tokens: list[int]
    rate: float = 0.6  # of drafted tokens that are kept
    # For a drafting head: the main model's states before the last of `tokens`, and those that drafts came from.
    states: deque[NDArray[np.float32]] = field(default_factory=lambda: deque(maxlen=STEP_TOKENS + _MOST_UNREAD))
    draft_states: list[NDArray[np.float32]] = field(default_factory=list)


class ModelDrafter:
    """Drafts with a small model that has the same vocabulary."""

    _shift = 0  # how many of a job's first tokens it does not read

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._cost = CostCurve()
        self._size = runner.model.config.vocabulary
        self._shadows: dict[Job, _Shadow] = {}
        runner.store.block = 1  # it reuses no more of a prompt than the main model did, so it gives nothing more away

    def rate(self, job: Generation) -> float:
        return self._shadow(job).rate

    def cost(self, jobs: int) -> float:
        return self._cost(jobs) if self._cost.known else 0

    def draft(self, jobs: list[Generation], length: int) -> dict[Job, list[int]]:
        """Drafts for those of the jobs that it has caught up with."""
        drafts = {job: [token] for job, token in self._catch_up(jobs).items()}
        self._extend(drafts, 1, length)
        return drafts

    def _extend(self, drafts: dict[Job, list[int]], drafted: int, length: int) -> None:
        """Bring the drafts that have `drafted` tokens to a greater length."""
        store = self._runner.store
        forks = {job: store.fork(self._shadows[job].sequence, len(job.tokens) - self._shift) for job in drafts}
        for i in range(drafted, length):
            runs = {}
            for job, fork in forks.items():
                start = fork.length
                end = len(job.tokens) - self._shift + i
                if len(drafts[job]) == i and end <= self._runner.context and store.reserve(fork, end):
                    unread = drafts[job][start - end :]
                    sampler = self._shadows[job].sampler
                    runs[job] = Run(fork, [], start, start, range(end - 1, end), unread, sampler)
            for job, token in self._run(runs).items():
                drafts[job].append(token)
        for fork in forks.values():
            store.release(fork)

    def follow(self, job: Generation, states: NDArray[np.float32]) -> None:
        """Given the main model's hidden states for the tokens that it has just read and kept."""

    def learn(self, job: Job, offered: int, kept: int) -> None:
        shadow = self._shadows[job]
        for right in [True] * kept + [False] * (kept < offered):
            shadow.rate += 0.06 * (right - shadow.rate)
        shadow.rate += 0.002 * (offered == 0) * (1 - shadow.rate)  # a job that gave up on drafts tries again in time

    def release(self, job: Job) -> None:
        if shadow := self._shadows.pop(job, None):
            if job.uses_cache:
                self._runner.store.remember(shadow.sequence, _scope(job), shadow.tokens[: shadow.sequence.length])
            self._runner.store.release(shadow.sequence)

    def _shadow(self, job: Generation) -> _Shadow:
        if job not in self._shadows:
            tokens = self._tokens_after(job, 0)
            sequence = self._runner.store.match(_scope(job), tokens[:-1], job.cached if job.uses_cache else 0)
            self._shadows[job] = _Shadow(sequence, DraftSampler(job.sampler, self._shift), tokens)
        shadow = self._shadows[job]
        shadow.tokens += self._tokens_after(job, len(shadow.tokens))
        return shadow

    def _tokens_after(self, job: Generation, count: int) -> list[int]:
        """As far as the first that the main model has not read. Padding can make the vocabularies differ."""
        return [min(token, self._size - 1) for token in job.tokens[count + self._shift : job.sequence.length + 1]]

    def _catch_up(self, jobs: list[Generation], but: int = 0) -> dict[Job, int]:
        """Read a step's worth of what is new, `but` so many tokens. Returns the next token of each job read whole."""
        runs: dict[Job, Run] = {}
        room = self._runner.step_tokens
        for job in jobs:
            shadow = self._shadow(job)
            start = shadow.sequence.length
            end = min(len(shadow.tokens) - but, start + room)
            if start < end and self._runner.store.reserve(shadow.sequence, end):
                outputs = range(len(shadow.tokens) - 1, end)
                runs[job] = Run(shadow.sequence, shadow.tokens, start, end, outputs, [], shadow.sampler)
                room -= end - start
        return self._run(runs)

    def _run(self, runs: dict[Job, Run]) -> dict[Job, int]:
        if not runs:
            return {}
        start = time.perf_counter()
        self._runner.decode(list(runs.values()))
        if self._runner.step.token_count[0] == len(runs):
            self._cost.observe(len(runs), time.perf_counter() - start)
        for run in runs.values():
            self._runner.store.commit(run.sequence, run.end + len(run.draft))
        picks = {
            job: int(self._runner.step.picks[run.first_output]["token"]) for job, run in runs.items() if run.outputs
        }
        return {job: token for job, token in picks.items() if token != NONE}


class HeadDrafter(ModelDrafter):
    """Drafts with the model's own head, which reads each token beside the hidden state from which it was picked.

    Zeros stand in for states that are gone, as when the main model's cache had more of a prompt than the head's.
    Of several heads, each reads the whole text and adds one token to the draft, and the last adds the rest.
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
                following._shadows[job].draft_states = head._shadows[job].draft_states
            following._extend({job: drafts[job] for job in ready}, drafted, drafted + 1 if following._next else length)
            head = following
            drafted = drafted + 1
        return drafts

    def release(self, job: Job) -> None:
        super().release(job)
        if self._next:
            self._next.release(job)

    def follow(self, job: Generation, states: NDArray[np.float32]) -> None:
        if self._next:
            self._next.follow(job, states)
        shadow = self._shadow(job)
        shadow.states.extend(states.copy())
        while len(shadow.states) > len(shadow.tokens) - shadow.sequence.length:  # its own cache had these
            shadow.states.popleft()
        if len(shadow.states) >= _MOST_UNREAD or (job.finished and job.uses_cache):
            self._catch_up([job], but=1)  # the last is left, for its logits

    def _run(self, runs: dict[Job, Run]) -> dict[Job, int]:
        states = self._runner.step.states
        for row, state in enumerate(state for job, run in runs.items() for state in self._take_states(job, run)):
            states[row] = 0 if state is None else state
        picks = super()._run(runs)
        for job in picks:
            earlier = self._shadows[job].draft_states if runs[job].draft else []
            self._shadows[job].draft_states = [*earlier, states[runs[job].first_output].copy()]
        return picks

    def _take_states(self, job: Job, run: Run) -> list[NDArray[np.float32] | None]:
        shadow = self._shadows[job]
        if run.draft:
            return list(shadow.draft_states[-len(run.draft) :])
        first = len(shadow.tokens) - len(shadow.states)
        return [shadow.states.popleft() if i >= first else None for i in range(run.start, run.end)]


class Speculator:
    def __init__(self, runner: Runner, drafter: ModelDrafter | None) -> None:
        self.cost = CostCurve()
        self._drafter = drafter
        self._room = runner.step_tokens
        self._size = runner.model.config.vocabulary
        # The length of the draft model's last draft, and how many drafted tokens the job had kept before it.
        self._offered: dict[Generation, tuple[int, int]] = {}

    def propose(self, jobs: list[Generation], most: float) -> dict[Job, list[int]]:
        """Drafts of up to `most` tokens in all, for some of the jobs of a step that only decodes."""
        open_ = _few_to_index([job for job in jobs if job.sampler.allows_drafts and _room_of(job)])
        guesses = {job: job.lookup.guess(_room_of(job)) for job in open_}
        if self._drafter:
            guesses |= self._from_model(self._drafter, guesses, len(jobs))
        offers = sorted(((chance, job) for job, some in guesses.items() for _, chance in some), key=lambda x: -x[0])
        # Take as many of the likeliest as give the most tokens a second.
        expected = float(len(jobs))
        taken = 0
        best = len(jobs) / self.cost(len(jobs))
        for count, (chance, _) in enumerate(offers[: int(min(most, self._room - len(jobs)))], 1):
            expected += chance
            if (speed := expected / self.cost(len(jobs) + count)) > best:
                taken = count
                best = speed
        lengths = Counter(job for _, job in offers[:taken])
        self._offered = {job: (lengths[job], job.drafted) for job in self._offered}
        return {job: [token for token, _ in guesses[job][:length]] for job, length in lengths.items()}

    def follow(self, job: Job, states: NDArray[np.float32]) -> None:
        if self._drafter and isinstance(job, Generation) and job.sampler.allows_drafts:
            self._drafter.follow(job, states)

    def release(self, job: Job) -> None:
        self._offered = {other: offer for other, offer in self._offered.items() if other is not job}
        if self._drafter:
            self._drafter.release(job)

    def _from_model(
        self, drafter: ModelDrafter, guesses: dict[Generation, list[tuple[int, float]]], rows: int
    ) -> dict[Generation, list[tuple[int, float]]]:
        for job, (offered, before) in self._offered.items():
            drafter.learn(job, offered, job.drafted - before)
        jobs = [job for job, some in guesses.items() if not some or some[0][1] < drafter.rate(job)]
        rates = {job: drafter.rate(job) for job in jobs}
        self._offered = dict.fromkeys(jobs, (0, 0))

        def speed(length: int) -> float:
            expected = rows + sum(rate**i for rate in rates.values() for i in range(1, length + 1))
            return expected / (self.cost(rows + length * len(jobs)) + length * drafter.cost(len(jobs)))

        length = max(range(LONGEST_MODEL_DRAFT + 1), key=speed) if jobs else 0
        drafts = drafter.draft(jobs, length) if length else {}
        return {
            job: [
                (min(token, self._size - 1), rates[job] ** i) for i, token in enumerate(drafts[job][: _room_of(job)], 1)
            ]
            for job in jobs
            if job in drafts
        }


def _scope(job: Job) -> list[int]:
    return scope_of(b"", job.handle.salt, [])


def _few_to_index(jobs: list[Generation]) -> list[Generation]:
    """Indexing many long prompts would hold up a step, so some of those jobs get their first drafts later."""
    before = accumulate((job.lookup.unindexed for job in jobs), initial=0)
    return [job for job, count in zip(jobs, before) if count < _MOST_INDEXED or job.lookup.unindexed <= _MOST_UNREAD]


def _room_of(job: Generation) -> int:
    return min(_LONGEST_DRAFT, job.limit - len(job.tokens) - 1)
