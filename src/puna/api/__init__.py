"""The public Python interface."""

from puna.api.loading import fit, load, load_tokenizer
from puna.api.model import Model
from puna.api.replies import Reply
from puna.engine.budget import Plan
from puna.engine.messages import Logprob, Piece, Usage
from puna.text import Tokenizer

__all__ = ["Logprob", "Model", "Piece", "Plan", "Reply", "Tokenizer", "Usage", "fit", "load", "load_tokenizer"]
