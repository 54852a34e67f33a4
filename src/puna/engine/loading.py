"""From a model's file to a running engine."""

import hashlib
import logging
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Annotated, Literal, NamedTuple

import msgspec

from puna.backends import Backend
from puna.engine.budget import STEP_TOKENS, Plan, plan_memory
from puna.engine.drafting import HeadDrafter, ModelDrafter, Speculator
from puna.engine.engine import Engine
from puna.engine.runner import Runner
from puna.engine.scheduler import Scheduler
from puna.errors import RequestError, UnsupportedError
from puna.gguf import Metadata, ModelFile
from puna.models.trace import Traced, trace
from puna.nn import Config, Task
from puna.nn.vision import Vision
from puna.nn.weights import Source
from puna.state.store import bytes_for
from puna.system import available_memory, usable_cores
from puna.text import Tokenizer

log = logging.getLogger("puna")

_LAYER_KEYS = ("block_count", "nextn_predict_layers", "feed_forward_length", "attention.head_count_kv")

Positive = Annotated[int, msgspec.Meta(ge=1)]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    threads: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    context: Positive | None = None
    memory: Positive | None = None
    device: Literal["auto", "cpu", "cuda", "webgpu", "reference"] = "auto"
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


def prepare(
    file: ModelFile, draft: ModelFile | None, settings: Settings, projector: Projector | None = None
) -> Prepared:
    if draft and settings.speculate and _is_only_heads(draft):
        file, draft = _joined(file, draft), None
    vision = projector.vision if projector else None

    def traced(context: int | None) -> list[Traced]:
        with_head = settings.speculate and not draft
        main = trace(file.metadata, Source(file.tensors), settings.kv_type, with_head, vision, context)
        if draft:
            return [main, trace(draft.metadata, Source(draft.tensors), settings.kv_type, context=context)]
        return [main, *main.heads]

    models = traced(settings.context)
    if models[0].diffusion and settings.kv_type != "f16":
        raise RequestError("kv_type has no use with a diffusion model, which keeps no cache; leave it out")
    if draft:
        _check_draft(*models, settings=settings)
    plan = plan_memory(models, settings.context, settings.memory or available_memory())
    if plan.context <= models[0].config.original_context < plan.wanted_context:  # LongRoPE depends on which side it is
        models = traced(plan.context)
    return Prepared(file, models, settings, plan, projector)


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
    if settings.device == "reference":
        from puna.backends.reference import ReferenceBackend

        return ReferenceBackend()
    if settings.device not in ("auto", "cpu"):
        raise UnsupportedError(f"puna has no {settings.device} back end yet; use the device 'cpu'")
    from puna.backends.cpu import CpuBackend, checked_target

    return CpuBackend(checked_target(), settings.threads or usable_cores(), mapped)


def warn_of(plan: Plan) -> None:
    if plan.context < plan.wanted_context:
        log.warning("the context is %d tokens, not %d, to fit in memory", plan.context, plan.wanted_context)
    if plan.mapped:
        log.warning("the weights do not fit in memory, so they are read from the file as needed, which is slow")


def load_scheduler(prepared: Prepared, backend: Backend | None = None) -> Scheduler:
    plan, settings = prepared.plan, prepared.settings
    warn_of(plan)
    backend = backend or open_backend(settings, plan.mapped)
    budgets = [
        bytes_for(m.layout, plan.context, STEP_TOKENS) * plan.cache_budget // max(1, plan.cache)
        for m in prepared.models
    ]
    runner, *drafts = (Runner(model, backend, plan.context, budget) for model, budget in zip(prepared.models, budgets))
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
