"""Finds the files of the vision families, which register themselves when imported."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from puna.errors import UnsupportedError
from puna.models import vision
from puna.models.registry import Rewrite, Translate, import_families
from puna.nn.vision import VisionEncoder

Family = TypeVar("Family", bound=type[VisionEncoder])


class ProjectorConverter(NamedTuple):
    kind: str
    rewrite: Rewrite


class Translator(NamedTuple):
    kind: str
    translate: Translate


_families: dict[str, type[VisionEncoder]] = {}
_converters: dict[str, ProjectorConverter] = {}
_translators: dict[str, Translator] = {}


def projector(kind: str) -> Callable[[Family], Family]:
    """Register the encoder of the files that have this `clip.projector_type`."""

    def register(family: Family) -> Family:
        _families[kind] = family
        return family

    return register


def converts_projector(kind: str, *classes: str) -> Callable[[Rewrite], Rewrite]:
    """Register a function that rewrites whole checkpoints of these Hugging Face classes as a projector."""

    def register(rewrite: Rewrite) -> Rewrite:
        _converters.update(dict.fromkeys(classes, ProjectorConverter(kind, rewrite)))
        return rewrite

    return register


def from_ollama(kind: str, *architectures: str) -> Callable[[Translate], Translate]:
    """Register a function that gives llama.cpp's names to the encoder within Ollama's files of these architectures."""

    def register(translate: Translate) -> Translate:
        _translators.update(dict.fromkeys(architectures, Translator(kind, translate)))
        return translate

    return register


def family(kind: str) -> type[VisionEncoder]:
    import_families(vision)
    if kind not in _families:
        raise UnsupportedError(f"its projector is of the kind {kind[:80]!r}; puna runs {', '.join(sorted(_families))}")
    return _families[kind]


def converter(model_class: str) -> ProjectorConverter | None:
    import_families(vision)
    return _converters.get(model_class)


def translator(architecture: str) -> Translator | None:
    import_families(vision)
    return _translators.get(architecture)
