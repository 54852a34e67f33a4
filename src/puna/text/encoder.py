"""Plain text to token ids, through either major version of the tokenizers library."""

import re
from itertools import chain, islice, pairwise
from typing import Any

import msgspec

from puna.text.vocabulary import damaged

# The library's regular expressions give up on a run of about a million characters, so longer runs than this are cut.
# It is a multiple of 3 and of a high power of 2, which are the sizes in which vocabularies group repeats.
MAX_RUN = 3 << 15

_RUN = re.compile(r"\s++|\S++")
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{MAX_RUN},}}|(?<!\S)\S{{{MAX_RUN},}}")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Encoder:
    """Has no state that changes, so threads can share it."""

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
        chunked = [_chunks(well_formed(text)) for text in texts]
        encodings = iter(self._encode(list(chain.from_iterable(chunked))))
        return [[token for encoding in islice(encodings, len(chunks)) for token in encoding.ids] for chunks in chunked]


def well_formed(text: str) -> str:
    """A lone surrogate counts as U+FFFD."""
    return _SURROGATE.sub("\ufffd", text)


def _chunks(text: str) -> list[str]:
    half = MAX_RUN // 2  # a long run covers a whole such block, and searching for one takes as long as tokenizing
    if not any(_RUN.fullmatch(text, start, start + half) for start in range(0, len(text) - half, half)):
        return [text]
    cuts = [cut for run in _LONG_RUN.finditer(text) for cut in range(run.start() + MAX_RUN, run.end(), MAX_RUN)]
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
