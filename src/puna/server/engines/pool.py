"""The models in memory: loaded on demand, and unloaded when idle or when another needs the room."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from puna.errors import ResourceError
from puna.server.engines.messages import Fit, Footprint, Json, Load
from puna.server.engines.process import PrewarmedWorker, Process
from puna.server.engines.residents import Resident, Variant, Wishes
from puna.server.engines.supervisor import Supervisor
from puna.server.errors import log
from puna.server.memory import OWN_BYTES, MemoryBudget
from puna.store import StoredModel
from puna.system import available_memory

__all__ = ["ModelPool", "Resident", "Wishes"]

_AMPLE_CONTEXT = 16384  # no model leaves a GPU to give another more than this, unless a setting asks for more
_FIRST_TOKENS = 2048  # a model is loaded beside others only if its KV cache can have room for so many
_STEADY = 0.1  # the share by which the machine's free memory may change before contexts follow it


class ModelPool:
    """`settings` are keywords of `puna.load`, of which `memory` is shared. `own_settings` are more, by model."""

    def __init__(self, settings: Json, own_settings: dict[str, Json], keep_alive: float) -> None:
        self._settings = settings
        self._own_settings = own_settings
        self._keep_alive = keep_alive
        self.residents: dict[tuple[str, Variant], Resident] = {}
        # The scales that were set for a name and digest, which outlast an unloading.
        self.lora: dict[tuple[str, str], list[Json]] = {}
        self._running: list[Resident] = []  # those with a process, also after they have left
        self._spare = PrewarmedWorker()
        self._stands_by = False
        self._loading = asyncio.Lock()  # one at a time, so that each sees what the last one took
        self.budget = MemoryBudget(settings.get("memory") or available_memory(), lambda: self.supervisor.unload_idle())
        self.supervisor: Supervisor = Supervisor(self.budget, self._running, self._retire)

    @asynccontextmanager
    async def use(self, model: StoredModel, wishes: Wishes) -> AsyncIterator[Resident]:
        resident = self._resident(model, wishes)
        resident.arrivals.append(arrival := time.monotonic())
        if wishes.keep_alive is not None:
            resident.keep_alive = wishes.keep_alive
        if resident.timer:
            resident.timer.cancel()
        self.supervisor.watch()
        try:
            await asyncio.shield(resident.ready)
            yield resident
        finally:
            resident.arrivals.remove(arrival)
            resident.used_at = time.time()
            if not resident.users:
                self._rest(resident)

    def unload(self, name: str) -> None:
        for resident in self._copies(name):
            self._retire(resident)

    def stand_by(self) -> None:
        """From now on, keep a process ready for the next model. It is replaced only when a model falls idle."""
        self._stands_by = True
        self._spare.start()

    async def close(self) -> None:
        self.residents.clear()
        self._stands_by = False
        if spare := await self._spare.take():
            spare.kill()
            await spare.ended
        for resident in list(self._running):
            resident.process.kill()
            await resident.process.ended
        self.supervisor.stop()

    def _copies(self, name: str) -> list[Resident]:
        return [resident for resident in self.residents.values() if resident.model.name == name]

    def _resident(self, model: StoredModel, wishes: Wishes) -> Resident:
        """A request that wants other load parameters gets a copy of its own, so that it changes nobody else's.

        It joins a busy copy that gives the same answers, since a second would take that one's memory and cores.
        """
        variant = wishes.variant(model, self._settings_of(model))
        alike = (other for other in self._copies(model.name) if other.users and other.answers_like(variant))
        resident = self.residents.get((model.name, variant)) or next(alike, None)
        if resident and resident.model.digest == model.digest and not self._was_crowded(resident):
            return resident
        for other in self._copies(model.name):
            _, differs = other.key
            if other is resident or other.model.digest != model.digest or (variant and differs and not other.users):
                self._retire(other)
        resident = Resident(replace(model, parameters=model.parameters | dict(variant)), variant, self._keep_alive)
        resident.ready = asyncio.create_task(self._load(resident))
        self.residents[resident.key] = resident
        return resident

    def _was_crowded(self, resident: Resident) -> bool:
        """A GPU's memory is divided at load, so a model is loaded again once those that took some of it have gone."""
        return bool(resident.crowded_by) and not any(other in self._running for other in resident.crowded_by)

    def _holds(self, resident: Resident) -> bool:
        return self.residents.get(resident.key) is resident

    def _rest(self, resident: Resident) -> None:
        if self._stands_by:
            self._spare.start()
        if not resident.loaded or not resident.keep_alive or not self._holds(resident):
            self._retire(resident)
        elif resident.keep_alive < math.inf:
            resident.timer = asyncio.get_running_loop().call_later(resident.keep_alive, self._retire, resident)

    def _retire(self, resident: Resident) -> None:
        if self._holds(resident):
            del self.residents[resident.key]
        if not resident.users:
            resident.ready.cancel()
            if resident in self._running:
                resident.process.kill()

    def _forget(self, resident: Resident) -> None:
        if self._holds(resident):
            log.warning("the process of %s ended; the next request starts another", resident.model.name)
        elif resident.loaded:
            log.info("unloaded %s", resident.model.name)
        self._running.remove(resident)
        self._retire(resident)
        self.budget.leave(resident.tenant)

    async def _load(self, resident: Resident) -> None:
        async with self._loading:
            await self._measure_memory()
            resident.process = await self._spare.take() or await Process.start()
            self._running.append(resident)
            self.supervisor.enrol(resident)
            self.supervisor.watch()
            resident.process.ended.add_done_callback(lambda _: self._forget(resident))
            await self._make_room(resident)
            footprint = await self._ask_to_load(resident)
            tenant = resident.tenant
            tenant.fixed = footprint.fixed
            tenant.limit = tenant.most = footprint.cache_budget
            resident.footprint = footprint
            resident.watchdog.loaded(footprint)
            await self.budget.settle()
        log.info("loaded %s with a context of %d", resident.model.name, footprint.context)

    async def _ask_to_load(self, resident: Resident) -> Footprint:
        lora = self.lora.get((resident.model.name, resident.model.digest))
        load = Load(model=resident.model, settings=self._as_if_alone(resident.model), lora=lora)
        try:
            return await resident.process.ask(load, Footprint)
        except ResourceError as error:
            if "memory" not in self._settings:
                raise
            raise ResourceError(f"{error} (the server itself takes {OWN_BYTES >> 20} MiB of --memory)") from error

    async def _measure_memory(self) -> None:
        """Without a setting, the budget is what other programs leave."""
        if "memory" not in self._settings:
            total = sum(sample.private for sample in await self.supervisor.samples()) + available_memory()
            if not math.isclose(total, self.budget.total, rel_tol=_STEADY):
                self.budget.total = total

    async def _make_room(self, resident: Resident) -> None:
        """Idle models make way for memory or a GPU, the longest idle first. Busy ones are awaited only for memory."""
        plan = None
        while others := [other for other in self._running if other.loaded and other is not resident]:
            on_gpus = [other for other in others if other.footprint.on_gpus]
            plan = await self._plan(resident)
            if plan is None:  # it would fail alone too, unless it lacks a GPU's memory
                in_the_way = on_gpus
            elif not self.budget.has_room(plan.fixed + plan.cache * min(_FIRST_TOKENS, plan.context) // plan.context):
                in_the_way = others
            else:
                in_the_way = [other for other in on_gpus if not other.users and self._is_cramped(resident, plan)]
                resident.crowded_by = on_gpus if plan.uses_cpu or plan.context < plan.wanted_context else []
            if not in_the_way:
                break
            oldest = min(in_the_way, key=lambda other: (other.users > 0, self._holds(other), other.used_at))
            self._retire(oldest)
            resident.crowded_by = []
            await asyncio.shield(oldest.process.ended)
        if plan:  # the others' caches shrink before its weights come
            resident.tenant.fixed = plan.fixed
            await self.budget.settle()

    def _is_cramped(self, resident: Resident, plan: Footprint) -> bool:
        """Whether more of a GPU would be worth unloading an idle model for."""
        if self._settings_of(resident.model).get("device") == "cpu" or resident.model.parameters.get("num_gpu") == 0:
            return False
        return plan.uses_cpu or plan.context < min(plan.wanted_context, self._settings.get("context", _AMPLE_CONTEXT))

    async def _plan(self, resident: Resident) -> Footprint | None:
        with suppress(ResourceError):
            return await resident.process.ask(
                Fit(model=resident.model, settings=self._as_if_alone(resident.model)), Footprint
            )
        return None

    def _settings_of(self, model: StoredModel) -> Json:
        return self._settings | self._own_settings.get(model.name, {})

    def _as_if_alone(self, model: StoredModel) -> Json:
        """The settings to load with, which do not depend on other models. On a cluster, `memory` is each node's."""
        settings = self._settings_of(model)
        return settings if "cluster" in settings else settings | {"memory": self.budget.for_one_model}
