"""A drafter with its own KV cache.

It catches up with a job's tokens only when it is asked for a draft, and extends the draft on a fork of its sequence,
which it then drops.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from puna.engine.drafters.base import Drafter, Pick, States
from puna.engine.jobs import Job
from puna.engine.jobs.generation import Generation
from puna.engine.memory_plan import STEP_TOKENS
from puna.engine.runner import Runner
from puna.engine.runs import Run
from puna.engine.sampler import DraftSampler
from puna.state.kv_cache import Sequence, scope_of

MOST_WAITING = 64  # hidden states that may wait for a drafting head


@dataclass
class DraftContext:
    """What a drafter keeps for one job."""

    sequence: Sequence
    sampler: DraftSampler
    tokens: list[int]
    skipped: int  # how many of the job's first tokens it leaves out
    # For a drafting head: the main model's states for the last of `tokens`, and those that drafts came from.
    states: deque[States] = field(default_factory=lambda: deque(maxlen=STEP_TOKENS + MOST_WAITING))
    draft_states: list[States] = field(default_factory=list)

    @property
    def behind(self) -> int:
        return len(self.tokens) - self.sequence.length


class CachingDrafter(Drafter):
    _skipped = 0  # of a job's first tokens, in a new context
    _ahead = 1  # tokens that it reads beyond those that the main model has computed

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._size = runner.model.config.vocabulary
        self._contexts: dict[Job, DraftContext] = {}
        self._forks: dict[Job, Sequence] = {}
        runner.kv_cache.block = 1  # it reuses no more of a prompt than the main model did, so it leaks nothing more

    def resize_cache(self, share: float) -> None:
        self._runner.kv_cache.resize(share)

    def release(self, job: Job) -> None:
        if context := self._contexts.pop(job, None):
            kv_cache = self._runner.kv_cache
            if job.uses_cache:
                kv_cache.cache_prefix(context.sequence, _scope(job), context.tokens[: context.sequence.length])
            kv_cache.release(context.sequence)

    def _next(self, drafts: dict[Generation, list[int]]) -> dict[Generation, Pick]:
        picks = self._extend(drafts) if any(drafts.values()) else self._catch_up(drafts)
        return {job: pick for job, (pick,) in picks.items()}

    def _end_drafts(self) -> None:
        while self._forks:
            self._runner.kv_cache.release(self._forks.popitem()[1])

    def _context(self, job: Generation) -> DraftContext:
        if job not in self._contexts:
            tokens = self._tokens_from(job, self._skipped)
            reusable = job.cached if job.uses_cache else 0
            sequence = self._runner.kv_cache.match(_scope(job), tokens[:-1], reusable)
            self._contexts[job] = DraftContext(
                sequence, DraftSampler(job.sampler, self._skipped), tokens, self._skipped
            )
        context = self._contexts[job]
        context.tokens += self._tokens_from(job, context.skipped + len(context.tokens))
        return context

    def _tokens_from(self, job: Generation, first: int) -> list[int]:
        """Padding can make the two vocabularies differ."""
        return [min(token, self._size - 1) for token in job.tokens[first : job.sequence.length + self._ahead]]

    def _catch_up(self, jobs: Iterable[Generation], but: int = 0) -> dict[Generation, list[Pick]]:
        """Prefill a step's worth of new tokens, less the last `but`. Returns the next token of each job caught up."""
        runs = {}
        room = self._runner.step_tokens
        for job in jobs:
            context = self._context(job)
            start = context.sequence.length
            end = min(len(context.tokens) - but, start + room)
            if start < end and self._runner.kv_cache.reserve(context.sequence, end):
                runs[job] = self._prefill_run(context, start, end)
                room -= end - start
        return self._run(runs)

    def _prefill_run(self, context: DraftContext, start: int, end: int) -> Run:
        outputs = range(len(context.tokens) - 1, end)
        return Run(context.sequence, context.tokens, start, end, outputs, [], context.sampler)

    def _extend(self, drafts: dict[Generation, list[int]]) -> dict[Generation, list[Pick]]:
        runs = {}
        for job, draft in drafts.items():
            context = self._contexts[job]
            end = len(context.tokens) + len(draft)
            if fork := self._fork(job, end):
                start = fork.length
                runs[job] = Run(fork, [], start, start, range(end - 1, end), draft[start - end :], context.sampler)
        return self._run(runs)

    def _fork(self, job: Job, end: int) -> Sequence | None:
        """The sequence that a job's draft is computed on, if there is room to extend it to `end`."""
        kv_cache = self._runner.kv_cache
        if job not in self._forks:
            sequence = self._contexts[job].sequence
            self._forks[job] = kv_cache.fork(sequence, sequence.length)
        return self._forks[job] if end <= self._runner.context and kv_cache.reserve(self._forks[job], end) else None

    def _run(self, runs: Mapping[Generation, Run]) -> dict[Generation, list[Pick]]:
        picks = super()._run(runs)
        for run in runs.values():
            self._runner.kv_cache.commit(run.sequence, run.end + len(run.draft))
        return picks


def _scope(job: Job) -> list[int]:
    return scope_of(b"", job.handle.salt, [])
