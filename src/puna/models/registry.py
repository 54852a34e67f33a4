"""Finds the family files, which register themselves when imported."""

import importlib
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from puna.errors import UnsupportedError
from puna.models import drafts, families
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import Translation
from puna.nn import Batch, Config, Value, Weights
from puna.nn.drafting import DraftOutputs, DraftTarget

Forward = Callable[[Weights, Config, Batch], Value]
DraftForward = Callable[[Weights, Config, Batch, DraftTarget], DraftOutputs]
Rewrite = Callable[[Checkpoint], None]
Translate = Callable[[Translation], None]


class Converter(NamedTuple):
    """How one Hugging Face model class becomes a GGUF architecture."""

    architecture: str
    rewrite: Rewrite


_REMEDY = "upgrade puna, or choose a family in its docs/families.md, such as llama"

_families: dict[str, Forward] = {}
_drafts: dict[str, DraftForward] = {}
_converters: dict[str, Converter] = {}
_translators: dict[str, Translate] = {}


def family(architecture: str) -> Callable[[Forward], Forward]:
    """Register the forward function of a GGUF architecture."""

    def register(forward: Forward) -> Forward:
        _families[architecture] = forward
        return forward

    return register


def draft_family(architecture: str) -> Callable[[DraftForward], DraftForward]:
    """Register the forward function of a draft that runs only beside the model that it was trained for."""

    def register(forward: DraftForward) -> DraftForward:
        _drafts[architecture] = forward
        return forward

    return register


def converts(architecture: str, *classes: str) -> Callable[[Rewrite], Rewrite]:
    """Register a function that rewrites checkpoints of these Hugging Face classes as a GGUF architecture."""

    def register(rewrite: Rewrite) -> Rewrite:
        _converters.update(dict.fromkeys(classes, Converter(architecture, rewrite)))
        return rewrite

    return register


def from_ollama(*architectures: str) -> Callable[[Translate], Translate]:
    """Register a function that gives llama.cpp's names to Ollama's files of these architectures.

    It sees every file that states one of them, so it must leave those of other converters as they are.
    """

    def register(translate: Translate) -> Translate:
        _translators.update(dict.fromkeys(architectures, translate))
        return translate

    return register


def import_families(package: ModuleType = families) -> None:
    """Import every file of a package, so that a new family needs no edit elsewhere."""
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


def forward(architecture: str) -> Forward:
    import_families()
    if architecture not in _families and draft_forward(architecture):
        raise UnsupportedError(
            f"a model of the kind {architecture} only drafts for another; give it as that one's draft"
        )
    if architecture not in _families:
        raise UnsupportedError(f"unknown architecture {architecture[:80]!r}; {_REMEDY}")
    return _families[architecture]


def draft_forward(architecture: str) -> DraftForward | None:
    import_families(drafts)
    return _drafts.get(architecture)


def translator(architecture: str) -> Translate | None:
    import_families()
    return _translators.get(architecture)


def converter(model_class: str) -> Converter:
    """The converter of a class named under `architectures` in a config.json."""
    import_families()
    import_families(drafts)
    if model_class not in _converters:
        raise UnsupportedError(f"cannot convert {model_class[:80]!r} models; {_REMEDY}")
    return _converters[model_class]
