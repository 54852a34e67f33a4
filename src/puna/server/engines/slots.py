"""llama-server's slots. The cache is shared, so here a slot is only a name for the tokens of its last request."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from puna.server.engines.messages import SLOTS


class Slots:
    def __init__(self) -> None:
        self.tokens: dict[int, list[int]] = {}
        self._users = Counter[int]()

    @property
    def busy(self) -> list[int]:
        return [slot for slot in range(SLOTS) if self._users[slot]]

    @contextmanager
    def hold(self, slot: int | None) -> Iterator[int]:
        """The slot that is asked for, or else the first of the least used."""
        slot = min(range(SLOTS), key=self._users.__getitem__) if slot is None else slot
        self._users[slot] += 1
        try:
            yield slot
        finally:
            self._users[slot] -= 1
