"""Speculative decoding: guess a reply's next few tokens cheaply, and have the model check them all in one step.

A decode step spends most of its time fetching weights, so a few more tokens in it cost little. A job's draft follows
its last token in the step, and the model samples after each. Drafted tokens are accepted for as long as they equal the
sample before them (in `jobs.generation`), and the KV cache drops the rest. So a draft can change the speed, but never
the output.

Drafts come from `prompt_lookup`, and from a draft model or head (see `drafters`). Each drafted token has a chance of
being accepted, and the speculator learns what a step costs for its number of rows. A token is drafted, and then
checked, only if its chance is worth more tokens than that time would give otherwise.

A draft model also has a budget, so that a bad one costs little: it may spend a fiftieth of the main model's time, and
the time that speculation has lately saved.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import mul
from statistics import fmean

from puna.engine.acceptance import AcceptanceOdds
from puna.engine.batching import ScheduledBatch
from puna.engine.costs import CostCurve
from puna.engine.drafters.base import Drafter, Drafts, Pick
from puna.engine.jobs import Job
from puna.engine.jobs.generation import Generation
from puna.engine.prompt_lookup import Guess
from puna.engine.runner import Runner
from puna.engine.runs import Run, StepOutput
from puna.models.trace import LONGEST_MODEL_DRAFT

_LONGEST_DRAFT = 23  # with the job's own token, a whole number of GEMM tiles on most processors
_MOST_INDEXED = 32768  # tokens that prompt lookup may index in one step
_ALWAYS_INDEXED = 64  # tokens of one job

_ALLOWANCE = 0.02  # of the main model's time, which drafting may lose
_FIRST_CREDIT = 2  # in steps of the main model
_MOST_CREDIT = 40
# After so many steps without a draft, and then twice as many each time, a token is drafted to see if that now pays.
_PROBE_STEPS = 8
_FORGETTING = 0.05  # of the speedup, in each step


@dataclass
class _Record:
    """How the draft model has done for one job."""

    odds: AcceptanceOdds
    start: int = 0  # the index in the job's tokens of the last draft
    picks: list[Pick] = field(default_factory=list)
    idle_steps: int = 0
    patience: int = _PROBE_STEPS

    def score(self, tokens: list[int]) -> None:
        """Learn from the last draft, whether or not it was checked, as far as the tokens are known."""
        for pick, token in zip(self.picks, tokens[self.start :]):
            self.odds.learn(pick.confidence, pick.token == token)
            if pick.token != token:
                break
        self.picks = []

    def is_due(self, worthwhile: bool) -> bool:
        """Whether to draft in this step."""
        self.idle_steps += 1
        if not worthwhile and self.idle_steps < self.patience:
            return False
        self.idle_steps = 0
        self.patience = _PROBE_STEPS if worthwhile else 2 * self.patience
        return True

    def chances(self, picks: list[Pick]) -> list[float]:
        """For each, that it and all before it are right."""
        return list(accumulate((self.odds.chance(pick.confidence) for pick in picks), mul))


class Speculator:
    def __init__(self, runner: Runner, drafter: Drafter | None) -> None:
        self.cost = CostCurve()
        self._drafter = drafter
        self._room = runner.step_tokens
        self._size = runner.model.config.vocabulary
        self._records: dict[Job, _Record] = {}
        self._last_odds = AcceptanceOdds()  # which a new job starts from
        self._credit: float = _FIRST_CREDIT  # the time that the draft model may spend, in steps of one row
        self._token_steps = 0.0  # what an accepted token saves in the running step, in the same unit
        # Recent steps' expected tokens and time, each over those of a step without drafts.
        self._recent_tokens = 1.0
        self._recent_time = 1.0

    def propose(self, batch: ScheduledBatch) -> dict[Job, list[int]]:
        """Drafts for some of a batch's jobs, within the rest of its budget. A batch with any prefill gets none."""
        jobs = [job for job in batch.counts if isinstance(job, Generation) and job.uncomputed == 1]
        rows = len(jobs)
        if not jobs or rows < len(batch.counts):
            return {}
        room = int(min(batch.draft_room(), self._room - rows))
        able = _few_to_index([job for job in jobs if job.sampler.allows_drafts and _room_of(job)])
        guesses = {job: job.lookup.guess(_room_of(job)) for job in able}
        if self._drafter and room:
            guesses |= self._from_model(self._drafter, guesses, rows)
        offers = sorted(((chance, job) for job, some in guesses.items() for _, chance in some), key=lambda x: -x[0])
        expected = list(accumulate((chance for chance, _ in offers[:room]), initial=0.0))
        rate = self._rate(rows)
        taken = max(range(len(expected)), key=lambda count: expected[count] - rate * self.cost(rows + count))
        self._account(rows, taken, expected[taken])
        lengths = Counter(job for _, job in offers[:taken])
        return {job: [token for token, _ in guesses[job][:length]] for job, length in lengths.items()}

    def observe(self, runs: Collection[Run], seconds: float) -> None:
        """Learn what drafts cost, from a step that only decoded."""
        if runs and all(run.sampler and run.end - run.start == 1 for run in runs):
            self.cost.observe(sum(len(run.outputs) for run in runs), seconds)
        elif self.cost.known:
            self._earn(_ALLOWANCE * seconds / self.cost(1))

    def follow(self, job: Job, run: Run, output: StepOutput) -> None:
        """Note what a run has committed, and give a drafting head the model's hidden states for those tokens.

        A run over the source of an encoder-decoder model has none.
        """
        if run.draft:
            self._earn((job.sequence.length - run.end) * self._token_steps)
        drafter = self._drafter
        reads_states = drafter and drafter.reads_states and not run.in_source
        if drafter and reads_states and isinstance(job, Generation) and job.sampler.allows_drafts:
            drafter.follow(job, output.step.states[run.first_token :][: job.sequence.length - run.start])

    def resize_cache(self, share: float) -> None:
        if self._drafter:
            self._drafter.resize_cache(share)

    def release(self, job: Job) -> None:
        if record := self._records.pop(job, None):
            self._last_odds = record.odds
        if self._drafter:
            self._drafter.release(job)

    def _rate(self, rows: int) -> float:
        """The tokens that a second gives, with speculation as it has lately paid."""
        return max(1, self._recent_tokens / self._recent_time) * rows / self.cost(rows)

    def _account(self, rows: int, drafted: int, expected: float) -> None:
        plain = self.cost(rows)
        seconds = self.cost(rows + drafted) + (self._drafter.take_spent() if self._drafter else 0)
        self._recent_tokens += _FORGETTING * (1 + expected / rows - self._recent_tokens)
        self._recent_time += _FORGETTING * (seconds / plain - self._recent_time)
        self._token_steps = plain / rows / self.cost(1)
        self._earn(((1 + _ALLOWANCE) * plain - seconds) / self.cost(1))

    def _earn(self, steps: float) -> None:
        self._credit = min(_MOST_CREDIT, self._credit + steps)

    def _from_model(
        self, drafter: Drafter, guesses: dict[Generation, list[Guess]], rows: int
    ) -> dict[Generation, list[Guess]]:
        """Drafts for the jobs for which prompt lookup has nothing as likely."""
        usual = {job: self._record(job).odds.usual_chances() for job in guesses}
        jobs = [job for job, some in guesses.items() if not some or some[0].chance < fmean(usual[job])]
        if not jobs or self._credit <= 0:
            return {}
        rate = self._rate(rows)

        def to_extend(drafts: Drafts) -> list[Generation]:
            drafted = max(map(len, drafts.values()))
            lengths = range(drafted, LONGEST_MODEL_DRAFT)
            steps = [self.cost(rows + length * len(drafts)) for length in range(drafted, LONGEST_MODEL_DRAFT + 1)]
            checking = [rate * (after - before) / len(drafts) for before, after in pairwise(steps)]
            drafting = [rate * drafter.cost(len(drafts), length) / len(drafts) for length in lengths]
            chances = {job: [1.0, *self._records[job].chances(picks)][-1] for job, picks in drafts.items()}
            able = [job for job in drafts if drafted < _room_of(job)]
            return [job for job in able if _worth(chances[job], usual[job], drafting, checking) > 0]

        worthwhile = to_extend({job: [] for job in jobs})
        jobs = [job for job in jobs if self._records[job].is_due(job in worthwhile)]
        jobs = [job for job in jobs if drafter.prepare(job, self._credit * self.cost(1) / len(jobs))]
        return {job: self._offer(job, picks) for job, picks in drafter.draft(jobs, to_extend).items() if picks}

    def _record(self, job: Generation) -> _Record:
        if job not in self._records:
            self._records[job] = _Record(AcceptanceOdds(self._last_odds))
        record = self._records[job]
        record.score(job.tokens)
        return record

    def _offer(self, job: Generation, picks: list[Pick]) -> list[Guess]:
        record = self._records[job]
        record.start = len(job.tokens)
        record.picks = picks
        return [Guess(min(pick.token, self._size - 1), chance) for pick, chance in zip(picks, record.chances(picks))]


def _worth(chance: float, usual: list[float], drafting: list[float], checking: list[float]) -> float:
    """The tokens that going on with a draft is expected to gain, if all of it so far is right with this chance.

    `drafting` and `checking` are what each further token costs, in tokens. One that proves unlikely is not checked.
    """
    if not drafting or not (gain := sum(max(0, chance * each - checking[0]) for each in usual) / len(usual)):
        return 0
    later = _worth(chance * sum(usual) / len(usual), usual, drafting[1:], checking[1:])
    return max(0, gain + later - drafting[0])


def _few_to_index(jobs: list[Generation]) -> list[Generation]:
    """Indexing many long prompts would hold up a step, so some of those jobs get their first drafts later."""
    before = accumulate((job.lookup.unindexed for job in jobs), initial=0)
    return [job for job, count in zip(jobs, before) if count < _MOST_INDEXED or job.lookup.unindexed <= _ALWAYS_INDEXED]


def _room_of(job: Generation) -> int:
    return min(_LONGEST_DRAFT, job.limit - len(job.tokens) - 1)
