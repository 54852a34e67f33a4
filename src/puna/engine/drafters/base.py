"""What all drafters have in common: a draft grows a token at a time, for as long as the speculator wants more."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.engine.costs import CostCurve
from puna.engine.jobs import Job
from puna.engine.jobs.generation import Generation
from puna.engine.runner import Runner
from puna.engine.runs import Run
from puna.engine.sampler import DraftSampler
from puna.graph.step import NONE


class Pick(NamedTuple):
    token: int
    confidence: float  # the draft's own, between 0 and 1


Drafts = dict[Generation, list[Pick]]
States = NDArray[np.float32]


class Drafter(ABC):
    reads_states = False  # whether `follow` must be given the main model's hidden states

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._cost = CostCurve()
        self._spent = 0.0

    def draft(self, jobs: list[Generation], to_extend: Callable[[Drafts], list[Generation]]) -> Drafts:
        """After each token, `to_extend` says which drafts get another. A job that it cannot draft for gets none."""
        drafts: Drafts = {job: [] for job in jobs}
        try:
            while jobs:
                picks = self._next({job: [pick.token for pick in drafts[job]] for job in jobs})
                for job, pick in picks.items():
                    drafts[job].append(pick)
                jobs = to_extend({job: drafts[job] for job in picks}) if picks else []
        finally:
            self._end_drafts()
        return drafts

    def cost(self, jobs: int, drafted: int) -> float:
        """The seconds that one more token takes, for so many jobs that have `drafted` tokens each."""
        return self._cost(jobs) if self._cost.known else 0

    def take_spent(self) -> float:
        """The seconds that drafting has taken since the last call."""
        spent = self._spent
        self._spent = 0
        return spent

    def prepare(self, job: Generation, seconds: float) -> bool:
        """Get ready to draft for a job, unless catching up with its text would take more than so long."""
        return True

    def follow(self, job: Generation, states: States) -> None:  # noqa: B027
        """Take the main model's hidden states for the tokens that it has just committed."""

    def resize_cache(self, share: float) -> None:  # noqa: B027
        """Hold its own KV cache, if it has one, to this share of its budget."""

    @abstractmethod
    def release(self, job: Job) -> None: ...

    @abstractmethod
    def _next(self, drafts: dict[Generation, list[int]]) -> dict[Generation, Pick]:
        """One more token for each of these drafts, which are all of one length."""

    def _end_drafts(self) -> None:  # noqa: B027
        """Drop what was kept to extend them."""

    def _run(self, runs: Mapping[Generation, Run]) -> dict[Generation, list[Pick]]:
        """One step of its runner. A run's picks end before the first output at which nothing could be picked."""
        if not runs:
            return {}
        start = time.perf_counter()
        self._runner.run(list(runs.values()))
        if any(run.outputs for run in runs.values()):
            rows = int(self._runner.step.token_count[0])
            self._cost.observe(rows, time.perf_counter() - start)
            self._spent += self._cost(rows)
        return {job: picks for job, run in runs.items() if (picks := self._picks(run))}

    def _picks(self, run: Run) -> list[Pick]:
        step = self._runner.step
        picks = []
        for row, index in enumerate(run.outputs, run.first_output):
            if (token := int(step.picks[row]["token"])) == NONE:
                break
            assert isinstance(run.sampler, DraftSampler)
            picks.append(Pick(token, run.sampler.confidence(step, row, index)))
        return picks
