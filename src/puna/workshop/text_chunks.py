"""Cuts a long text into the chunks that a model is measured on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from puna.errors import RequestError
from puna.text import Tokenizer

_PIECE = 1 << 16  # characters tokenized at a time, since the library needs a hundred bytes for each
_MARGIN = 256  # characters on each side of a cut that may affect the tokens there
_TRIES = 32


@dataclass(frozen=True)
class Chunks:
    """A row of tokens for each chunk. The logits from index `first` on are scored, but for the last token's."""

    tokens: NDArray[np.int32]
    first: int

    @property
    def context(self) -> int:
        return self.tokens.shape[1]

    @property
    def scored(self) -> int:
        """Tokens in each chunk."""
        return self.context - 1 - self.first


def cut(tokens: NDArray[np.int32], context: int, stride: int | None, limit: int | None) -> Chunks:
    """With no `stride`, as llama.cpp cuts: chunks do not overlap, and the first half of each is only context."""
    if stride is not None and stride >= context:
        raise RequestError(f"the stride must be less than the context, {context}")
    if len(tokens) < context:
        raise RequestError(f"the text has {len(tokens)} tokens, too few for a chunk of {context}; lower the context")
    rows = sliding_window_view(tokens, context)[:: stride or context][:limit]
    return Chunks(rows, context // 2 if stride is None else context - 1 - stride)


def tokenized(tokenizer: Tokenizer, text: str, enough: float = math.inf) -> NDArray[np.int32]:
    """The model's opening token and the text's, which spells no control token. It may stop once there are `enough`."""
    parts = [np.array(tokenizer.opening, np.int32)]
    for ids in _pieces(tokenizer, text):
        parts.append(np.array(ids, np.int32))
        if (enough := enough - len(ids)) <= 0:
            break
    return np.concatenate(parts)


def _pieces(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """Each piece is read after the end of the one before, so that it is not taken for the start of a text."""
    start = known = 0
    for place in range(_PIECE, len(text) - _MARGIN - _TRIES, _PIECE):
        for end in range(place, place + _TRIES):
            before, across = tokenizer.tokenize_many([text[end - _MARGIN : end], text[end - _MARGIN : end + _MARGIN]])
            if across[: len(before)] == before:
                yield tokenizer.tokenize(text[start:end])[known:]
                start = end - _MARGIN
                known = len(before)
                break
    yield tokenizer.tokenize(text[start:])[known:]
