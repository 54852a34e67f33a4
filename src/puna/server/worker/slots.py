"""llama-server's slots. The KV cache is shared, so here a slot is only a name for the tokens of its last request."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from puna.server.messages import SLOTS


class Slots:
    """The slots of one API key. A slot looks empty to a request with another salt than the one that filled it."""

    def __init__(self) -> None:
        self._tokens: dict[int, tuple[str, list[int]]] = {}
        self._users = Counter[int]()

    @property
    def busy(self) -> list[int]:
        return [slot for slot in range(SLOTS) if self._users[slot]]

    def fill(self, slot: int, salt: str, tokens: list[int]) -> None:
        self._tokens[slot] = salt, tokens

    def tokens(self, slot: int, salt: str) -> list[int]:
        own, tokens = self._tokens.get(slot, (salt, []))
        return tokens if own == salt else []

    def erase(self, slot: int, salt: str) -> int:
        """Returns how many tokens it held."""
        if count := len(self.tokens(slot, salt)):
            del self._tokens[slot]
        return count

    @contextmanager
    def hold(self, slot: int | None) -> Iterator[int]:
        """The slot that is asked for, or else the first of the least used."""
        slot = min(range(SLOTS), key=self._users.__getitem__) if slot is None else slot
        self._users[slot] += 1
        try:
            yield slot
        finally:
            self._users[slot] -= 1
