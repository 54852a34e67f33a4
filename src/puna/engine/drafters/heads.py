"""Drafts from a head that takes each token with the hidden state from which it was picked: MTP and EAGLE-3."""

from collections.abc import Mapping

from puna.engine.drafters.base import Pick, States
from puna.engine.drafters.cached import MOST_WAITING, CachingDrafter
from puna.engine.jobs import Job
from puna.engine.jobs.generation import Generation
from puna.engine.runner import Runner
from puna.engine.runs import Run


class StateDrafter(CachingDrafter):
    """Its KV cache is computed from the main model's hidden states.

    Zeros stand in for states that are gone, as when the main model's cache had more of a prompt than its own.
    """

    reads_states = True

    def follow(self, job: Generation, states: States) -> None:
        context = self._context(job)
        context.states.extend(states.copy())
        while len(context.states) > context.behind:  # its own cache had these
            context.states.popleft()
        if len(context.states) >= MOST_WAITING or (job.finished and job.uses_cache):
            self._catch_up([job], but=self._ahead)  # a token that is ahead is left, for its logits

    def _run(self, runs: Mapping[Generation, Run]) -> dict[Generation, list[Pick]]:
        states = self._runner.step.states
        for row, state in enumerate(state for job, run in runs.items() for state in self._take_states(job, run)):
            states[row] = 0 if state is None else state
        return super()._run(runs)

    def _take_states(self, job: Job, run: Run) -> list[States | None]:
        context = self._contexts[job]
        if run.draft:
            return list(context.draft_states[-len(run.draft) :])
        first = len(context.tokens) - len(context.states)
        return [context.states.popleft() if i >= first else None for i in range(run.start, run.end)]


class HeadDrafter(StateDrafter):
    """Of several heads, each runs over the whole text and adds one token to the draft, and the last adds the rest."""

    _skipped = 1

    def __init__(self, runner: Runner, *later: Runner) -> None:
        super().__init__(runner)
        self._later = [HeadDrafter(each) for each in later]

    def follow(self, job: Generation, states: States) -> None:
        for head in self._later:
            head.follow(job, states)
        super().follow(job, states)

    def take_spent(self) -> float:
        return super().take_spent() + sum(head.take_spent() for head in self._later)

    def resize_cache(self, share: float) -> None:
        super().resize_cache(share)
        for head in self._later:
            head.resize_cache(share)

    def release(self, job: Job) -> None:
        super().release(job)
        for head in self._later:
            head.release(job)

    def _next(self, drafts: dict[Generation, list[int]]) -> dict[Generation, Pick]:
        drafted = max(map(len, drafts.values()))
        if not drafted or not self._later:
            return super()._next(drafts)
        previous, head = [self, *self._later][min(drafted, len(self._later)) - 1 :][:2]
        if drafted <= len(self._later):  # it takes over
            drafts = {job: drafts[job] for job in head._catch_up(drafts)}
            for job in drafts:
                head._contexts[job].draft_states = previous._contexts[job].draft_states
        return head._next(drafts) if drafts else {}

    def _end_drafts(self) -> None:
        super()._end_drafts()
        for head in self._later:
            head._end_drafts()

    def _run(self, runs: Mapping[Generation, Run]) -> dict[Generation, list[Pick]]:
        picks = super()._run(runs)
        for job in picks:
            earlier = self._contexts[job].draft_states if runs[job].draft else []
            self._contexts[job].draft_states = [*earlier, self._runner.step.states[runs[job].first_output].copy()]
        return picks
