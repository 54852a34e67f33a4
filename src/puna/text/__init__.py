"""Text to tokens and back."""

from puna.text.stream import TextStream
from puna.text.tokenizer import Tokenizer, load_tokenizer

__all__ = ["TextStream", "Tokenizer", "load_tokenizer"]
