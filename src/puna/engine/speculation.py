"""Speculative decoding: guess a reply's next few tokens cheaply, and have the model check them all in one step.

A decode step spends most of its time fetching weights, so a few more tokens in it cost little. A job's draft follows
its last token in the step, and the model samples after each. Drafted tokens are accepted for as long as they equal the
sample before them (in `jobs.generation`), and the KV cache drops the rest. So a draft can change the speed, but never
the output.

Drafts come from `prompt_lookup`, and from a draft model or the model's own heads (see `drafters`). Each drafted token
has a chance of being accepted. The speculator learns what a step costs for its number of rows, and takes as many of the
likeliest tokens as give the most tokens a second.
"""

from collections import Counter
from collections.abc import Collection
from itertools import accumulate

from puna.engine.batching import ScheduledBatch
from puna.engine.costs import CostCurve
from puna.engine.drafters import HeadDrafter, ModelDrafter
from puna.engine.jobs import Job
from puna.engine.jobs.generation import Generation
from puna.engine.prompt_lookup import Guess
from puna.engine.runner import Runner
from puna.engine.runs import Run, StepOutput
from puna.models.trace import LONGEST_MODEL_DRAFT

_LONGEST_DRAFT = 23  # with the job's own token, a whole number of GEMM tiles on most processors
_MOST_INDEXED = 32768  # tokens that prompt lookup may index in one step
_ALWAYS_INDEXED = 64  # tokens of one job


class Speculator:
    def __init__(self, runner: Runner, drafter: ModelDrafter | None) -> None:
        self.cost = CostCurve()
        self._drafter = drafter
        self._head = drafter if isinstance(drafter, HeadDrafter) else None
        self._room = runner.step_tokens
        self._size = runner.model.config.vocabulary
        # The length of the draft model's last draft, and how many drafted tokens the job had accepted before it.
        self._offered: dict[Generation, tuple[int, int]] = {}

    def propose(self, batch: ScheduledBatch) -> dict[Job, list[int]]:
        """Drafts for some of a batch's jobs, within the rest of its budget. A batch with any prefill gets none."""
        jobs = [job for job in batch.counts if isinstance(job, Generation) and job.uncomputed == 1]
        if not jobs or len(jobs) < len(batch.counts):
            return {}
        able = _few_to_index([job for job in jobs if job.sampler.allows_drafts and _room_of(job)])
        guesses = {job: job.lookup.guess(_room_of(job)) for job in able}
        if self._drafter:
            guesses |= self._from_model(self._drafter, guesses, len(jobs))
        offers = sorted(((chance, job) for job, some in guesses.items() for _, chance in some), key=lambda x: -x[0])
        # Take as many of the likeliest as give the most tokens a second.
        expected = float(len(jobs))
        taken = 0
        best = len(jobs) / self.cost(len(jobs))
        for count, (chance, _) in enumerate(offers[: int(min(batch.draft_room(), self._room - len(jobs)))], 1):
            expected += chance
            if (speed := expected / self.cost(len(jobs) + count)) > best:
                taken = count
                best = speed
        lengths = Counter(job for _, job in offers[:taken])
        self._offered = {job: (lengths[job], job.accepted_drafts) for job in self._offered}
        return {job: [token for token, _ in guesses[job][:length]] for job, length in lengths.items()}

    def observe(self, runs: Collection[Run], seconds: float) -> None:
        """Learn what drafts cost, from a step that only decoded."""
        if runs and all(run.sampler and run.end - run.start == 1 for run in runs):
            self.cost.observe(sum(len(run.outputs) for run in runs), seconds)

    def follow(self, job: Job, run: Run, output: StepOutput) -> None:
        """Give a drafting head the model's hidden states for the tokens of a run that have just been committed.

        A run over the source of an encoder-decoder model has none.
        """
        if self._head and isinstance(job, Generation) and job.sampler.allows_drafts and not run.in_source:
            self._head.follow(job, output.step.states[run.first_token :][: job.sequence.length - run.start])

    def resize_cache(self, share: float) -> None:
        if self._drafter:
            self._drafter.resize_cache(share)

    def release(self, job: Job) -> None:
        self._offered = {other: offer for other, offer in self._offered.items() if other is not job}
        if self._drafter:
            self._drafter.release(job)

    def _from_model(
        self, drafter: ModelDrafter, guesses: dict[Generation, list[Guess]], rows: int
    ) -> dict[Generation, list[Guess]]:
        for job, (offered, before) in self._offered.items():
            drafter.learn(job, offered, job.accepted_drafts - before)
        jobs = [job for job, some in guesses.items() if not some or some[0].chance < drafter.acceptance_rate(job)]
        rates = {job: drafter.acceptance_rate(job) for job in jobs}
        self._offered = dict.fromkeys(jobs, (0, 0))

        def speed(length: int) -> float:
            expected = rows + sum(rate**i for rate in rates.values() for i in range(1, length + 1))
            return expected / (self.cost(rows + length * len(jobs)) + length * drafter.cost(len(jobs)))

        length = max(range(LONGEST_MODEL_DRAFT + 1), key=speed) if jobs else 0
        drafts = drafter.draft(jobs, length) if length else {}
        return {
            job: [
                Guess(min(token, self._size - 1), rates[job] ** i)
                for i, token in enumerate(drafts[job][: _room_of(job)], 1)
            ]
            for job in jobs
            if job in drafts
        }


def _few_to_index(jobs: list[Generation]) -> list[Generation]:
    """Indexing many long prompts would hold up a step, so some of those jobs get their first drafts later."""
    before = accumulate((job.lookup.unindexed for job in jobs), initial=0)
    return [job for job, count in zip(jobs, before) if count < _MOST_INDEXED or job.lookup.unindexed <= _ALWAYS_INDEXED]


def _room_of(job: Generation) -> int:
    return min(_LONGEST_DRAFT, job.limit - len(job.tokens) - 1)
