"""Pipeline parallelism: an executor whose layers are in stages, each a Ray actor, with a batch in flight for each.

The scheduler and the KV cache's bookkeeping stay in this process, and the pages themselves are in the stages.
"""

from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import ray

from puna.cluster import patches
from puna.cluster.nodes import Placement, on
from puna.cluster.stage import Change, PipelineStage
from puna.cluster.stage_split import Preparing, check_context, split
from puna.engine.costs import Costs
from puna.engine.loading import open_backend
from puna.engine.long_tasks import Resumable
from puna.engine.runner import Runner
from puna.engine.runs import Run, StepOutput
from puna.engine.scheduler import Scheduler
from puna.engine.speculation import Speculator
from puna.errors import UnsupportedError
from puna.models.trace import DECODER
from puna.state.kv_cache import SHARED_BLOCK, KVCacheManager
from puna.state.pool import PagePool

_STEP_TOKENS = 128  # so that the chunks of even a short prompt are in different stages at once


class _MirroredPool(PagePool):
    """A pool whose memory is in the stages. Theirs replay its changes, and so hand out the same page numbers."""

    def __init__(self, page_bytes: int, budget: int, most: int | None, number: int, changes: list[Change]) -> None:
        super().__init__(page_bytes, budget, most)
        self._number = number
        self._changes = changes

    def take(self) -> int:
        self._changes.append((self._number, "take", ()))
        return super().take()

    def drop(self, page: int) -> None:
        super().drop(page)
        if page not in self.holders:
            self._changes.append((self._number, "drop", (page,)))

    def copy(self, to: int, source: int) -> None:
        self._changes.append((self._number, "copy", (to, source)))


class PipelineExecutor:
    """Ray ends the stages with the process that made them."""

    def __init__(self, preparing: Preparing, placements: list[Placement]) -> None:
        self.depth = len(placements)
        self._stages: list[Any] = [ray.remote(PipelineStage).options(**on(p.node.id)).remote() for p in placements]
        preparing = partial(preparing, speculate=False)  # a draft model or a drafting head would have no stage
        prepared = preparing()
        model = prepared.models[0]
        parts = split(model, prepared.settings.context, [placement.memory for placement in placements])
        check_context(plan := parts.whole)
        self._costs = Costs(model.programs[DECODER])
        self._changes: list[Change] = []
        numbers = count()

        def make_pool(page_bytes: int, budget: int, most: int | None) -> PagePool:
            return _MirroredPool(page_bytes, budget, most, next(numbers), self._changes)

        kv_cache = KVCacheManager(model.layout, plan.cache_budget, block=SHARED_BLOCK, make_pool=make_pool)
        # This runner has no programs of its own. It writes the steps, and encodes multimodal items.
        backend = open_backend(prepared.settings)
        self.runner = Runner(replace(model, programs={}), backend, plan.context, kv_cache, _STEP_TOKENS)
        counts = [pool.count for pool in kv_cache.pools]
        ray.get(
            [
                stage.load.remote(partial(preparing, threads=placement.threads), parts, index, counts)
                for index, (stage, placement) in enumerate(zip(self._stages, placements))
            ]
        )

    def make_scheduler(self, speculate: bool) -> Scheduler:
        return Scheduler(self, self._costs, Speculator(self.runner, None) if speculate else None)

    def can_run(self, program: str) -> bool:
        return program == DECODER

    def launch(self, runs: list[Run]) -> Any:
        """Ray hands each stage's result to the next."""
        self.runner.write(runs)
        step = self.runner.step
        changes = list(self._changes)
        self._changes.clear()
        pages = max((len(table) for run in runs for table in run.sequence.pages), default=0)
        common = patches.taken(step, patches.for_layers(step, pages))
        before = list[Any]()
        for stage in self._stages[:-1]:
            before = [stage.relay.remote(changes, common, *before)]
        sampling = patches.taken(step, patches.for_sampling(step))
        with_logits = any(run.outputs and not run.sampler for run in runs)
        return self._stages[-1].finish.remote(with_logits, changes, common + sampling, *before)

    def wait(self, launched: Any) -> StepOutput:
        picks, logits = ray.get(launched)
        patches.apply(self.runner.step, picks)
        return StepOutput(logits, self.runner.step)

    def run_in_slices(self, run: Run) -> Resumable[StepOutput]:
        raise UnsupportedError("a model in stages takes only input that can be prefilled in chunks")

    def check(self) -> None:
        """Raises Ray's error if a stage has been lost."""
        ray.get([stage.ping.remote() for stage in self._stages])
