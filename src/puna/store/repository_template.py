"""The chat template that a Hugging Face repository keeps beside a GGUF file that has none."""

import logging
from collections.abc import Container
from pathlib import Path

from puna.errors import ModelFileError

log = logging.getLogger(__name__)

_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


def needed_files(weights: Path, files: Container[str]) -> list[str]:
    """Those of a repository's files that may hold a template, unless the weights have their own."""
    from puna import gguf  # which imports NumPy, and `puna list` needs neither

    found = [file for file in _FILES if file in files]
    return found if found and "tokenizer.chat_template" not in gguf.read_metadata(weights) else []


def read(folder: Path) -> str:
    """The template in a stored model's form, or "".

    A damaged one is only a warning, since the weights are still usable.
    """
    from puna.chat.renderers import JINJA_MARK
    from puna.models.settings import JsonConfig
    from puna.workshop.convert.vocabulary import chat_templates

    try:
        found = chat_templates(JsonConfig.read(folder / "tokenizer_config.json", optional=True))
    except ModelFileError as error:
        log.warning("the repository's chat template is left out: %s", error)
        return ""
    source = found.get("tokenizer.chat_template", "")
    return source and JINJA_MARK + source
