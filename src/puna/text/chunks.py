"""Cuts a long text into chunks that give the same tokens as the whole.

The tokenizers library takes over a hundred bytes of memory for each byte that it is given at once. Where a text may be
cut depends on the vocabulary, so each cut is tried out: the text before it must tokenize the same with and without the
text after it. The next chunk is then tokenized with that text before it, so that it is not treated as the start of a
text.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

CHUNK_LENGTH = 1 << 15  # characters, after which a cut is looked for
# The library's regular expressions give up on a run of about a million characters, so longer runs than this are cut.
# It is a multiple of 3 and of a high power of 2, which are the sizes in which vocabularies group repeats.
MAX_RUN = 3 << 15

_OVERLAP = 256
_TRIES = 64
_RUN = re.compile(r"\s++|\S++")

Encode = Callable[[list[str]], list[list[int]]]


class TextChunk(NamedTuple):
    text: str
    repeated: int = 0  # how many of its first tokens belong to the previous chunk


def text_chunks(text: str, encode: Encode) -> Iterator[TextChunk]:
    start = 0
    overlap = TextChunk("")
    while start < len(text):
        end, following = _cut(text, start, encode) if len(text) - start > CHUNK_LENGTH else (len(text), overlap)
        yield TextChunk(overlap.text + text[start:end], overlap.repeated)
        start = end
        overlap = following


def _cut(text: str, start: int, encode: Encode) -> tuple[int, TextChunk]:
    """The end of the chunk that begins at `start`, and the overlap with which the next one begins."""
    head = text[start : start + CHUNK_LENGTH]
    last_run = len(head) - len(head.rstrip()) or len(head.rsplit(maxsplit=1)[-1])
    end = start + CHUNK_LENGTH - last_run
    for _ in range(_TRIES):
        run = _RUN.match(text, end, end + MAX_RUN + 1)
        assert run
        if run.end() - end > MAX_RUN:
            return end + MAX_RUN, TextChunk("")
        end = run.end()
        if end == len(text) or end - start > 2 * MAX_RUN:
            break
        before = text[max(start, min(run.start(), end - _OVERLAP)) : end]
        alone, together = encode([before, before + text[end : end + _OVERLAP]])
        if alone and together[: len(alone)] == alone:
            return end, TextChunk(before, len(alone))
    return end, TextChunk("")
