"""The models in memory: loaded on demand, and unloaded when idle or when another needs the room."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace

from puna.errors import ResourceError
from puna.server.engines.messages import Fit, Footprint, Json, Load
from puna.server.engines.process import Process, Spare
from puna.server.errors import log
from puna.store import StoredModel

_AMPLE_CONTEXT = 16384  # no model is unloaded to give another more than this, unless a setting asks for more


@dataclass(frozen=True)
class Wishes:
    """How a request wants its model kept and loaded. `parameters` are a Modelfile's."""

    keep_alive: float | None = None
    parameters: Json = field(default_factory=dict)

    def applied(self, model: StoredModel) -> StoredModel:
        """A shorter context needs no load of its own."""
        parameters = dict(self.parameters)
        stated = model.parameters.get("num_ctx")
        if not (isinstance(stated, int) and 0 < stated < parameters.get("num_ctx", 0)):
            parameters.pop("num_ctx", None)
        return replace(model, parameters=model.parameters | parameters)


class Resident:
    """A model that is in memory or on its way. Once it has left the pool, it lasts until its requests finish."""

    process: Process
    footprint: Footprint
    ready: asyncio.Task[None]

    def __init__(self, model: StoredModel, keep_alive: float) -> None:
        self.model, self.keep_alive = model, keep_alive
        self.users, self.used_at = 0, time.time()
        self.timer: asyncio.TimerHandle | None = None

    @property
    def loaded(self) -> bool:
        return hasattr(self, "footprint")

    @property
    def expires_at(self) -> float:
        return (time.time() if self.users else self.used_at) + self.keep_alive


class Pool:
    """`settings` are keywords of `puna.load`, of which `memory` is shared. `own_settings` are more, by model."""

    def __init__(self, settings: Json, own_settings: dict[str, Json], keep_alive: float) -> None:
        self._settings, self._own_settings, self._keep_alive = settings, own_settings, keep_alive
        self.residents: dict[str, Resident] = {}
        # The scales that were set for a name and digest, which outlast an unloading.
        self.lora: dict[tuple[str, str], list[Json]] = {}
        self._running: set[Resident] = set()  # those with a process, also after they have left
        self._spare, self._stands_by = Spare(), False
        self._loading = asyncio.Lock()  # one at a time, so that each sees what the last one took

    @asynccontextmanager
    async def use(self, model: StoredModel, wishes: Wishes) -> AsyncIterator[Resident]:
        resident = self._resident(model, wishes)
        resident.users += 1
        if wishes.keep_alive is not None:
            resident.keep_alive = wishes.keep_alive
        if resident.timer:
            resident.timer.cancel()
        try:
            await asyncio.shield(resident.ready)
            yield resident
        finally:
            resident.users -= 1
            resident.used_at = time.time()
            if not resident.users:
                self._rest(resident)

    def unload(self, name: str) -> None:
        if name in self.residents:
            self._retire(self.residents[name])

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

    def _resident(self, model: StoredModel, wishes: Wishes) -> Resident:
        """The model is loaded again if it has changed, or if it is wished for with other parameters."""
        if (resident := self.residents.get(model.name)) and resident.model.digest == model.digest:
            model = resident.model
            if wishes.applied(model) == model:
                return resident
        self.unload(model.name)
        resident = self.residents[model.name] = Resident(wishes.applied(model), self._keep_alive)
        resident.ready = asyncio.create_task(self._load(resident))
        return resident

    def _holds(self, resident: Resident) -> bool:
        return self.residents.get(resident.model.name) is resident

    def _rest(self, resident: Resident) -> None:
        if self._stands_by:
            self._spare.start()
        if not resident.loaded or not resident.keep_alive or not self._holds(resident):
            self._retire(resident)
        elif resident.keep_alive < math.inf:
            resident.timer = asyncio.get_running_loop().call_later(resident.keep_alive, self._retire, resident)

    def _retire(self, resident: Resident) -> None:
        if self._holds(resident):
            del self.residents[resident.model.name]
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

    async def _load(self, resident: Resident) -> None:
        async with self._loading:
            resident.process = await self._spare.take() or await Process.start()
            self._running.add(resident)
            resident.process.ended.add_done_callback(lambda _: self._forget(resident))
            await self._make_room(resident)
            lora = self.lora.get((resident.model.name, resident.model.digest))
            load = Load(model=resident.model, settings=self._share(resident), lora=lora)
            resident.footprint = await resident.process.ask(load, Footprint)
        log.info("loaded %s with a context of %d", resident.model.name, resident.footprint.context)

    async def _make_room(self, resident: Resident) -> None:
        """Idle models make way for a longer context or a GPU. Busy ones are awaited only if weights would not fit."""
        while others := self._others(resident):
            plan = await self._plan(resident)
            cramped = plan is None or plan.mapped
            ample = self._settings.get("context", _AMPLE_CONTEXT)
            asks_for_cpu = self._share(resident).get("device") == "cpu"
            crowded = plan and plan.uses_cpu and not asks_for_cpu and any(other.footprint.on_gpus for other in others)
            if plan and not cramped and not crowded and plan.context >= min(plan.wanted_context, ample):
                return
            oldest = min(others, key=lambda other: (other.users > 0, self._holds(other), other.used_at))
            if oldest.users and not cramped:
                return
            self._retire(oldest)
            await asyncio.shield(oldest.process.ended)

    async def _plan(self, resident: Resident) -> Footprint | None:
        with suppress(ResourceError):
            return await resident.process.ask(Fit(model=resident.model, settings=self._share(resident)), Footprint)
        return None

    def _others(self, resident: Resident) -> list[Resident]:
        return [other for other in self._running if other.loaded and other is not resident]

    def _share(self, resident: Resident) -> Json:
        """The settings, with the memory that the other models leave."""
        settings = self._settings | self._own_settings.get(resident.model.name, {})
        if "memory" in settings:
            settings["memory"] = max(
                1, settings["memory"] - sum(each.footprint.size for each in self._others(resident))
            )
        return settings
