"""Finding, planning and loading models."""

import gc
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from puna import gguf, text
from puna.api import stored
from puna.api.adapters import Adapter, Adapters, AdapterSet, located, opened, stored_with
from puna.api.images import find_projector, optional_projector
from puna.api.model import Model
from puna.api.prompts import Prompts
from puna.api.runtime import Runtime
from puna.engine.loading import load_scheduler, start
from puna.engine.memory_plan import Plan
from puna.engine.options import checked
from puna.engine.prepared_model import PreparedModel, prepare
from puna.engine.settings import Settings
from puna.errors import PunaError, RequestError
from puna.store import ModelSource, resolve
from puna.tools.arguments import checking_arguments

log = logging.getLogger("puna")

Name = str | os.PathLike[str]
Progress = Callable[[int, int], None]
S = TypeVar("S", bound=ModelSource)


def _resolve(name: Name | ModelSource, progress: Progress | None = None) -> ModelSource:
    return name if isinstance(name, ModelSource) else resolve(name, progress)


def _prepare(
    source: ModelSource,
    draft: Name | None,
    projector: Name | None,
    adapters: list[Adapter],
    progress: Progress | None,
    **settings: Any,
) -> PreparedModel:
    file = gguf.read(source.path)
    settings = stored.settings(source, file.metadata, settings)
    chosen = checked({**settings, "kv_type": settings["kv_type"].lower()}, Settings, "setting")
    if projector is None:
        seeing = optional_projector(file, source.projectors, chosen.image_tokens)
    else:
        seeing = find_projector(file, [Path(os.path.expanduser(projector))], chosen.image_tokens)
    files = list(map(opened, adapters))
    with_draft = partial(prepare, file, settings=chosen, projector=seeing, adapters=files)
    if draft is not None:
        return with_draft(gguf.read(_resolve(draft, progress).path))
    return _with_optional_draft(with_draft, source.draft if chosen.speculate else None)


def _with_optional_draft(
    with_draft: Callable[[gguf.ModelFile | None], PreparedModel], draft: Path | None
) -> PreparedModel:
    """A draft changes no answer, so one that only came with the model is left out if it cannot be used."""
    if draft is None:
        return with_draft(None)
    try:
        return with_draft(gguf.read(draft))
    except PunaError as error:
        reason = str(error)
    prepared = with_draft(None)  # If the fault was the model's own, this raises it.
    log.warning("the model runs without the draft that came with it: %s", reason)
    return replace(prepared, plan=replace(prepared.plan, left_out=("draft",)))


def portable(source: S, settings: dict[str, Any]) -> tuple[S, dict[str, Any], list[Path]]:
    """A model and keywords of `load` that mean the same on another machine, and the files that it must have."""
    draft = settings.get("draft")
    projector = settings.get("projector")
    named = {
        "draft": draft and _resolve(draft).path.absolute(),
        "projector": projector and Path(os.path.expanduser(projector)).absolute(),
    }
    own = {name: str(path) for name, path in named.items() if path}
    adapters = located(settings.get("adapters"), source)
    source = replace(
        source,
        path=source.path.absolute(),
        draft=source.draft.absolute() if source.draft and source.draft.exists() else None,
        adapters=[path.absolute() for path in source.adapters],
        projectors=[path.absolute() for path in source.projectors],
    )
    paths = [*gguf.read(source.path).paths, *source.projectors, source.draft, *map(Path, own.values())]
    paths += [*source.adapters, *(Path(adapter.path) for adapter in adapters)]
    return source, settings | own | {"adapters": adapters}, list(filter(None, paths))


