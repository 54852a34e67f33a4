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
    from puna.api.workshop.editing import edit, merge, show, split
    from puna.api.workshop.evaluating import Evaluation, evaluate
    from puna.api.workshop.fusing import fuse
    from puna.api.workshop.importance import imatrix
    from puna.api.workshop.measuring import Perplexity, perplexity
    from puna.api.workshop.quantizing import Quantization, quantize
    from puna.api.workshop.steering import control_vector
    from puna.tools.converting.model import convert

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
    "puna.api.workshop.editing": ["edit", "merge", "show", "split"],
    "puna.api.workshop.evaluating": ["Evaluation", "evaluate"],
    "puna.api.workshop.fusing": ["fuse"],
    "puna.api.workshop.importance": ["imatrix"],
    "puna.api.workshop.steering": ["control_vector"],
    "puna.api.workshop.measuring": ["Perplexity", "perplexity"],
    "puna.api.workshop.quantizing": ["Quantization", "quantize"],
    "puna.tools.converting.model": ["convert"],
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
