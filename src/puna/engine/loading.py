"""From a model's file to a running engine."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import msgspec

from puna.backends import Backend, devices
from puna.engine.budget import NO_LIMITS, STEP_TOKENS, Limits, Plan, plan_memory
from puna.engine.drafting import HeadDrafter, ModelDrafter, Speculator
from puna.engine.engine import Engine
from puna.engine.runner import Runner
from puna.engine.scheduler import Scheduler
from puna.errors import DeviceError, RequestError, ResourceError, UnsupportedError
from puna.gguf import Metadata, ModelFile
from puna.gguf.adapters import AdapterFile
from puna.models.trace import Traced, trace
from puna.nn import Config, Task
from puna.nn.vision import Vision
from puna.nn.weights import Source
from puna.state.store import bytes_for, piece_bytes
from puna.system import available_memory, usable_cores
from puna.text import Tokenizer

if TYPE_CHECKING:
    from puna.engine.placement import Placement

log = logging.getLogger("puna")

_LAYER_KEYS = ("block_count", "nextn_predict_layers", "feed_forward_length", "attention.head_count_kv")

Positive = Annotated[int, msgspec.Meta(ge=1)]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    threads: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    context: Positive | None = None
    memory: Positive | None = None
    device: Literal["auto", "cpu", "cuda", "webgpu", "reference"] = "auto"
    gpu_memory: Positive | None = None
    speculate: bool = True
    kv_type: Literal["f16", "q8_0", "q4_0"] = "f16"
    image_tokens: Positive | None = None


class Projector(NamedTuple):
    file: ModelFile
    vision: Vision


@dataclass(frozen=True)
class Prepared:
    """A model and its draft model or drafting head, if any, checked and planned but not yet in memory."""

    file: ModelFile
    models: list[Traced]
    settings: Settings
    plan: Plan
    projector: Projector | None = None
    placement: "Placement | None" = None
    adapters: Sequence[AdapterFile] = ()

    @property
    def paths(self) -> list[Path]:
        return [*self.file.paths, *(adapter.path for adapter in self.adapters)]


def prepare(
    file: ModelFile,
    draft: ModelFile | None,
    settings: Settings,
    projector: Projector | None = None,
    adapters: Sequence[AdapterFile] = (),
) -> Prepared:
    if draft and settings.speculate and _is_only_heads(draft):
        file, draft = _joined(file, draft), None
    vision = projector.vision if projector else None

    def traced(context: int | None) -> list[Traced]:
        with_head = settings.speculate and not draft
        main = trace(file.metadata, Source(file.tensors), settings.kv_type, with_head, vision, context, adapters)
        if draft:
            return [main, trace(draft.metadata, Source(draft.tensors), settings.kv_type, context=context)]
        return [main, *main.heads]

    models = traced(settings.context)
    if models[0].diffusion and settings.kv_type != "f16":
        raise RequestError("kv_type has no use with a diffusion model, which keeps no cache; leave it out")
    if draft:
        _check_draft(*models, settings=settings)
    plan, placement = _plan(models, settings)
    if plan.context <= models[0].config.original_context < plan.wanted_context:  # LongRoPE depends on which side it is
        models = traced(plan.context)
        if placement:
            again, placement = _plan(models, msgspec.structs.replace(settings, context=plan.context))
            plan = replace(again, wanted_context=plan.wanted_context)
    return Prepared(file, models, settings, plan, projector, placement, adapters)


def _device(settings: Settings) -> str:
    if settings.device != "auto":
        return settings.device
    if (device := os.environ.get("PUNA_DEVICE", "").lower() or "auto") not in ("auto", "cpu", *devices.DRIVERS):
        raise RequestError(f"PUNA_DEVICE is {device!r}; set it to auto, cpu, {' or '.join(devices.DRIVERS)}")
    return device


def _plan(models: list[Traced], settings: Settings) -> tuple[Plan, "Placement | None"]:
    """A GPU that is asked for by name must work. Otherwise the CPU stands in, and the reason is given."""
    device, available = _device(settings), settings.memory or available_memory()
    named = device in devices.DRIVERS
    if named or (device == "auto" and devices.installed(devices.AUTOMATIC)):
        from puna.engine.placement import place

        try:
            found = devices.usable(device if named else devices.AUTOMATIC, named)
            return place(models, settings.context, available, found, settings.gpu_memory)
        except (DeviceError, ResourceError) as error:
            if named:
                raise
            log.warning("running on the CPU: %s", error)
    elif settings.gpu_memory:
        raise RequestError("gpu_memory has no use without a GPU; leave it out, or name the device 'webgpu' or 'cuda'")
    return plan_memory(models, settings.context, available), None


def _is_only_heads(file: ModelFile) -> bool:
    """llama.cpp's converter can put drafting heads in a file of their own."""
    return "blk.0.attn_norm.weight" not in file.tensors and any(".nextn." in name for name in file.tensors)


