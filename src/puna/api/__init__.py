"""The public Python interface."""

from puna.api.adapters import Adapter
from puna.api.loading import fit, load, load_tokenizer
from puna.api.model import Model
from puna.api.replies import Reply
from puna.engine.memory_plan import Plan
from puna.results import Logprob, Piece, Usage
from puna.text import Tokenizer
from puna.tool_calls import ToolCall, ToolCallDelta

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
