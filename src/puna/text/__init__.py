"""Tokenizers, streaming detokenization, and grammars for constrained decoding."""

from typing import TYPE_CHECKING

from puna.lazy import exports

if TYPE_CHECKING:
    from puna.text.stream import TextStream
    from puna.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]

__getattr__ = exports(__name__, stream=["TextStream"], tokenizer=["Tokenizer"])
