"""The public Python interface."""

from puna.api.adapters import Adapter
from puna.api.loading import fit, load, load_tokenizer
from puna.api.model import Model
from puna.api.replies import Reply
from puna.calls import ToolCall, ToolCallDelta
from puna.engine.memory_plan import Plan
from puna.engine.messages import Logprob, Piece, Usage
from puna.text import Tokenizer

__all__ = [
    "Adapter",
    "Logprob",
    "Model",
    "Piece",
    "Plan",
    "Reply",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "fit",
    "load",
    "load_tokenizer",
]
