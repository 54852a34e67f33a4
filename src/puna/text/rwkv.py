"""RWKV's tokenizer: tokens are strings of bytes, and the longest that fits is taken, from left to right.

The tokenizers library has this rule only within words, in time that grows with the cube of their length.
"""

import re

from puna.text.encoder import well_formed
from puna.text.specials import SpecialFinder
from puna.text.vocabulary import TokenType, Vocabulary, damaged

_LONGEST = 256  # bytes in a token, twice the most in the published vocabulary
_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_LETTERS = {b"t": b"\t", b"n": b"\n", b"r": b"\r"}


def escape(token: bytes) -> str:
    """GGUF spells a token as Python does a bytes literal."""
    return repr(token)[2:-1]


def unescape(text: str) -> bytes:
    return _ESCAPE.sub(lambda m: bytes([int(m[1], 16)]) if m[1] else _LETTERS.get(m[2], m[2]), text.encode())


class LongestMatch:
    """A greedy longest-match encoder. It is immutable, so threads can share it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        # Latin-1 has a character for each byte.
        ids = {unescape(text).decode("latin-1"): token for text, token in vocabulary.of_kind(TokenType.NORMAL).items()}
        if not all(chr(byte) in ids for byte in range(256)) or max(map(len, ids)) > _LONGEST:
            raise damaged(f"it lacks a token for some byte, or has one of more than {_LONGEST} bytes")
        self._finder = SpecialFinder(ids)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text. Every byte is a token, so no text is left between them."""
        return [list(map(int, self._finder.split(well_formed(text).encode().decode("latin-1")))) for text in texts]
