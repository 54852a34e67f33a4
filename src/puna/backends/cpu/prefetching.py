"""Prefetching in several streams at once.

Zen 3 has only so many lines on their way for each ascending stream of addresses that it sees, and so reads several
streams up to half as fast again as one.
"""

from puna.backends.cpu.target import Target
from puna.kernels.ir import ADDRESS, I64, U8
from puna.kernels.language import local, maximum, minimum, prefetch, select
from puna.kernels.values import Pointer, Value, Var

_CHUNK = 8 << 10


def fetches(target: Target, size: int) -> int:
    """How many cover some bytes. Each takes a line of every stream."""
    return -(-size // (64 * target.streams))


class Prefetcher:
    """For one long sequence. It goes on by `step` bytes at a time, and misses nothing if a fetch covers that many.

    The next few chunks are its streams: while one chunk is read, the last share of the next is fetched, the share
    before that of the one after, and so on.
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


class Rotation:
    """Fetches from the first `count` of some places in turn, up to `size` bytes of each."""

    def __init__(self, places: list[Pointer], count: Value, size: int) -> None:
        self._places = local(ADDRESS, len(places))
        self._last = maximum(0, minimum(count, len(places)) - 1)
        self._turn = Var(0)
        self._offset = Var(0)
        self._size = size
        for i, place in enumerate(places):
            self._places[i] = place.address

    def fetch(self, size: int) -> None:
        """As many bytes as have just been read."""
        start = self._places.follow(self._turn, U8) + self._offset
        round_ends = self._turn == self._last
        for line in range(0, size, 64):
            prefetch(start + line)
        self._offset.set(select(round_ends, minimum(self._offset + size, self._size), self._offset))
        self._turn.set(select(round_ends, 0, self._turn + 1))
