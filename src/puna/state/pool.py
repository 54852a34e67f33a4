"""Equal pieces of memory, counted by reference."""

from collections import Counter

from puna.system import Sparse

_KEPT_FREE = 32  # one part in this many of a pool stays in memory when free, since touching new memory is slow


class Pool:
    """It has addresses for a whole budget, but takes memory only for the pieces in use."""

    def __init__(self, piece_bytes: int, budget: int) -> None:
        self.piece_bytes, self._count = piece_bytes, max(1, budget // max(1, piece_bytes))
        self._reserved = Sparse(self._count * piece_bytes)
        self.memory = self._reserved.bytes.reshape(self._count, piece_bytes)
        self.holders: Counter[int] = Counter()
        self._warm: list[int] = []
        self._cold: list[int] = []

    @property
    def used_bytes(self) -> int:
        return len(self.holders) * self.piece_bytes

    def take(self) -> int:
        free = self._warm or self._cold
        piece = free[-1] if free else len(self.holders)
        assert piece < self._count
        self._reserved.claim(piece * self.piece_bytes, (piece + 1) * self.piece_bytes)  # may fail, so comes first
        del free[-1:]
        self.holders[piece] = 1
        return piece

    def share(self, piece: int) -> int:
        self.holders[piece] += 1
        return piece

    def copy(self, to: int, source: int) -> None:
        self.memory[to] = self.memory[source]

    def drop(self, piece: int) -> None:
        self.holders[piece] -= 1
        if self.holders[piece]:
            return
        del self.holders[piece]
        if len(self._warm) <= self._count // _KEPT_FREE:
            self._warm.append(piece)
        else:
            self._reserved.give_back(piece * self.piece_bytes, (piece + 1) * self.piece_bytes)
            self._cold.append(piece)
