"""Assign each temporary buffer an offset in one arena, reusing the space of buffers that are no longer live."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    size: int
    first: int  # the first and last moments at which the buffer is used
    last: int


def plan(lives: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """The offset of each buffer, and the size of the arena."""
    offsets: dict[Key, int] = {}
    taken: list[tuple[int, Lifetime]] = []
    for key, life in sorted(lives.items(), key=lambda item: (item[1].first, -item[1].size)):
        taken = sorted(entry for entry in taken if entry[1].last >= life.first)
        offset = 0
        for start, other in taken:
            if offset + life.size <= start:
                break
            offset = start + other.size
        offsets[key] = offset
        taken.append((offset, life))
    return offsets, max((offsets[key] + life.size for key, life in lives.items()), default=0)