def _joined(file: ModelFile, heads: ModelFile) -> ModelFile:
    own, theirs = (Config(each.metadata, each.metadata.text("general.architecture")) for each in (file, heads))
    if (own.architecture, own.width, own.depth) != (theirs.architecture, theirs.width, theirs.depth):
        raise RequestError("the draft file holds the drafting head of another model; give the one made with this model")
    counts = {key: heads.metadata[key] for key in map(own.key, _LAYER_KEYS) if key in heads.metadata}
    layers = {name: tensor for name, tensor in heads.tensors.items() if name.startswith("blk.")}
    return replace(file, metadata=Metadata({**file.metadata, **counts}), tensors=file.tensors | layers)


def _check_draft(*models: Traced, settings: Settings) -> None:
    if not settings.speculate:
        raise RequestError("a draft model has no use with speculation off; leave out one or the other")
    if any(model.task is not Task.GENERATE or model.encoder for model in models):
        raise UnsupportedError("a model and its draft model must both be decoders that write from left to right")
    main, draft = (model.config.metadata.texts("tokenizer.ggml.tokens") for model in models)
    if main[: len(draft)] != draft[: len(main)]:
        raise RequestError("the draft model has another vocabulary; choose a small model of the same family")


def open_backend(settings: Settings, mapped: bool) -> Backend:
    """One device, which is the CPU unless another is named."""
    if settings.device == "reference":
        from puna.backends.reference import ReferenceBackend

        return ReferenceBackend()
    if settings.device in devices.DRIVERS:
        from puna.backends.gpu import GpuBackend

        return GpuBackend(devices.usable(settings.device, named=True)[0])
    return _open_cpu(settings, mapped)


def _open_cpu(settings: Settings, mapped: bool) -> Backend:
    from puna.backends.cpu import CpuBackend, checked_target

    return CpuBackend(checked_target(), settings.threads or usable_cores(), mapped)


def planned_backend(prepared: Prepared) -> Backend:
    settings, plan, placement = prepared.settings, prepared.plan, prepared.placement
    if not placement:
        return open_backend(settings, plan.mapped)
    placement.announce(plan, prepared.models[0])
    return placement.backend(partial(_open_cpu, settings, plan.mapped))


def warn_of(plan: Plan) -> None:
    if plan.context < plan.wanted_context:
        log.warning("the context is %d tokens, not %d, to fit in memory", plan.context, plan.wanted_context)
    if plan.mapped:
        log.warning("the weights do not fit in memory, so they are read from the file as needed, which is slow")


def _budget(model: Traced, plan: Plan, limits: Limits) -> int:
    """A model's share of the processor's memory or, if that holds none of the cache, all that the GPUs do."""
    if plan.gpus and not plan.cache:
        return sum(size * (count or 0) for size, count in zip(piece_bytes(model.layout), limits.pieces))
    return bytes_for(model.layout, plan.context, STEP_TOKENS) * plan.cache_budget // max(1, plan.cache)


def load_scheduler(prepared: Prepared, backend: Backend | None = None) -> Scheduler:
    plan, settings = prepared.plan, prepared.settings
    warn_of(plan)
    backend = backend or planned_backend(prepared)
    limits = prepared.placement.limits if prepared.placement else [NO_LIMITS] * len(prepared.models)
    runner, *drafts = (
        Runner(model, backend, plan.context, _budget(model, plan, own), own)
        for model, own in zip(prepared.models, limits)
    )
    drafter = (HeadDrafter if runner.model.heads else ModelDrafter)(*drafts) if drafts else None
    return Scheduler(runner, Speculator(runner, drafter) if settings.speculate else None)


def start(prepared: Prepared, scheduler: Scheduler, tokenizer: Tokenizer) -> Engine:
    return Engine(scheduler, tokenizer, cache(partial(_fingerprint, prepared)))


def _fingerprint(prepared: Prepared) -> str:
    """Covers every weight, since a fine-tuned model can differ from its base in nothing else."""
    digest, files = hashlib.sha256(), {prepared.models[0].config.key(""): prepared.file}
    if "rope_factors_long.weight" in prepared.file.tensors:
        digest.update(bytes([prepared.models[0].config.stretched]))
    if prepared.projector:
        digest.update(f"{prepared.settings.image_tokens} tokens an image".encode())
        files["clip."] = prepared.projector.file
    for prefix, file in files.items():
        digest.update(repr(sorted((k, str(v)) for k, v in file.metadata.items() if k.startswith(prefix))).encode())
        for name, tensor in sorted(file.tensors.items()):
            digest.update(f"{name} {tensor.format}".encode())
            digest.update(tensor.data.data)
            tensor.drop_pages()
    return digest.hexdigest()
