"""The models in memory: loaded on demand, and unloaded when idle or when another needs the room."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from puna.errors import ResourceError
from puna.server.errors import log
from puna.server.memory import OWN_BYTES, MemoryBudget
from puna.server.messages import Fit, Json, Load, ModelInfo
from puna.server.pool.loaded_model import LoadedModel, LoadPreferences, Variant
from puna.server.pool.supervisor import Supervisor
from puna.server.pool.worker_process import PrewarmedWorker, WorkerProcess
from puna.store import StoredModel
from puna.system import available_memory

_AMPLE_CONTEXT = 16384  # no model leaves a GPU to give another more than this, unless a setting asks for more
_FIRST_TOKENS = 2048  # a model is loaded beside others only if its KV cache can have room for so many
_MEMORY_TOLERANCE = 0.1  # the share by which the machine's free memory may change before contexts follow it


class ModelPool:
    """`settings` are keywords of `puna.load` for all models, which share `memory`. `own_settings` adds some by name."""

    def __init__(self, settings: Json, own_settings: dict[str, Json], keep_alive: float) -> None:
        self._settings = settings
        self._own_settings = own_settings
        self._keep_alive = keep_alive
        self.models: dict[tuple[str, Variant], LoadedModel] = {}
        # The LoRA scales that were set for a model's name and digest. They outlast an unloading.
        self.lora: dict[tuple[str, str], list[Json]] = {}
        self._running: list[LoadedModel] = []  # those with a process, which may have left `models`
        self._prewarmed = PrewarmedWorker()
        self._prewarms = False
        self._loading = asyncio.Lock()  # one at a time, so that each sees what the last one took
        self.budget = MemoryBudget(settings.get("memory") or available_memory(), lambda: self.supervisor.unload_idle())
        self.supervisor: Supervisor = Supervisor(self.budget, self._running, self._retire)

    @asynccontextmanager
    async def use(self, model: StoredModel, preferences: LoadPreferences) -> AsyncIterator[LoadedModel]:
        loaded = self._find_or_load(model, preferences)
        loaded.arrivals.append(arrival := time.monotonic())
        if preferences.keep_alive is not None:
            loaded.keep_alive = preferences.keep_alive
        if loaded.timer:
            loaded.timer.cancel()
        self.supervisor.watch()
        try:
            await asyncio.shield(loaded.ready)
            yield loaded
        finally:
            loaded.arrivals.remove(arrival)
            loaded.used_at = time.time()
            if not loaded.users:
                self._on_idle(loaded)

    def unload(self, name: str) -> None:
        for loaded in self._copies(name):
            self._retire(loaded)

    def prewarm(self) -> None:
        """From now on, keep a prewarmed worker for the next model. It is replaced only when a model falls idle."""
        self._prewarms = True
        self._prewarmed.start()

    async def close(self) -> None:
        self.models.clear()
        self._prewarms = False
        if prewarmed := await self._prewarmed.take():
            prewarmed.kill()
            await prewarmed.ended
        for loaded in list(self._running):
            loaded.process.kill()
            await loaded.process.ended
        self.supervisor.stop()

    def _copies(self, name: str) -> list[LoadedModel]:
        return [loaded for loaded in self.models.values() if loaded.model.name == name]

    def _find_or_load(self, model: StoredModel, preferences: LoadPreferences) -> LoadedModel:
        """A request that wants other load parameters gets a copy of its own, so that other requests' answers stay.

        It joins a busy copy that gives the same answers, since a second would take that one's memory and cores.
        """
        variant = preferences.variant(model, self._settings_of(model))
        alike = (other for other in self._copies(model.name) if other.users and other.answers_like(variant))
        loaded = self.models.get((model.name, variant)) or next(alike, None)
        if loaded and loaded.model.digest == model.digest and not self._can_gain_gpu_memory(loaded):
            return loaded
        for other in self._copies(model.name):
            _, differs = other.key
            if other is loaded or other.model.digest != model.digest or (variant and differs and not other.users):
                self._retire(other)
        loaded = LoadedModel(replace(model, parameters=model.parameters | dict(variant)), variant, self._keep_alive)
        loaded.ready = asyncio.create_task(self._load(loaded))
        self.models[loaded.key] = loaded
        return loaded

    def _can_gain_gpu_memory(self, loaded: LoadedModel) -> bool:
        """A GPU's memory is divided at load, so a model is reloaded once the others that held some of it have gone."""
        return bool(loaded.crowded_by) and not any(other in self._running for other in loaded.crowded_by)

    def _is_current(self, loaded: LoadedModel) -> bool:
        return self.models.get(loaded.key) is loaded

    def _on_idle(self, loaded: LoadedModel) -> None:
        """Its last request has ended, so it is unloaded now or when its keep-alive runs out."""
        if self._prewarms:
            self._prewarmed.start()
        if not loaded.is_ready or not loaded.keep_alive or not self._is_current(loaded):
            self._retire(loaded)
        elif loaded.keep_alive < math.inf:
            loaded.timer = asyncio.get_running_loop().call_later(loaded.keep_alive, self._retire, loaded)

    def _retire(self, loaded: LoadedModel) -> None:
        """It gets no new requests, and its process ends once it has none."""
        if self._is_current(loaded):
            del self.models[loaded.key]
        if not loaded.users:
            loaded.ready.cancel()
            if loaded in self._running:
                loaded.process.kill()

    def _on_exit(self, loaded: LoadedModel) -> None:
        if self._is_current(loaded):
            log.warning("the process of %s ended; the next request starts another", loaded.model.name)
        elif loaded.is_ready:
            log.info("unloaded %s", loaded.model.name)
        self._running.remove(loaded)
        self._retire(loaded)
        self.budget.leave(loaded.account)

    async def _load(self, loaded: LoadedModel) -> None:
        async with self._loading:
            await self._measure_memory()
            loaded.process = await self._prewarmed.take() or await WorkerProcess.start()
            self._running.append(loaded)
            self.supervisor.open_account(loaded)
            self.supervisor.watch()
            loaded.process.ended.add_done_callback(lambda _: self._on_exit(loaded))
            await self._evict_for(loaded)
            info = await self._ask_to_load(loaded)
            account = loaded.account
            account.fixed = info.fixed
            account.most = info.cache_budget
            account.limit = info.cache_budget
            loaded.info = info
            loaded.watchdog.set_limits(info)
            await self.budget.settle()
        log.info("loaded %s with a context of %d", loaded.model.name, info.context)

    async def _ask_to_load(self, loaded: LoadedModel) -> ModelInfo:
        lora = self.lora.get((loaded.model.name, loaded.model.digest))
        load = Load(model=loaded.model, settings=self._load_settings(loaded.model), lora=lora)
        try:
            return await loaded.process.client.ask(load, ModelInfo)
        except ResourceError as error:
            if "memory" not in self._settings:
                raise
            raise ResourceError(f"{error} (the server itself takes {OWN_BYTES >> 20} MiB of --memory)") from error

    async def _measure_memory(self) -> None:
        """Without a setting, the budget is what other programs leave."""
        if "memory" not in self._settings:
            total = sum(sample.private for sample in await self.supervisor.samples()) + available_memory()
            if not math.isclose(total, self.budget.total, rel_tol=_MEMORY_TOLERANCE):
                self.budget.total = total

    async def _evict_for(self, loaded: LoadedModel) -> None:
        """Evict idle models for memory or a GPU, least recently used first. Busy ones are awaited only for memory."""
        plan = None
        while others := [other for other in self._running if other.is_ready and other is not loaded]:
            on_gpus = [other for other in others if other.info.on_gpus]
            plan = await self._plan(loaded)
            if plan is None:  # it would fail alone too, unless it lacks a GPU's memory
                evictable = on_gpus
            elif not self.budget.has_room(plan.fixed + plan.cache * min(_FIRST_TOKENS, plan.context) // plan.context):
                evictable = others
            else:
                evictable = [other for other in on_gpus if not other.users and self._lacks_gpu_memory(loaded, plan)]
                loaded.crowded_by = on_gpus if plan.uses_cpu or plan.context < plan.wanted_context else []
            if not evictable:
                break
            oldest = min(evictable, key=lambda other: (other.users > 0, self._is_current(other), other.used_at))
            self._retire(oldest)
            loaded.crowded_by = []
            await asyncio.shield(oldest.process.ended)
        if plan:  # the other models' KV caches shrink before these weights are loaded
            loaded.account.fixed = plan.fixed
            await self.budget.settle()

    def _lacks_gpu_memory(self, loaded: LoadedModel, plan: ModelInfo) -> bool:
        """Whether more of a GPU would be worth unloading an idle model for."""
        if self._settings_of(loaded.model).get("device") == "cpu" or loaded.model.parameters.get("num_gpu") == 0:
            return False
        return plan.uses_cpu or plan.context < min(plan.wanted_context, self._settings.get("context", _AMPLE_CONTEXT))

    async def _plan(self, loaded: LoadedModel) -> ModelInfo | None:
        with suppress(ResourceError):
            return await loaded.process.client.ask(
                Fit(model=loaded.model, settings=self._load_settings(loaded.model)), ModelInfo
            )
        return None

    def _settings_of(self, model: StoredModel) -> Json:
        return self._settings | self._own_settings.get(model.name, {})

    def _load_settings(self, model: StoredModel) -> Json:
        """The settings to load with, which do not depend on other models. On a cluster, `memory` is each node's."""
        settings = self._settings_of(model)
        return settings if "cluster" in settings else settings | {"memory": self.budget.for_one_model}
