"""A model in stages. One scheduler decides everything, and keeps a step in flight for each stage."""

import math
import time
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import ray
from numpy.typing import NDArray

from puna.cluster import patches
from puna.cluster.nodes import Placement, on
from puna.cluster.stage import Change, PipelineStage
from puna.cluster.stage_split import Preparing, check_context, split
from puna.engine.costs import Costs
from puna.engine.jobs import Job
from puna.engine.loading import open_backend
from puna.engine.runner import Run, Runner
from puna.engine.scheduler import Scheduler
from puna.engine.speculation import Speculator
from puna.state.kv_cache import piece_bytes
from puna.state.pool import PagePool

_STEP_TOKENS = 128  # so that the chunks of even a short prompt are in different stages at once
_NO_RESULTS = np.zeros((0, 0), np.float32)


class _Ledger(PagePool):
    """A pool whose memory is in the stages. Theirs make the same changes, and so hand out the same numbers."""

    def __init__(self, piece_bytes: int, budget: int, number: int, changes: list[Change]) -> None:
        super().__init__(piece_bytes, budget)
        self._number = number
        self._changes = changes

    def take(self) -> int:
        self._changes.append((self._number, "take", ()))
        return super().take()

    def drop(self, piece: int) -> None:
        super().drop(piece)
        if piece not in self.holders:
            self._changes.append((self._number, "drop", (piece,)))

    def copy(self, to: int, source: int) -> None:
        self._changes.append((self._number, "copy", (to, source)))


class Pipeline:
    """Ray ends the stages with the process that made them."""

    def __init__(self, preparing: Preparing, seats: list[Placement], speculate: bool) -> None:
        self._stages: list[Any] = [ray.remote(PipelineStage).options(**on(seat.node.id)).remote() for seat in seats]
        preparing = partial(preparing, speculate=False)  # a draft model or a drafting head would have no stage
        prepared = preparing()
        model = prepared.models[0]
        parts = split(model, prepared.settings.context, [seat.memory for seat in seats])
        check_context(plan := parts.whole)
        backend = open_backend(prepared.settings, mapped=False)  # for images
        self._runner = runner = Runner(replace(model, decoder=None), backend, plan.context, plan.cache_budget)
        runner.step_tokens = _STEP_TOKENS
        runner.costs = Costs(model.decoder)
        self._changes: list[Change] = []
        pools = [_Ledger(size, plan.cache_budget, i, self._changes) for i, size in enumerate(piece_bytes(model.layout))]
        runner.store.pools = list(pools[:-1])
        runner.store.slots = pools[-1]
        counts = [len(pool.memory) for pool in pools]
        ray.get(
            [
                stage.load.remote(partial(preparing, threads=seat.threads), parts, index, counts)
                for index, (stage, seat) in enumerate(zip(self._stages, seats))
            ]
        )
        self.scheduler = _Overlapping(self, len(seats), runner, Speculator(runner, None) if speculate else None)

    def launch(self, runs: list[Run]) -> Any:
        """Ray hands each stage's result to the next."""
        self._runner.write(runs)
        step = self._runner.step
        changes = list(self._changes)
        before = list[Any]()
        self._changes.clear()
        pages = max((len(table) for run in runs for table in run.sequence.pages), default=0)
        common = patches.taken(step, patches.for_layers(step, pages))
        for stage in self._stages[:-1]:
            before = [stage.relay.remote(changes, common, *before)]
        sampling = patches.taken(step, patches.for_sampling(step))
        with_logits = any(run.outputs and not run.sampler for run in runs)
        return self._stages[-1].finish.remote(with_logits, changes, common + sampling, *before)

    def land(self, launched: Any) -> NDArray[np.float32]:
        """Waits, and leaves the picks in the step."""
        picks, logits = ray.get(launched)
        patches.apply(self._runner.step, picks)
        return logits

    def check(self) -> None:
        """Raises Ray's error if a stage has been lost."""
        ray.get([stage.ping.remote() for stage in self._stages])


class _Flight(NamedTuple):
    launched: Any
    runs: dict[Job, Run]  # that wait for its results
    began: float


class _Overlapping(Scheduler):
    """Stages run steps in order, so a chunk of a prompt counts as read once it is sent, and the next can follow it."""

    def __init__(self, pipeline: Pipeline, depth: int, runner: Runner, speculator: Speculator | None) -> None:
        super().__init__(runner, speculator)
        self._pipeline = pipeline
        self._depth = depth
        self._flights: deque[_Flight] = deque()

    def _flying(self, job: Job) -> bool:
        return any(job in flight.runs for flight in self._flights)

    def _decode(self, ready: list[Job], runner: Runner) -> bool:
        if len(self._flights) < self._depth and self._launch(ready):
            return True
        if not self._flights:
            return False
        self._land(self._flights.popleft())
        return True

    def _launch(self, ready: list[Job]) -> bool:
        """The jobs that decode are dealt evenly among the steps in flight."""
        share = math.ceil(sum(job.unread == 1 for job in ready) / self._depth)
        free = [job for job in ready if not self._flying(job)]
        left_out = [job for job in free if job.unread == 1][share:]
        if not (free and (runs := self._runs([job for job in free if job not in left_out]))):
            return False
        awaited = {job: run for job, run in runs.items() if run.outputs}
        self._flights.append(_Flight(self._pipeline.launch(list(runs.values())), awaited, time.perf_counter()))
        self._take({job: run for job, run in runs.items() if not run.outputs}, _NO_RESULTS, self.runner)
        return True

    def _land(self, flight: _Flight) -> None:
        results = self._pipeline.land(flight.launched)
        self._observe(flight.runs, time.perf_counter() - flight.began)
        self._take(flight.runs, results, self.runner)

    def _retire(self, job: Job) -> None:
        """One that was cancelled waits for its step, so that its state is whole when it is remembered."""
        if not self._flying(job):
            super()._retire(job)

    def _drop_work(self, job: Job) -> None:
        for flight in self._flights:
            flight.runs.pop(job, None)
        super()._drop_work(job)
