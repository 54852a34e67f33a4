"""Makes what a stored model states take effect. What the caller states wins."""

import logging
from dataclasses import replace
from typing import Any

from puna.errors import ModelFileError, RequestError
from puna.gguf import Metadata, ModelFile
from puna.models.sentence_settings import SentenceSettings, published_length
from puna.models.trace import TracedModel
from puna.nn import Config, Task
from puna.options.generation import EngineKeywords, Options
from puna.options.table import by_alias, renamed
from puna.store import ModelSource, parameters
from puna.validation import checked

log = logging.getLogger(__name__)

# A model that names a renderer was trained to chat, so continuing the bare text would only give nonsense.
_NO_RENDERER = "{{ raise_exception('puna lacks the renderer that the model names; give it a chat_template') }}"


def settings(source: ModelSource, metadata: Metadata, given: dict[str, Any]) -> dict[str, Any]:
    stated = parameters.settings(source.parameters)
    if "context" in stated and given.get("context") is None:
        from puna.store.weights import held_context

        stated["context"] = held_context(stated["context"], metadata)
    speculation = {} if stated.pop("speculate", True) else {"speculate": False}
    return given | {name: value for name, value in stated.items() if given.get(name) in (None, "auto")} | speculation


def sentences(source: ModelSource, file: ModelFile, model: TracedModel, context: int | None) -> SentenceSettings:
    """How texts to embed or rank are prepared. A `context` that was asked for takes the place of the length limit."""
    if model.task is Task.GENERATE:
        return SentenceSettings()
    found = SentenceSettings.from_config(model.config)
    found = replace(found, max_seq_length=found.max_seq_length or published_length(file))
    stated = parameters.typed("num_ctx", source.parameters.get("num_ctx") or 0)
    if context is None and 0 < stated <= model.config.context:  # one that the model cannot hold was not chosen for it
        context = stated
    if found.max_seq_length is None and _lost_its_settings(model.config):
        found = _recovered(source, model, quiet=context is not None) or found
    if context is None:
        return found
    if context > (found.max_seq_length or context):
        log.info("the context of %d is above the model's max_seq_length of %d", context, found.max_seq_length)
    return replace(found, max_seq_length=None)


def _lost_its_settings(config: Config) -> bool:
    """Whether puna 0.1.0 converted it. llama.cpp's and Ollama's converters state a model's size, and puna does not."""
    metadata = config.metadata
    from_others = "general.size_label" in metadata or "general.parameter_count" in metadata
    return "general.type" in metadata and config.key("pooling_type") in metadata and not from_others


def _recovered(source: ModelSource, model: TracedModel, quiet: bool) -> SentenceSettings | None:
    from puna.store.sentence_files import sentence_files

    name = model.config.metadata.text("general.name", "")
    if folder := sentence_files(source.path, name):
        return SentenceSettings.from_folder(folder)
    if model.task is Task.EMBED and not quiet:
        log.warning(
            "%s was converted without its max_seq_length and prompts, so long texts may get wrong vectors;"
            " pull, create or convert it again",
            name[:80] or source.path.name,
        )
    return None


def defaults(source: ModelSource, metadata: Metadata) -> dict[str, Any]:
    try:
        stated = parameters.options(source.parameters)
        checked(stated, Options, "parameter")
    except RequestError as error:
        raise ModelFileError(f"the model's parameters are damaged: {error}") from error
    return _gguf_defaults(metadata) | stated


def _gguf_defaults(metadata: Metadata) -> dict[str, Any]:
    values = {alias: metadata.get(f"general.sampling.{alias}") for alias in by_alias(EngineKeywords, "gguf")}
    stated = renamed(EngineKeywords, "gguf", values)
    try:
        checked(stated, Options, "option")
    except RequestError as error:
        raise ModelFileError(f"the model's sampling defaults are damaged: {error}") from error
    return stated


def template(source: ModelSource, metadata: Metadata) -> str | None:
    if not (source.template or source.renderer or source.parser):
        return None

    from puna.chat.renderers import RENDERERS, stored_template

    found = stored_template(source.template, source.renderer, source.parser, metadata)
    own = metadata.text("tokenizer.chat_template", "")
    if own or not source.renderer or source.renderer in RENDERERS:
        return found or None
    outcome = "its prompts are approximate, above all with tools" if found else "chatting needs a chat_template"
    log.warning("puna lacks the model's renderer, %r, so %s", source.renderer[:80], outcome)
    return found or _NO_RENDERER


def opening(source: ModelSource) -> list[dict[str, Any]]:
    """The messages with which every conversation begins."""
    return [{"role": "system", "content": source.system}] * bool(source.system) + source.messages
