"""The Ray actor that holds some layers of a model: their weights, and their part of every page and state slot."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from puna.backends import Memory
from puna.cluster import patches
from puna.cluster.patches import Patch
from puna.cluster.stage_split import Preparing, Split, shares
from puna.engine.loading import open_backend, weight_cache_for
from puna.engine.memory_plan import capacity
from puna.graph.step import Step
from puna.models.trace import DECODER
from puna.state.kv_cache import page_sizes
from puna.state.pool import PagePool

# The number of a pool, one of its methods, and the arguments.
Change = tuple[int, Literal["take", "drop", "copy"], tuple[int, ...]]


class PipelineStage:
    """It decides nothing. Steps come in the same order to every stage, each with the changes to the pools before it."""

    def load(self, preparing: Preparing, split: Split, index: int, counts: list[int]) -> None:
        """`counts` are the numbers of pages in the pools."""
        prepared = preparing()
        context = split.whole.context
        model, self._passed = shares(prepared.models[0], split.cuts)[index]
        self._pools = [PagePool(size, size * count) for size, count in zip(page_sizes(model.layout), counts)]
        *pages, slots = (pool.memory for pool in self._pools)
        self._step = Step(model.layout, capacity(model, context), context, model.config.vocabulary)
        self._plan = split.stages[index]
        self._weight_cache = weight_cache_for(self._plan)
        backend = open_backend(prepared.settings, self._weight_cache)
        self._program = backend.compile(model.programs[DECODER], self._step, Memory(pages, slots.view(np.float32)))

    def relay(self, changes: list[Change], *given: Patch) -> Patch:
        self._run(changes, given)
        return patches.taken(self._step, patches.crossing(self._step, self._passed))

    def finish(self, with_logits: bool, changes: list[Change], *given: Patch) -> tuple[Patch, NDArray[np.float32]]:
        logits = self._run(changes, given)[: self._step.output_count[0] if with_logits else 0]
        return patches.taken(self._step, patches.picks(self._step)), logits.copy()

    def ping(self) -> None:
        pass

    def _run(self, changes: list[Change], given: tuple[Patch, ...]) -> NDArray[np.float32]:
        for number, method, arguments in changes:
            if self._pools[number].page_bytes:
                getattr(self._pools[number], method)(*arguments)
        for patch in given:
            patches.apply(self._step, patch)
        if self._weight_cache:
            self._weight_cache.update(self._plan.resident_weights)
        return self._program.run()
