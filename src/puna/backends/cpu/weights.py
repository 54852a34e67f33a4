"""A model's matrices, repacked into memory or left in their file."""

from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu.calls import Library
from puna.backends.cpu.packing import FileWeight, pack, pack_panel, panel_rows
from puna.backends.cpu.program import ONCE, CpuProgram, PhaseSchedule
from puna.backends.cpu.thread_pool import ThreadPool
from puna.backends.cpu.weight_cache import CachedPanels, WeightCache
from puna.gguf import Tensor
from puna.gguf.mapping import Bytes, fetch
from puna.system import Reserved

_PIECE_BYTES = 1 << 20  # read from the file in one call
_GROUP_BYTES = 4 << 20  # for each thread: read, and then repacked while they are in the processor's cache
_MAX_READERS = 8


@dataclass
class Weight:
    tensor: Tensor
    height: int  # the rows in a panel
    panels: NDArray[np.uint8] | None = None  # None while it stays in the file
    cached: CachedPanels | None = None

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
    def panel_count(self) -> int:
        """The number of panels in one expert."""
        return -(-self.rows // self.height)

    @property
    def panel_bytes(self) -> int:
        return self.height * self.blocks * self.tensor.format.size

    @property
    def size(self) -> int:
        return self.experts * self.panel_count * self.panel_bytes

    @property
    def source(self) -> FileWeight:
        format = self.tensor.format
        return FileWeight(
            pack_panel(format=format), self.tensor.data, self.rows, self.blocks, self.blocks * format.size
        )


class _Piece(NamedTuple):
    """A part of a weight, and the panels that it becomes."""

    panels: Bytes
    source: FileWeight
    height: int


class CpuWeights:
    """With a `cache`, weights stay in their file, and a panel that is not cached is repacked whenever it is used."""

    def __init__(self, library: Library, pool: ThreadPool, cache: WeightCache | None) -> None:
        self.library = library
        self._pool = pool
        self._cache = cache
        self._weights: dict[Tensor, Weight] = {}

    def __getitem__(self, tensor: Tensor) -> Weight:
        if tensor not in self._weights:
            self._weights[tensor] = Weight(tensor, panel_rows(self.library.target, tensor.format))
        return self._weights[tensor]

    def cached(self, weight: Weight) -> CachedPanels | None:
        """Only weights that are multiplied join the cache, since a lookup reads just a few rows of the file."""
        if self._cache and not weight.cached:
            sizes = weight.experts, weight.panel_count, weight.panel_bytes
            weight.cached = self._cache.add(weight.source, *sizes, partial(self._load_first, weight))
        return weight.cached

    def load(self, tensors: list[Tensor]) -> None:
        waiting = [self[tensor] for tensor in dict.fromkeys(tensors) if self[tensor].panels is None]
        if self._cache or not waiting:
            return
        starts = np.cumsum([0] + [-(-weight.size // 64) * 64 for weight in waiting])
        memory = Reserved(int(starts[-1])).bytes
        panels = [memory[start : start + w.size].reshape(-1, w.panel_bytes) for w, start in zip(waiting, starts)]
        self._read([piece for weight, own in zip(waiting, panels) for piece in _pieces(weight, own)])
        for weight, own in zip(waiting, panels):  # set last, so that a failed load leaves no weight half packed
            weight.panels = own
            weight.tensor.drop_pages()

    def _load_first(self, weight: Weight, panels: Bytes, most: int) -> int:
        """Repack about so many of a weight's first panels, and return how many."""
        pieces = list(_pieces(weight, panels))
        ends = list(accumulate((len(piece.panels) for piece in pieces), initial=0))
        count = bisect_right(ends, most) - 1
        if count:
            self._read(pieces[:count])
        return ends[count]

    def _read(self, pieces: list[_Piece]) -> None:
        threads = min(self._pool.threads, _MAX_READERS)
        buffer = Reserved(threads * _GROUP_BYTES + max(piece.source.data.size for piece in pieces)).bytes
        with ThreadPoolExecutor(threads) as readers:
            for group in _groups(pieces, threads * _GROUP_BYTES):
                self._repack(group, buffer, readers)

    def _repack(self, pieces: list[_Piece], buffer: Bytes, readers: ThreadPoolExecutor) -> None:
        stored = [piece.source.data for piece in pieces]
        places = (buffer[start:] for start in accumulate((data.size for data in stored), initial=0))
        schedule = PhaseSchedule()
        for piece, data in zip(pieces, readers.map(fetch, stored, places)):
            schedule.parallel_for(
                ONCE, pack(piece.panels, piece.source._replace(data=data), piece.height), len(piece.panels)
            )
        CpuProgram(schedule, self.library, self._pool).run()


def _pieces(weight: Weight, panels: Bytes) -> Iterator[_Piece]:
    """Several whole experts at a time, or else some panels of one."""
    source = weight.source
    stored = weight.tensor.data.reshape(weight.experts, weight.rows, -1)
    packed = panels.reshape(weight.experts, weight.panel_count, -1)
    most = max(1, _PIECE_BYTES // weight.panel_bytes)
    together = max(1, most // weight.panel_count)
    for expert, first in product(range(0, weight.experts, together), range(0, weight.panel_count, most)):
        rows = stored[expert : expert + together, first * weight.height : (first + most) * weight.height]
        own = packed[expert : expert + together, first : first + most].reshape(-1, weight.panel_bytes)
        yield _Piece(own, source._replace(data=rows.ravel(), rows=rows.shape[1]), weight.height)


def _groups(pieces: list[_Piece], size: int) -> Iterator[list[_Piece]]:
    starts = accumulate((piece.source.data.size for piece in pieces), initial=0)
    for _, group in groupby(zip(starts, pieces), lambda pair: pair[0] // size):
        yield [piece for _, piece in group]
