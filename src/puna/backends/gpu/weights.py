"""A model's matrices, repacked and sent to a device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.backends.gpu.device import Heap
from puna.backends.gpu.packing import PANEL, Chunk, Packing
from puna.backends.shared.calls import Buffer
from puna.errors import ResourceError
from puna.gguf import Tensor, fetch
from puna.system import usable_cores

_PIECE_BYTES = 8 << 20  # repacked by one thread at a time


def padded_rows(tensor: Tensor) -> int:
    return -(-tensor.rows // PANEL) * PANEL


def device_bytes(tensor: Tensor) -> int:
    panels = tensor.matrices * padded_rows(tensor) // PANEL
    return 4 * panels * Packing(tensor.format, tensor.shape[-1]).panel_words


class GpuWeights:
    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._chunks: dict[tuple[Any, ...], tuple[list[Tensor], list[Chunk]]] = {}

    def chunks(self, tensors: list[Tensor]) -> list[Chunk]:
        """Upload matrices of one format and depth as one, stacked so that each starts a new panel."""
        key = tuple((tensor.data.ctypes.data, tensor.shape, tensor.format) for tensor in tensors)
        if key not in self._chunks:
            self._chunks[key] = tensors, list(self._upload(tensors))
            for tensor in tensors:
                tensor.drop_pages()
        return self._chunks[key][1]

    def _upload(self, tensors: list[Tensor]) -> Iterator[Chunk]:
        device = self._heap.device
        packing = Packing(tensors[0].format, tensors[0].shape[-1])
        experts = tensors[0].matrices
        size = 4 * packing.panel_words
        total = sum(map(padded_rows, tensors)) // PANEL
        most = device.largest_block // (experts * size)
        if not most:
            raise ResourceError(f"{tensors[0].name} has too many experts for {device.name}; use the device 'cpu'")
        for first in range(0, total, most):
            panels = min(most, total - first)
            block = self._heap.block(experts * panels * size)
            pieces = list(_pieces(tensors, range(first, first + panels), max(1, _PIECE_BYTES // size)))
            for (panel, _), packed in zip(pieces, _packed(packing, [rows for _, rows in pieces])):
                device.write(block.handle, panel * size, packed)
            yield Chunk(Buffer(block, np.dtype(np.uint32)), packing, first * PANEL, panels)


def _pieces(tensors: list[Tensor], panels: range, most: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """The rows of a chunk, a few panels at a time, each with the place of its first panel in the chunk."""
    start = 0
    for tensor in tensors:
        end = start + padded_rows(tensor) // PANEL
        for expert, rows in enumerate(tensor.data.reshape(tensor.matrices, tensor.rows, -1)):
            for first in range(max(start, panels.start), min(end, panels.stop), most):
                own = slice((first - start) * PANEL, (min(first + most, panels.stop) - start) * PANEL)
                yield expert * len(panels) + first - panels.start, rows[own]
        start = end


def _packed(packing: Packing, pieces: list[NDArray[np.uint8]]) -> Iterator[NDArray[np.uint32]]:
    with ThreadPoolExecutor(cores := usable_cores()) as pool:
        for first in range(0, len(pieces), cores):  # so that few wait in memory
            yield from pool.map(lambda rows: packing.pack(fetch(rows)), pieces[first : first + cores])
