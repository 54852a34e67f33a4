"""Fits what is embedded or ranked into the model's length limit, and reports what was cut."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from puna.errors import ContextError

Result = TypeVar("Result", NDArray[np.float32], list[NDArray[np.float32]])


@dataclass
class Truncation:
    """The limit on each text of one call, and the counts of the texts that have been fitted to it so far."""

    limit: int
    allowed: bool
    tokens: int = 0
    dropped: dict[int, int] = field(default_factory=dict)  # tokens, by the index of each text that was cut

    def check(self, length: int, what: str) -> None:
        if length > self.limit and not self.allowed:
            raise ContextError(
                f"{what} has {length} tokens, but the context holds {self.limit}; shorten it, or ask to truncate it",
                length,
                self.limit,
            )

    def count(self, index: int, whole: int, kept: int) -> None:
        self.tokens += kept
        if kept < whole:
            self.dropped[index] = whole - kept


def without_end(ids: list[int], length: int, closing: int) -> list[int]:
    """So many of the tokens: the first ones, and the last `closing`."""
    kept = min(length, closing)
    return ids[: length - kept] + ids[len(ids) - kept :] if len(ids) > length else ids


def require_room(fixed: int, length: int, what: str) -> None:
    """`fixed` tokens cannot be cut, and a text of which nothing is left has no meaning."""
    if fixed >= length:
        raise ContextError(
            f"{what} cannot be truncated to {length} tokens, since {fixed} of them would go to its prompt, query,"
            " images or special tokens; shorten those",
            fixed + 1,
            length,
        )


def longest_first(query: int, document: int, room: int) -> tuple[int, int]:
    """The lengths that transformers leaves a pair: the longer text is cut first, and then both alike."""
    if query + document <= room:
        return query, document
    shorter = min(query, document, room // 2)
    return (room - shorter, shorter) if query > document else (shorter, room - shorter)


class Counts:
    """What a result of `embed` or `rerank` also has, if the call asked for `truncate` or `counts`."""

    tokens: int  # that the model read, in all
    truncated: dict[int, int]  # how many tokens were dropped, by the index of each text that was cut


class CountedList(Counts, list[NDArray[np.float32]]):
    pass


class CountedArray(Counts, np.ndarray[Any, np.dtype[np.float32]]):
    """The counts are those of the whole call, so slices and the results of arithmetic are plain arrays."""

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return np.asarray(array)[()]

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def reported(result: Result, truncation: Truncation, counts: bool) -> Result:
    """Unless counts are wanted it stays a plain array, which some libraries insist on."""
    if not (truncation.allowed or counts):
        return result
    annotated = result.view(CountedArray) if isinstance(result, np.ndarray) else CountedList(result)
    annotated.tokens = truncation.tokens
    annotated.truncated = truncation.dropped
    return cast(Result, annotated)
