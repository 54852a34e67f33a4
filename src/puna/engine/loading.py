"""From a prepared model to a running engine."""

import logging
import math
from functools import cache, partial
from typing import TYPE_CHECKING

from puna.backends import Backend, devices
from puna.engine.batching import LONE_BUDGET
from puna.engine.costs import Costs
from puna.engine.drafters import drafter_for
from puna.engine.engine import Engine
from puna.engine.executor import LocalExecutor
from puna.engine.memory_plan import NO_LIMITS, STEP_TOKENS, Limits, Plan
from puna.engine.prepared_model import PreparedModel
from puna.engine.runner import Runner
from puna.engine.scheduler import Scheduler
from puna.engine.speculation import Speculator
from puna.models.trace import DECODER, TracedModel
from puna.options.loading import Settings
from puna.state.kv_cache import SHARED_BLOCK, KVCacheManager, bytes_for, page_sizes
from puna.system import usable_cores
from puna.text import Tokenizer

if TYPE_CHECKING:
    from puna.backends.cpu.weight_cache import WeightCache

log = logging.getLogger("puna")


def weight_cache_for(plan: Plan) -> "WeightCache | None":
    if not plan.mapped:
        return None
    from puna.backends.cpu.weight_cache import WeightCache

    return WeightCache()


def open_backend(settings: Settings, weight_cache: "WeightCache | None" = None) -> Backend:
    """One device, which is the CPU unless another is named."""
    if settings.device == "reference":
        from puna.backends.reference import ReferenceBackend

        return ReferenceBackend()
    if settings.device in devices.DRIVERS:
        from puna.backends.gpu import GpuBackend

        return GpuBackend(devices.usable(settings.device, named=True)[0])
    return _open_cpu(settings, weight_cache)


def _open_cpu(settings: Settings, weight_cache: "WeightCache | None") -> Backend:
    from puna.backends.cpu import CpuBackend, checked_target

    return CpuBackend(checked_target(), settings.threads or usable_cores(), weight_cache)


def _planned_backend(prepared: PreparedModel, weight_cache: "WeightCache | None") -> Backend:
    settings = prepared.settings
    plan = prepared.plan
    placement = prepared.placement
    if not placement:
        return open_backend(settings, weight_cache)
    placement.announce(plan, prepared.models[0])
    return placement.backend(partial(_open_cpu, settings, weight_cache))


def warn_of(plan: Plan) -> None:
    if plan.context < plan.wanted_context:
        log.warning("the context is %d tokens, not %d, to fit in memory", plan.context, plan.wanted_context)
    if plan.mapped:
        log.warning("the weights do not fit in memory, so some are read from the file as needed, which is slow")


def _budget(model: TracedModel, plan: Plan, limits: Limits) -> int:
    """A model's share of the processor's memory or, if that holds none of the cache, all that the GPUs do."""
    if plan.gpus and not plan.cache:
        return sum(size * (count or 0) for size, count in zip(page_sizes(model.layout), limits.pages))
    return bytes_for(model.layout, plan.context, STEP_TOKENS) * plan.cache_budget // max(1, plan.cache)


def _runner(model: TracedModel, backend: Backend, plan: Plan, limits: Limits, main: Runner | None = None) -> Runner:
    if main and model.shares_cache:
        kv_cache = main.kv_cache
    else:
        kv_cache = KVCacheManager(model.layout, _budget(model, plan, limits), limits.pages, SHARED_BLOCK)
    return Runner(model, backend, plan.context, kv_cache, limits.step_tokens)


def load_scheduler(prepared: PreparedModel, backend: Backend | None = None) -> Scheduler:
    """On the devices of its plan, unless another back end is given."""
    plan = prepared.plan
    settings = prepared.settings
    warn_of(plan)
    weight_cache = weight_cache_for(plan)
    backend = backend or _planned_backend(prepared, weight_cache)
    limits = prepared.placement.limits if prepared.placement else [NO_LIMITS] * len(prepared.models)
    runner = _runner(prepared.models[0], backend, plan, limits[0])
    drafts = [_runner(model, backend, plan, own, runner) for model, own in zip(prepared.models[1:], limits[1:])]
    lend = partial(_lend, weight_cache, plan, runner.kv_cache)
    if weight_cache:
        lend()
        weight_cache.preload()
    prepared.watch.check()  # a file that was overwritten meanwhile gave weights from two models
    drafter = drafter_for(runner, *drafts) if drafts else None
    speculator = Speculator(runner, drafter) if settings.speculate else None
    # A smaller step would leave a GPU idle, or read all the weights from their file for fewer tokens.
    lone_budget = math.inf if plan.gpus or plan.mapped else LONE_BUDGET
    costs = Costs(runner.model.programs.get(DECODER))
    return Scheduler(LocalExecutor(runner), costs, speculator, lone_budget, lend)


def _lend(weight_cache: "WeightCache | None", plan: Plan, kv_cache: KVCacheManager) -> None:
    """Weights borrow the memory that the KV cache is not using, unless that is on a GPU."""
    if weight_cache:
        weight_cache.update(plan.resident_weights + (kv_cache.spare_bytes if plan.cache else 0))


def start(prepared: PreparedModel, scheduler: Scheduler, tokenizer: Tokenizer) -> Engine:
    return Engine(scheduler, tokenizer, cache(prepared.fingerprint), prepared.watch, prepared.plan.mapped)
