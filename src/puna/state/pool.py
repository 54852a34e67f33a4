"""A pool of equal pages of memory, counted by reference."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from puna.graph.storage import HostStorage, PageStorage
from puna.system import Sparse

_KEPT_FREE = 32  # one part in this many of a pool stays in memory when free, since touching new memory is slow


class PagePool:
    """It has addresses for a whole budget, but takes memory only for the pages in use."""

    def __init__(self, page_bytes: int, budget: int, most: int | None = None) -> None:
        fitting = max(1, budget // max(1, page_bytes))
        self.page_bytes = page_bytes
        self.count = min(fitting, most or fitting)
        self._reserved = Sparse(self.count * page_bytes)
        self.memory = self._reserved.bytes.reshape(self.count, page_bytes)
        self.storages: list[PageStorage] = []  # if back ends add any, the bytes are with those instead
        self.holders: Counter[int] = Counter()
        self._warm: list[int] = []
        self._cold: list[int] = []
        self._most_warm = self.count // _KEPT_FREE

    @property
    def used_bytes(self) -> int:
        return len(self.holders) * self.page_bytes

    @property
    def resident_bytes(self) -> int:
        """With the free pages that stay in memory."""
        return self.used_bytes + len(self._warm) * self.page_bytes

    def take(self) -> int:
        free = self._warm or self._cold
        page = free[-1] if free else len(self.holders)
        assert page < self.count
        self._reserved.claim(page * self.page_bytes, (page + 1) * self.page_bytes)  # may fail, so comes first
        del free[-1:]
        self.holders[page] = 1
        return page

    def share(self, page: int) -> int:
        self.holders[page] += 1
        return page

    def copy(self, to: int, source: int) -> None:
        for storage in self._storages():
            storage.copy(to, source)

    def read(self, page: int) -> NDArray[np.uint8]:
        """A copy."""
        data = np.zeros(self.page_bytes, np.uint8)
        for storage in self._storages():
            data[storage.span] = storage.read(page)
        return data

    def write(self, page: int, data: NDArray[np.uint8]) -> None:
        for storage in self._storages():
            storage.write(page, data[storage.span])

    def _storages(self) -> list[PageStorage]:
        return self.storages or [HostStorage(self.memory, slice(None))]

    def drop(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        if len(self._warm) <= self._most_warm:
            self._warm.append(page)
        else:
            self._give_back(page)

    def resize(self, share: float) -> None:
        """Keep free pages in memory as a pool of this share of its size would."""
        self._most_warm = int(share * self.count) // _KEPT_FREE
        while len(self._warm) > self._most_warm + 1:
            self._give_back(self._warm.pop())

    def _give_back(self, page: int) -> None:
        self._reserved.give_back(page * self.page_bytes, (page + 1) * self.page_bytes)
        self._cold.append(page)
