"""Polls the workers while any is busy, to rebalance their memory and to kill those that hang."""

import asyncio
import os
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import count

from puna.errors import PunaError, ResourceError
from puna.server.errors import InternalError, log
from puna.server.memory import MemoryBudget, ModelAccount
from puna.server.messages import GetStatus, LimitCache, WorkerStatus
from puna.server.pool.loaded_model import LoadedModel
from puna.server.pool.watchdog import HUNG_CHECKS, ProcessStats, ProcessTree

POLL_SECONDS = 0.25
_POLLS_A_CHECK = 4
_STARVED_POLLS = 20  # for which a sequence may lack memory before other busy models are unloaded
_PREWARMED_BYTES = 40 << 20  # of the prewarmed process
_ROUNDING = 8 << 20  # of measured memory, so that caches are not resized for noise


class Supervisor:
    """`running` are the models that have a process. `retire` unloads one as soon as its requests have finished."""

    def __init__(
        self, budget: MemoryBudget, running: Collection[LoadedModel], retire: Callable[[LoadedModel], None]
    ) -> None:
        self._budget = budget
        self._running = running
        self._retire = retire
        self._server = ProcessTree(os.getpid(), alone=True)
        self._watching: asyncio.Task[None] | None = None
        self._resizing: set[asyncio.Task[None]] = set()
        self._starved_polls = 0

    def watch(self) -> None:
        if not self._watching or self._watching.done():
            self._watching = asyncio.create_task(self._watch())

    def stop(self) -> None:
        if self._watching:
            self._watching.cancel()

    def open_account(self, loaded: LoadedModel) -> None:
        """Open a model's account in the memory budget, which lasts as long as its process."""
        loaded.account = ModelAccount(0, partial(self._resize, loaded))
        self._budget.accounts.append(loaded.account)

    @property
    def stalled(self) -> list[str]:
        """The models that have made no progress for half the time after which they count as hung."""
        return [each.model.name for each in self._running if each.watchdog.idle_checks >= HUNG_CHECKS // 2]

    def unload_idle(self) -> None:
        """If memory is short, unload the least recently used idle model, unless one is already exiting."""
        idle = [each for each in self._running if each.is_ready and not each.users]
        leaving = any(each.process.killed for each in self._running)
        if idle and len(self._running) > 1 and not leaving and self._budget.short:
            self._retire(min(idle, key=lambda each: each.used_at))

    async def samples(self) -> list[ProcessStats]:
        """The figures of each running model in order, and then those of the server itself."""
        trees = [*(each.process.tree for each in self._running), self._server]
        return await asyncio.to_thread(lambda: [tree.sample() for tree in trees])

    async def _watch(self) -> None:
        for poll in count(1):
            await asyncio.sleep(POLL_SECONDS)
            if poll % _POLLS_A_CHECK == 0:
                await self._check()
            self._rebalance()
            if not any(each.users or each.process.client.has_calls for each in self._running):
                return
            for loaded in self._running:
                if not loaded.polling or loaded.polling.done():
                    loaded.polling = asyncio.create_task(self._poll(loaded))

    async def _poll(self, loaded: LoadedModel) -> None:
        with suppress(PunaError):  # the process has ended
            loaded.status = status = await loaded.process.client.ask(GetStatus(), WorkerStatus)
            loaded.account.used = status.cache_used
            loaded.account.needs = status.cache_needs

    def _rebalance(self) -> None:
        for loaded in self._running:
            loaded.account.busy_since = loaded.busy_since
            loaded.account.requests = loaded.users
            if not loaded.users:
                loaded.account.needs = []
        self._budget.rebalance()
        self.unload_idle()
        self._relieve_starved()

    def _relieve_starved(self) -> None:
        """A sequence may need the memory that another busy model's weights take."""
        room = self._budget.cache_room
        starved = [each for each in self._running if each.account.least > max(0, room)]
        self._starved_polls = self._starved_polls + 1 if starved and len(self._running) > 1 else 0
        if self._starved_polls < _STARVED_POLLS:
            return
        self._starved_polls = 0
        for loaded in [each for each in self._running if each not in starved]:
            self._retire(loaded)
        if len(starved) == len(self._running):  # each waits for another to leave
            error = ResourceError("another model needs this one's memory; try again, or raise the server's --memory")
            max(starved, key=lambda each: each.busy_since).process.kill(error)

    async def _check(self) -> None:
        models = list(self._running)
        samples = await self.samples()
        for loaded, sample in zip(models, samples):
            loaded.watchdog.check(loaded.status, sample.work)
            if loaded.watchdog.hung:
                log.warning("the process of %s hangs, and is ended", loaded.model.name)
                loaded.process.kill(InternalError("the model's process ended, since it hung; send the request again"))
        steady = models == list(self._running) and all(each.status and each.is_ready for each in models)
        if steady and sys.platform == "linux":
            self._record_unplanned(models, samples)
        for loaded in models:
            loaded.status = None

    def _record_unplanned(self, models: list[LoadedModel], samples: list[ProcessStats]) -> None:
        """Correct the plans, which are estimates. Other systems than Linux count freed and mapped pages as private."""
        *workers, server = samples
        libraries = [sample.shared for sample, each in zip(workers, models) if not each.info.mapped]
        total = _PREWARMED_BYTES + sum(sample.private for sample in samples) + max([server.shared, *libraries])
        # Weights that do not fit borrow what their KV cache leaves of its limit.
        caches = sum(each.account.limit if each.info.mapped else each.account.used for each in models)
        excess = total - self._budget.planned - caches
        self._budget.unplanned = max(0, -(-excess // _ROUNDING) * _ROUNDING)

    def _resize(self, loaded: LoadedModel, size: int) -> None:
        async def resize() -> None:
            with suppress(PunaError):  # the process has ended, and its account with it
                await loaded.process.client.ask(LimitCache(size=size), bool)
                self._budget.resized(loaded.account, size)

        task = asyncio.create_task(resize())
        self._resizing.add(task)
        task.add_done_callback(self._resizing.discard)
        self.watch()
