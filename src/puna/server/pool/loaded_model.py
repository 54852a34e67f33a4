"""A model in memory, and the preferences that decide which copy of a model a request gets."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from typing import Any

from puna.server.memory import ModelAccount
from puna.server.messages import Json, ModelInfo, WorkerStatus
from puna.server.pool.watchdog import Watchdog
from puna.server.pool.worker_process import WorkerProcess
from puna.store import StoredModel

Variant = tuple[tuple[str, Any], ...]  # the parameters in which a copy differs from its Modelfile

_SPEED_ONLY = ("num_thread", "draft_num_predict")


@dataclass(frozen=True)
class LoadPreferences:
    """How a request wants its model kept and loaded. `parameters` are a Modelfile's."""

    keep_alive: float | None = None
    parameters: Json = field(default_factory=dict)

    def variant(self, model: StoredModel, settings: Json) -> Variant:
        """The parameters that need a separate copy of the model. The server's settings override all of them."""
        wanted = self.parameters
        stated = model.parameters
        changes: Json = {}
        # A request holds itself to its num_ctx, so one copy without the Modelfile's limit serves every larger value.
        limit = stated.get("num_ctx")
        if "context" not in settings and isinstance(limit, int) and 0 < limit < wanted.get("num_ctx", 0):
            changes["num_ctx"] = 0
        if "threads" not in settings and wanted.get("num_thread") not in (None, stated.get("num_thread")):
            changes["num_thread"] = wanted["num_thread"]
        if settings.get("device", "auto") == "auto" and wanted.get("num_gpu") not in (None, stated.get("num_gpu")):
            changes["num_gpu"] = wanted["num_gpu"]
        drafts = bool(stated.get("draft_num_predict", 1))
        if settings.get("speculate", True) and bool(wanted.get("draft_num_predict", drafts)) != drafts:
            changes["draft_num_predict"] = int(not drafts)
        return tuple(changes.items())


class LoadedModel:
    """A model that is loaded or loading. Once it has left the pool, it lasts until its requests finish."""

    process: WorkerProcess
    info: ModelInfo
    account: ModelAccount
    ready: asyncio.Task[None]

    def __init__(self, model: StoredModel, variant: Variant, keep_alive: float) -> None:
        self.model = model
        self.key = (model.name, variant)
        self.keep_alive = keep_alive
        self.arrivals: list[float] = []  # the times at which its current requests came, in order
        self.used_at = time.time()
        self.timer: asyncio.TimerHandle | None = None
        self.watchdog = Watchdog()
        self.status: WorkerStatus | None = None  # the latest, until the watchdog has seen it
        self.polling: asyncio.Task[None] | None = None
        self.crowded_by: list[LoadedModel] = []  # the models that held GPU memory which it could have used

    @property
    def users(self) -> int:
        return len(self.arrivals)

    @property
    def is_ready(self) -> bool:
        return hasattr(self, "info")

    def answers_like(self, variant: Variant) -> bool:
        """Whether a copy with these parameters would differ from this one only in speed."""
        _, own = self.key
        return all(
            name in _SPEED_ONLY or (name == "num_gpu" and self.is_ready and not self.info.on_gpus)
            for name, _ in {*own} ^ {*variant}
        )

    @property
    def busy_since(self) -> float:
        return self.arrivals[0] if self.arrivals else math.inf

    @property
    def expires_at(self) -> float:
        return (time.time() if self.users else self.used_at) + self.keep_alive
