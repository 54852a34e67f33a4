"""A model's matrices, repacked into memory or left in their file."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, groupby, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu.calls import Library
from puna.backends.cpu.packing import Source, pack, pack_stripe, stripe_rows
from puna.backends.cpu.program import ONCE, CpuProgram, Schedule
from puna.backends.cpu.workers import Workers
from puna.gguf import Tensor
from puna.gguf.mapping import Bytes, fetch
from puna.system import Reserved

_PIECE_BYTES = 1 << 20  # read from the file in one call
_GROUP_BYTES = 4 << 20  # for each thread: read, and then repacked while they are in the processor's cache
_MOST_READERS = 8


@dataclass
class Weight:
    tensor: Tensor
    height: int  # of a stripe
    stripes: NDArray[np.uint8] | None = None  # None while it stays in the file

    @property
    def experts(self) -> int:
        return self.tensor.matrices

    @property
    def rows(self) -> int:
        return self.tensor.rows

    @property
    def blocks(self) -> int:
        return self.tensor.shape[-1] // self.tensor.format.block

    @property
    def stripe_count(self) -> int:
        """Of one expert."""
        return -(-self.rows // self.height)

    @property
    def stripe_bytes(self) -> int:
        return self.height * self.blocks * self.tensor.format.size

    @property
    def size(self) -> int:
        return self.experts * self.stripe_count * self.stripe_bytes

    @property
    def source(self) -> Source:
        format = self.tensor.format
        return Source(pack_stripe(format=format), self.tensor.data, self.rows, self.blocks, self.blocks * format.size)


class _Piece(NamedTuple):
    """A part of a weight, and the stripes that it becomes."""

    stripes: Bytes
    source: Source
    height: int


class WeightStore:
    """With `mapped`, weights stay in their file, and each stripe is repacked whenever it is used."""

    def __init__(self, library: Library, workers: Workers, mapped: bool) -> None:
        self.library = library
        self._workers = workers
        self._mapped = mapped
        self._weights: dict[Tensor, Weight] = {}

    def __getitem__(self, tensor: Tensor) -> Weight:
        if tensor not in self._weights:
            self._weights[tensor] = Weight(tensor, stripe_rows(self.library.target, tensor.format))
        return self._weights[tensor]

    def load(self, tensors: list[Tensor]) -> None:
        waiting = [self[tensor] for tensor in dict.fromkeys(tensors) if self[tensor].stripes is None]
        if self._mapped or not waiting:
            return
        starts = np.cumsum([0] + [-(-weight.size // 64) * 64 for weight in waiting])
        memory = Reserved(int(starts[-1])).bytes
        stripes = [memory[start : start + w.size].reshape(-1, w.stripe_bytes) for w, start in zip(waiting, starts)]
        pieces = [piece for weight, own in zip(waiting, stripes) for piece in _pieces(weight, own)]
        threads = min(self._workers.threads, _MOST_READERS)
        buffer = Reserved(threads * _GROUP_BYTES + max(piece.source.data.size for piece in pieces)).bytes
        with ThreadPoolExecutor(threads) as readers:
            for group in _groups(pieces, threads * _GROUP_BYTES):
                self._repack(group, buffer, readers)
        for weight, own in zip(waiting, stripes):  # only now, so that a load that failed leaves none half made
            weight.stripes = own
            weight.tensor.drop_pages()

    def _repack(self, pieces: list[_Piece], buffer: Bytes, readers: ThreadPoolExecutor) -> None:
        stored = [piece.source.data for piece in pieces]
        places = (buffer[start:] for start in accumulate((data.size for data in stored), initial=0))
        schedule = Schedule()
        for piece, data in zip(pieces, readers.map(fetch, stored, places)):
            schedule.spread(
                ONCE, pack(piece.stripes, piece.source._replace(data=data), piece.height), len(piece.stripes)
            )
        CpuProgram(schedule, self.library, self._workers).run()


def _pieces(weight: Weight, stripes: Bytes) -> Iterator[_Piece]:
    """Several whole experts at a time, or else some stripes of one."""
    source = weight.source
    stored = weight.tensor.data.reshape(weight.experts, weight.rows, -1)
    packed = stripes.reshape(weight.experts, weight.stripe_count, -1)
    most = max(1, _PIECE_BYTES // weight.stripe_bytes)
    together = max(1, most // weight.stripe_count)
    for expert, first in product(range(0, weight.experts, together), range(0, weight.stripe_count, most)):
        rows = stored[expert : expert + together, first * weight.height : (first + most) * weight.height]
        own = packed[expert : expert + together, first : first + most].reshape(-1, weight.stripe_bytes)
        yield _Piece(own, source._replace(data=rows.ravel(), rows=rows.shape[1]), weight.height)


def _groups(pieces: list[_Piece], size: int) -> Iterator[list[_Piece]]:
    starts = accumulate((piece.source.data.size for piece in pieces), initial=0)
    for _, group in groupby(zip(starts, pieces), lambda pair: pair[0] // size):
        yield [piece for _, piece in group]
