"""A local language-model engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from puna import sources
from puna.errors import (
    ContextError,
    DeviceError,
    ModelFileError,
    ModelNotFoundError,
    PunaError,
    RequestError,
    ResourceError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from puna.api import (
        Adapter,
        Logprob,
        Model,
        Piece,
        Plan,
        Reply,
        Tokenizer,
        ToolCall,
        ToolCallDelta,
        Usage,
        fit,
        load,
        load_tokenizer,
    )
    from puna.workshop.control_vector import control_vector
    from puna.workshop.convert.api import convert
    from puna.workshop.edit import edit, merge, show, split
    from puna.workshop.evaluate.api import Evaluation, evaluate
    from puna.workshop.fuse import fuse
    from puna.workshop.imatrix import imatrix
    from puna.workshop.perplexity.api import Perplexity, perplexity
    from puna.workshop.quantize.api import quantize
    from puna.workshop.quantize.quantizer import Quantization

__version__ = "0.1.0"
__all__ = [
    "Adapter",
    "ContextError",
    "DeviceError",
    "Evaluation",
    "Logprob",
    "Model",
    "ModelFileError",
    "ModelNotFoundError",
    "Perplexity",
    "Piece",
    "Plan",
    "PunaError",
    "Quantization",
    "Reply",
    "RequestError",
    "ResourceError",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
    "UnsupportedError",
    "Usage",
    "control_vector",
    "convert",
    "edit",
    "evaluate",
    "fit",
    "fuse",
    "imatrix",
    "load",
    "load_tokenizer",
    "merge",
    "perplexity",
    "quantize",
    "show",
    "split",
]

# The workshop's names, by the module that defines them. All others are in puna.api.
_WORKSHOP = {
    "puna.workshop.edit": ["edit", "merge", "show", "split"],
    "puna.workshop.evaluate.api": ["Evaluation", "evaluate"],
    "puna.workshop.fuse": ["fuse"],
    "puna.workshop.imatrix": ["imatrix"],
    "puna.workshop.control_vector": ["control_vector"],
    "puna.workshop.perplexity.api": ["Perplexity", "perplexity"],
    "puna.workshop.quantize.api": ["quantize"],
    "puna.workshop.quantize.quantizer": ["Quantization"],
    "puna.workshop.convert.api": ["convert"],
}

sources.pin()


def __getattr__(name: str) -> Any:
    """The engine is imported on first use, so that the command line starts quickly."""
    if name == "compat":
        return import_module("puna.compat")
    if name not in __all__:
        raise AttributeError(f"module 'puna' has no attribute {name!r}")
    module = next((module for module, names in _WORKSHOP.items() if name in names), "puna.api")
    return getattr(import_module(module), name)
