"""Prefetching in several streams at once.

Zen 3 limits the cache misses in flight for each ascending stream of addresses, so it reads several streams up to 1.5
times as fast as one.
"""

from puna.backends.cpu.target import Target
from puna.kernels.ir import ADDRESS, I64, U8
from puna.kernels.language import local, maximum, minimum, prefetch, select
from puna.kernels.values import Pointer, Value, Var

_CHUNK = 8 << 10


def fetches(target: Target, size: int) -> int:
    """How many fetches cover `size` bytes. Each prefetches one cache line of every stream."""
    return -(-size // (64 * target.streams))


class Prefetcher:
    """Prefetches one long range. Each fetch advances by `step` bytes, and skips nothing if it covers that many.

    The streams are the next few chunks. While one chunk is read, the last part of the next is fetched, the part before
    that of the one after, and so on.
    """

    def __init__(self, target: Target, start: Pointer, step: Value) -> None:
        self._streams = target.streams
        self._place = Var(start.address.to(I64))
        self._step = step

    def fetch(self, count: int) -> None:
        apart = _CHUNK - _CHUNK // self._streams
        for _ in range(count):
            first = self._place.get()
            if self._streams > 1:
                first = (first & -_CHUNK) + (first & _CHUNK - 1) // self._streams + apart
            for stream in range(self._streams):
                prefetch(Pointer.at(first, U8) + stream * apart)
            self._place += self._step


class RoundRobinPrefetcher:
    """Prefetches from the first `count` of some addresses in turn, up to `size` bytes from each."""

    def __init__(self, places: list[Pointer], count: Value, size: int) -> None:
        self._places = local(ADDRESS, len(places))
        self._last = maximum(0, minimum(count, len(places)) - 1)
        self._turn = Var(0)
        self._offset = Var(0)
        self._size = size
        for i, place in enumerate(places):
            self._places[i] = place.address

    def fetch(self, size: int) -> None:
        """Prefetch `size` bytes, which should be as many as the caller has just read."""
        start = self._places.follow(self._turn, U8) + self._offset
        round_ends = self._turn == self._last
        for line in range(0, size, 64):
            prefetch(start + line)
        self._offset.set(select(round_ends, minimum(self._offset + size, self._size), self._offset))
        self._turn.set(select(round_ends, 0, self._turn + 1))
