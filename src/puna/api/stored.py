"""Makes what a stored model states take effect. What the caller states wins."""

import logging
from typing import Any

from puna.engine.options import Options, checked, stated_defaults
from puna.errors import ModelFileError, RequestError
from puna.gguf import Metadata
from puna.store import Source, parameters

log = logging.getLogger(__name__)


def settings(source: Source, metadata: Metadata, given: dict[str, Any]) -> dict[str, Any]:
    stated = parameters.settings(source.parameters)
    if "context" in stated:  # Ollama's models may state more than they were trained on
        trained = metadata.integer(f"{metadata.text('general.architecture')}.context_length", stated["context"])
        stated["context"] = min(stated["context"], trained)
    speculation = {} if stated.pop("speculate", True) else {"speculate": False}
    return given | {name: value for name, value in stated.items() if given.get(name) in (None, "auto")} | speculation


def defaults(source: Source, metadata: Metadata) -> dict[str, Any]:
    try:
        stated = parameters.options(source.parameters)
        checked(stated, Options, "parameter")
    except RequestError as error:
        raise ModelFileError(f"the model's parameters are damaged: {error}") from error
    return stated_defaults(metadata) | stated


def template(source: Source, metadata: Metadata) -> str | None:
    if not (source.template or source.renderer or source.parser):
        return None

    from puna.chat.renderers import stored_template

    found = stored_template(source.template, source.renderer, source.parser, metadata)
    if source.renderer and not found:
        log.warning("puna lacks the model's renderer, %r, so chatting needs a chat_template", source.renderer[:80])
    return found or None


def opening(source: Source) -> list[dict[str, Any]]:
    """The messages with which every conversation begins."""
    return [{"role": "system", "content": source.system}] * bool(source.system) + source.messages