@contextmanager
def _without_collection() -> Iterator[None]:
    """Loading makes many objects that last, and searching them for garbage takes a tenth of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@checking_arguments
@_without_collection()
def load(
    name: Name | ModelSource,
    *,
    threads: int | None = None,
    context: int | None = None,
    memory: int | None = None,
    device: str = "auto",
    gpu_memory: int | None = None,
    speculate: bool = True,
    draft: Name | None = None,
    adapters: Adapters = None,
    kv_type: str = "f16",
    chat_template: Name | None = None,
    projector: Name | None = None,
    image_tokens: int | None = None,
    cluster: str | None = None,
    replicas: int | None = None,
    stages: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """Load a GGUF file, a Hugging Face folder or a named model, downloading and converting it once if need be.

    `threads` defaults to the usable physical cores, `context` to what the model was trained on, and `memory`, in
    bytes, to what is available. `draft` names a small model of the same vocabulary to guess ahead. `chat_template` is
    used instead of the model's: a name such as "chatml", a path, or Jinja source. `projector` is the mmproj file, if it
    is not beside the model's, and `image_tokens` the most that an image may take. `progress` is called with bytes done
    and their total while downloading or converting. `adapters` are LoRA adapters and control vectors, as paths or
    `Adapter`s. docs/gpu.md has `device` and `gpu_memory`, and docs/cluster.md
    has `cluster`, `replicas` and `stages`.
    """
    template = None
    if chat_template is not None:
        from puna.chat.named import template_source

        template = template_source(chat_template)
    source = _resolve(name, progress)
    settings: dict[str, Any] = {"threads": threads, "context": context, "memory": memory, "device": device}
    settings |= {"speculate": speculate, "draft": draft, "kv_type": kv_type, "gpu_memory": gpu_memory}
    settings |= {"projector": projector, "image_tokens": image_tokens}
    settings["adapters"] = stored_with(source) + located(adapters, name, progress)
    if cluster is not None:
        return _on_cluster(source, settings, {"cluster": cluster, "replicas": replicas, "stages": stages}, template)
    if replicas is not None or stages is not None:
        raise RequestError("replicas and stages need a cluster; give its address, or local")
    prepared = _prepare(source, progress=progress, **settings)
    defaults = stored.defaults(source, prepared.file.metadata)
    adapter_set = AdapterSet(settings["adapters"], prepared.adapters)
    sentences = stored.sentences(source, prepared.file, prepared.models[0], context)
    with _prompts(source, prepared, template) as prompts:
        scheduler = load_scheduler(prepared)
    engine = start(prepared, scheduler, prompts.tokenizer)
    return Model(Runtime(engine, prompts, prepared.plan, defaults, adapter_set, prepared.paths, sentences))


@contextmanager
def _prompts(source: ModelSource, prepared: PreparedModel, chat_template: str | None) -> Iterator[Prompts]:
    """They are for use after the block, during which the tokenizer compiles and the template's process starts."""
    metadata = prepared.file.metadata
    template = chat_template or stored.template(source, metadata)
    tokenizer = text.Tokenizer(metadata, compiled=False)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(tokenizer.compile)
        prompts = Prompts(prepared.models[0], tokenizer, prepared.plan.context, template, stored.opening(source))
        prompts.warm_up()
        yield prompts
        compiling.result()


def _on_cluster(
    source: ModelSource, settings: dict[str, Any], spread: dict[str, Any], chat_template: str | None
) -> Model:
    """Templates, tokenizing and the parsing of replies stay in this process."""
    from puna.cluster import loading

    source, settings, paths = portable(source, settings)
    prepared, starting = loading.prepare(partial(_prepare, source, progress=None, **settings), paths, spread)
    with _prompts(source, prepared, chat_template) as prompts:
        defaults = stored.defaults(source, prepared.file.metadata)
        adapter_set = AdapterSet(settings["adapters"], prepared.adapters)
        sentences = stored.sentences(source, prepared.file, prepared.models[0], settings["context"])
    return Model(Runtime(starting(), prompts, prepared.plan, defaults, adapter_set, prepared.paths, sentences))


@checking_arguments
def fit(
    name: Name | ModelSource,
    *,
    context: int | None = None,
    memory: int | None = None,
    device: str = "auto",
    gpu_memory: int | None = None,
    draft: Name | None = None,
    adapters: Adapters = None,
    kv_type: str = "f16",
    projector: Name | None = None,
    image_tokens: int | None = None,
    progress: Progress | None = None,
) -> Plan:
    """The memory plan that `load` would follow. No weights are loaded."""
    settings = {"context": context, "memory": memory, "kv_type": kv_type, "image_tokens": image_tokens}
    settings |= {"device": device, "gpu_memory": gpu_memory}
    source = _resolve(name, progress)
    listed = stored_with(source) + located(adapters, name, progress)
    return _prepare(source, draft, projector, listed, progress, **settings).plan


@checking_arguments
def load_tokenizer(name: Name) -> text.Tokenizer:
    """A model's tokenizer alone. No weights are read."""
    return text.load_tokenizer(_resolve(name).path)
