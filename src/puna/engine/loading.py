"""From a model's file to a running engine."""

import hashlib
import logging
from dataclasses import dataclass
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
from puna.gguf import ModelFile
from puna.models.trace import Traced, trace
from puna.nn import Task
from puna.nn.vision import Vision
from puna.nn.weights import Source
from puna.state.store import bytes_for
from puna.system import available_memory, usable_cores
from puna.text import Tokenizer

log = logging.getLogger("puna")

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
    with_head, vision = settings.speculate and not draft, projector.vision if projector else None
    models = [trace(file.metadata, Source(file.tensors), settings.kv_type, with_head, vision)]
    if draft:
        models.append(trace(draft.metadata, Source(draft.tensors), settings.kv_type))
    if head := models[0].head:
        models.append(head)
    if models[0].diffusion and settings.kv_type != "f16":
        raise RequestError("kv_type has no use with a diffusion model, which keeps no cache; leave it out")
    if draft:
        _check_draft(*models, settings=settings)
    plan = plan_memory(models, settings.context, settings.memory or available_memory())
    return Prepared(file, models, settings, plan, projector)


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


def load_scheduler(prepared: Prepared, backend: Backend | None = None) -> Scheduler:
    plan, settings = prepared.plan, prepared.settings
    if plan.context < plan.wanted_context:
        log.warning("the context is %d tokens, not %d, to fit in memory", plan.context, plan.wanted_context)
    if plan.mapped:
        log.warning("the weights do not fit in memory, so they are read from the file as needed, which is slow")
    backend = backend or open_backend(settings, plan.mapped)
    budgets = [
        bytes_for(m.layout, plan.context, STEP_TOKENS) * plan.cache_budget // max(1, plan.cache)
        for m in prepared.models
    ]
    runner, *drafts = (Runner(model, backend, plan.context, budget) for model, budget in zip(prepared.models, budgets))
    drafter = (HeadDrafter if runner.model.head else ModelDrafter)(drafts[0]) if drafts else None
    return Scheduler(runner, Speculator(runner, drafter) if settings.speculate else None)


def start(prepared: Prepared, scheduler: Scheduler, tokenizer: Tokenizer) -> Engine:
    return Engine(scheduler, tokenizer, cache(partial(_fingerprint, prepared)))


def _fingerprint(prepared: Prepared) -> str:
    """Covers every weight, since a fine-tuned model can differ from its base in nothing else."""
    digest, files = hashlib.sha256(), {prepared.models[0].config.key(""): prepared.file}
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
