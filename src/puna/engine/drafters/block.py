"""Drafts from DFlash, which fills in the masks after a job's last token in one step."""

from puna.engine.drafters.base import Pick
from puna.engine.drafters.cached import DraftContext
from puna.engine.drafters.heads import StateDrafter
from puna.engine.jobs.generation import Generation
from puna.engine.runner import Runner
from puna.engine.runs import Run
from puna.engine.sampler import DraftSampler
from puna.models.trace import DRAFT_CONTEXT, LONGEST_MODEL_DRAFT


class BlockDrafter(StateDrafter):
    _ahead = 0

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        assert runner.model.block
        self._masks = [runner.model.block.mask] * min(runner.model.block.size - 1, LONGEST_MODEL_DRAFT)
        self._blocks: dict[Generation, list[Pick]] = {}

    def cost(self, jobs: int, drafted: int) -> float:
        return 0 if drafted else super().cost(jobs * (1 + len(self._masks)), drafted)

    def _next(self, drafts: dict[Generation, list[int]]) -> dict[Generation, Pick]:
        if not any(drafts.values()):
            self._catch_up(drafts)
            self._blocks = self._fill([job for job in drafts if not self._contexts[job].behind])
        rests = {job: self._blocks.get(job, [])[len(draft) :] for job, draft in drafts.items()}
        return {job: rest[0] for job, rest in rests.items() if rest}

    def _end_drafts(self) -> None:
        super()._end_drafts()
        self._blocks = {}

    def _prefill_run(self, context: DraftContext, start: int, end: int) -> Run:
        return Run(context.sequence, context.tokens, start, end, program=DRAFT_CONTEXT)

    def _fill(self, jobs: list[Generation]) -> dict[Generation, list[Pick]]:
        """A mask's logits are for its own place, where other models' are for the next."""
        runs = {}
        size = 1 + len(self._masks)
        for job in jobs[: self._runner.step_tokens // size]:
            start = job.sequence.length
            if fork := self._fork(job, start + size):
                block = [job.tokens[start], *self._masks]
                runs[job] = Run(
                    fork, [], start, start, range(start + 1, start + size), block, DraftSampler(job.sampler, -1)
                )
        return self._run(runs)
