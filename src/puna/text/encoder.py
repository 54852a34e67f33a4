"""Plain text to token ids, through either major version of the tokenizers library."""

import re
from typing import Any

import msgspec

from puna.text.vocabulary import damaged

_SURROGATE = re.compile("[\ud800-\udfff]")


class TextEncoder:
    """Encodes with the tokenizers library. It is immutable, so threads can share it."""

    def __init__(self, description: dict[str, Any]) -> None:
        import tokenizers

        library: Any = tokenizers.Tokenizer
        try:
            loaded = library.from_str(msgspec.json.encode(description).decode())
            # Both release the GIL. The first is version 1's, and the second skips offsets as version 1 does.
            self._encode = loaded.compile().encode_batch if hasattr(loaded, "compile") else loaded.encode_batch_fast
        except Exception as error:  # the library raises nothing narrower
            raise damaged(repr(str(error)[:200])) from error

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text."""
        return [encoding.ids for encoding in self._encode(list(map(well_formed, texts)))]


def well_formed(text: str) -> str:
    """Replace each lone surrogate with U+FFFD."""
    return _SURROGATE.sub("\ufffd", text)
