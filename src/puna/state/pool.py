"""Equal pieces of memory, counted by reference."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from puna.graph.storage import HostStorage, PageStorage
from puna.system import Sparse

_KEPT_FREE = 32  # one part in this many of a pool stays in memory when free, since touching new memory is slow


class PagePool:
    """It has addresses for a whole budget, but takes memory only for the pieces in use."""

    def __init__(self, piece_bytes: int, budget: int, most: int | None = None) -> None:
        fitting = max(1, budget // max(1, piece_bytes))
        self.piece_bytes = piece_bytes
        self.count = min(fitting, most or fitting)
        self._reserved = Sparse(self.count * piece_bytes)
        self.memory = self._reserved.bytes.reshape(self.count, piece_bytes)
        self.storages: list[PageStorage] = []  # if back ends add any, the bytes are with those instead
        self.holders: Counter[int] = Counter()
        self._warm: list[int] = []
        self._cold: list[int] = []
        self._most_warm = self.count // _KEPT_FREE

    @property
    def used_bytes(self) -> int:
        return len(self.holders) * self.piece_bytes

    def take(self) -> int:
        free = self._warm or self._cold
        piece = free[-1] if free else len(self.holders)
        assert piece < self.count
        self._reserved.claim(piece * self.piece_bytes, (piece + 1) * self.piece_bytes)  # may fail, so comes first
        del free[-1:]
        self.holders[piece] = 1
        return piece

    def share(self, piece: int) -> int:
        self.holders[piece] += 1
        return piece

    def copy(self, to: int, source: int) -> None:
        for storage in self._storages():
            storage.copy(to, source)

    def read(self, piece: int) -> NDArray[np.uint8]:
        """A copy."""
        data = np.zeros(self.piece_bytes, np.uint8)
        for storage in self._storages():
            data[storage.span] = storage.read(piece)
        return data

    def write(self, piece: int, data: NDArray[np.uint8]) -> None:
        for storage in self._storages():
            storage.write(piece, data[storage.span])

    def _storages(self) -> list[PageStorage]:
        return self.storages or [HostStorage(self.memory, slice(None))]

    def drop(self, piece: int) -> None:
        self.holders[piece] -= 1
        if self.holders[piece]:
            return
        del self.holders[piece]
        if len(self._warm) <= self._most_warm:
            self._warm.append(piece)
        else:
            self._give_back(piece)

    def resize(self, share: float) -> None:
        """Keep free pieces in memory as a pool of this share of its size would."""
        self._most_warm = int(share * self.count) // _KEPT_FREE
        while len(self._warm) > self._most_warm + 1:
            self._give_back(self._warm.pop())

    def _give_back(self, piece: int) -> None:
        self._reserved.give_back(piece * self.piece_bytes, (piece + 1) * self.piece_bytes)
        self._cold.append(piece)
