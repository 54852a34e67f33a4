"""Drafts from Gemma 4's assistant, which attends to the main model's KV cache and writes none.

Every token of a draft has the position of the job's last token, and sees the keys of those before that.
"""

from puna.engine.drafters.base import Drafter, Pick, States
from puna.engine.jobs import Job
from puna.engine.jobs.generation import Generation
from puna.engine.runner import Runner
from puna.engine.runs import Run
from puna.engine.sampler import DraftSampler


class AssistantDrafter(Drafter):
    reads_states = True

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._last_states: dict[Job, States] = {}  # of the main model
        self._draft_states: dict[Job, States] = {}

    def follow(self, job: Generation, states: States) -> None:
        if len(states):
            self._last_states[job] = states[-1].copy()

    def release(self, job: Job) -> None:
        self._last_states.pop(job, None)

    def _next(self, drafts: dict[Generation, list[int]]) -> dict[Generation, Pick]:
        states = self._runner.step.states
        runs = {}
        for row, job in enumerate(job for job in drafts if job in self._last_states):
            last = job.sequence.length - 1
            token = (drafts[job] or job.tokens)[-1]
            sampler = DraftSampler(job.sampler, 1 + len(drafts[job]))
            runs[job] = Run(job.sequence, [], last, last, range(last, last + 1), [token], sampler, position_shift=1)
            states[row] = self._draft_states.get(job, self._last_states[job])
        picks = self._run(runs)
        self._draft_states = {job: states[runs[job].first_output].copy() for job in picks}
        return {job: pick for job, (pick,) in picks.items()}

    def _end_drafts(self) -> None:
        self._draft_states = {}
