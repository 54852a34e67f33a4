"""A model's matrices, repacked into memory or left in their file."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu.calls import Library
from puna.backends.cpu.packing import Source, pack, pack_stripe, stripe_rows
from puna.backends.cpu.program import ONCE, CpuProgram, Schedule
from puna.backends.cpu.workers import Workers
from puna.gguf import Tensor
from puna.system import Reserved

_GROUP_BYTES = 64 << 20  # repacked between two releases of the file's pages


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


class WeightStore:
    """With `mapped`, weights stay in their file, and each stripe is repacked whenever it is used."""

    def __init__(self, library: Library, workers: Workers, mapped: bool) -> None:
        self.library, self._workers, self._mapped = library, workers, mapped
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
        memory, groups = Reserved(int(starts[-1])).bytes, defaultdict(list)
        for weight, start in zip(waiting, starts):
            weight.stripes = memory[start : start + weight.size].reshape(-1, weight.stripe_bytes)
            groups[(start + weight.size) // _GROUP_BYTES].append(weight)
        for group in groups.values():
            self._repack(group)

    def _repack(self, weights: list[Weight]) -> None:
        schedule = Schedule()
        for weight in weights:
            schedule.spread(
                ONCE, pack(weight.stripes, weight.source, weight.height), weight.experts * weight.stripe_count
            )
        CpuProgram(schedule, self.library, self._workers).run()
        for weight in weights:
            weight.tensor.drop_pages()
