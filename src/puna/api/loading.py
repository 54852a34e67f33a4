"""Finding, planning and loading models."""

import gc
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, Unpack

import msgspec

from puna import gguf, text
from puna.api import stored
from puna.api.adapters import Adapter, AdapterSet, located, opened, stored_with
from puna.api.images import find_projector, optional_projector
from puna.api.model import Model
from puna.api.prompts import Prompts
from puna.api.runtime import Runtime
from puna.engine.loading import load_scheduler, start
from puna.engine.memory_plan import Plan
from puna.engine.prepared_model import PreparedModel, prepare
from puna.errors import PunaError, RequestError
from puna.models.model_file import read_model, read_model_metadata
from puna.options.loading import ClusterKeywords, FitKeywords, LoadKeywords, Settings
from puna.options.table import documents, rows, struct_of
from puna.store import ModelSource, resolve
from puna.validation import check_optional_paths, checked, refuse_unknown

_KEPT_CONTEXT = 0.75  # a draft that was not asked for must leave this much of the context that fits in memory

log = logging.getLogger("puna")

Name = str | os.PathLike[str]
Progress = Callable[[int, int], None]
S = TypeVar("S", bound=ModelSource)


_AllSettings = struct_of(LoadKeywords)


def _checked_settings(given: Mapping[str, Any], table: type) -> dict[str, Any]:
    """Every keyword of `load`, with its default unless it is given. Only those of `table` may be."""
    known = rows(table)
    refuse_unknown(given, known, "setting")
    check_optional_paths(draft=given.get("draft"), projector=given.get("projector"))
    opaque = {name: value for name, value in given.items() if known[name].opaque}
    plain = {name: value for name, value in given.items() if name not in opaque and value is not None}
    if isinstance(plain.get("kv_type"), str):
        plain["kv_type"] = plain["kv_type"].lower()
    return msgspec.structs.asdict(checked(plain, _AllSettings, "setting")) | opaque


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
    file = read_model(source.path)
    settings = stored.settings(source, file.metadata, settings)
    chosen = checked(settings, Settings, "setting")
    if projector is None:
        image_encoder = optional_projector(file, source.projectors, chosen.image_tokens)
    else:
        image_encoder = find_projector(file, [Path(os.path.expanduser(projector))], chosen.image_tokens)
    files = list(map(opened, adapters))
    with_draft = partial(prepare, file, settings=chosen, projector=image_encoder, adapters=files)
    if draft is not None:
        return with_draft(read_model(_resolve(draft, progress).path))
    return _with_optional_draft(with_draft, source.draft if chosen.speculate else None)


def _with_optional_draft(
    with_draft: Callable[[gguf.ModelFile | None], PreparedModel], draft: Path | None
) -> PreparedModel:
    """A draft changes no answer, so one that only came with the model is left out if it cannot be used."""
    if draft is None:
        return with_draft(None)
    try:
        drafted = with_draft(read_model(draft))
        if drafted.plan.context == drafted.plan.wanted_context and not drafted.plan.mapped:
            return drafted
        prepared = with_draft(None)
        if not drafted.plan.mapped and drafted.plan.context >= _KEPT_CONTEXT * prepared.plan.context:
            return drafted
        reason = "there is too little memory for both"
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
    paths = [*read_model(source.path).paths, *source.projectors, source.draft, *map(Path, own.values())]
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


@documents(LoadKeywords)
@_without_collection()
def load(name: Name | ModelSource, *, progress: Progress | None = None, **keywords: Unpack[LoadKeywords]) -> Model:
    """Load a GGUF file, a Hugging Face folder or a named model, downloading and converting it once if need be.

    `progress` is called with the bytes done and their total while downloading or converting.
    """
    settings = _checked_settings(keywords, LoadKeywords)
    spread = {key: settings.pop(key) for key in rows(ClusterKeywords)}
    if (template := settings.pop("chat_template")) is not None:
        from puna.chat.named import template_source

        template = template_source(template)
    source = _resolve(name, progress)
    settings["adapters"] = stored_with(source) + located(settings["adapters"], name, progress)
    if spread["cluster"] is not None:
        return _on_cluster(source, settings, spread, template)
    if spread["replicas"] or spread["stages"]:
        raise RequestError("replicas and stages need a cluster; give its address, or local")
    prepared = _prepare(source, progress=progress, **settings)
    defaults = stored.defaults(source, prepared.file.metadata)
    adapter_set = AdapterSet(settings["adapters"], prepared.adapters)
    sentences = stored.sentences(source, prepared.file, prepared.models[0], settings["context"])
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


@documents(FitKeywords)
def fit(name: Name | ModelSource, *, progress: Progress | None = None, **keywords: Unpack[FitKeywords]) -> Plan:
    """The memory plan that `load` would follow. No weights are loaded."""
    settings = _checked_settings(keywords, FitKeywords)
    source = _resolve(name, progress)
    settings["adapters"] = stored_with(source) + located(settings["adapters"], name, progress)
    return _prepare(source, progress=progress, **settings).plan


def load_tokenizer(name: Name) -> text.Tokenizer:
    """A model's tokenizer alone. No weights are read."""
    return text.Tokenizer(read_model_metadata(_resolve(name).path))
