"""The KV cache and recurrent state on a device. Each layer has a block, which grows as pages or slots are used."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.backends import Memory
from puna.backends.gpu.device import Heap
from puna.backends.shared.calls import Buffer
from puna.graph.layout import PAGE, Head, Region
from puna.graph.step import Step
from puna.graph.storage import SLOTS
from puna.kernels.threads import QUAD

_FIRST_BYTES = 4 << 20  # of a layer's block; growing makes programs record their launches again


class DevicePlane(NamedTuple):
    """A plane of one head in a page. Unlike in `graph.layout` no two tokens share a word, since threads would race.

    Keys lie as [quad, token, word], so that threads with a token each read together. Values lie as [token, word].
    Scales take a word each.
    """

    offset: int
    words: int  # of a token, in whole quads
    by_quad: bool

    def place(self, token: Any, word: Any) -> Any:
        """For NumPy arrays, or in a kernel."""
        if self.by_quad:
            return self.offset + (word // QUAD * PAGE + token) * QUAD + word % QUAD
        return self.offset + token * self.words + word


def planes_of(head: Head) -> dict[str, DevicePlane]:
    planes: dict[str, DevicePlane] = {}
    for name, plane in head.planes.items():
        size = plane.dims * (4 if name.endswith("scales") else np.dtype(plane.dtype).itemsize)
        planes[name] = DevicePlane(
            PAGE * sum(p.words for p in planes.values()), -(-size // 16) * QUAD, plane.tokens_last
        )
    return planes


def head_words(head: Head) -> int:
    return PAGE * sum(plane.words for plane in planes_of(head).values())


class _LayerState:
    """A layer's part of every slot."""

    def __init__(self, heap: Heap, span: slice, size: int, most: int) -> None:
        self.span = span
        self._heap = heap
        self._size = size
        self._limit = min(most * size, heap.device.largest_block)
        self.block = heap.block(min(self._limit, max(size, _FIRST_BYTES)), size // 4)

    def reach(self, piece: int) -> Any:
        """Grow the block until it holds this page or slot, and return its handle."""
        self._heap.grow(self.block, (piece + 1) * self._size, self._limit)
        return self.block.handle

    def copy(self, to: int, source: int) -> None:
        handle = self.reach(max(to, source))
        self._heap.device.copy(handle, to * self._size, handle, source * self._size, self._size)

    def read(self, piece: int) -> NDArray[np.uint8]:
        data = np.empty(self._size, np.uint8)
        self._heap.device.read(self.reach(piece), piece * self._size, data)
        return data

    def write(self, piece: int, data: NDArray[np.uint8]) -> None:
        self._heap.device.write(self.reach(piece), piece * self._size, data)


class _LayerPages(_LayerState):
    """A layer's part of every page of a cache."""

    def __init__(self, heap: Heap, region: Region, most: int) -> None:
        super().__init__(heap, slice(region.offset, region.end), 4 * region.heads * head_words(region.head), most)
        self._region = Region(region.cache, 0, region.heads, region.head)

    def _pairs(self, host: NDArray[np.uint8], device: NDArray[np.uint8]) -> list[tuple[NDArray[Any], Any, Any]]:
        """For each plane: its array in the host's layout, the device's array, and where the one is in the other."""
        pairs = []
        heads = np.arange(self._region.heads)[:, None] * head_words(self._region.head)
        for (name, plane), plain in zip(planes_of(self._region.head).items(), self._region.view(host).values()):
            apart = 4 // plain.itemsize
            word, within = np.divmod(np.arange(plain.shape[2]), 1 if name.endswith("scales") else apart)
            places = (plane.place(np.arange(PAGE)[:, None, None], word) + heads) * apart + within
            pairs.append((plain, device.view(plain.dtype), places))
        return pairs

    def read(self, piece: int) -> NDArray[np.uint8]:
        data = np.empty(self._region.end, np.uint8)
        for plain, numbers, places in self._pairs(data, super().read(piece)):
            plain[:] = numbers[places]
        return data

    def write(self, piece: int, data: NDArray[np.uint8]) -> None:
        stored = np.zeros(self._size, np.uint8)
        for plain, numbers, places in self._pairs(data, stored):
            numbers[places] = plain
        super().write(piece, stored)


class DeviceState:
    """Stands in for the arrays of a `Memory`, which are never touched."""

    def __init__(self, heap: Heap, memory: Memory) -> None:
        self._heap = heap
        self._memory = memory
        self._parts: dict[int, dict[Any, _LayerState]] = {pool: {} for pool in (*range(len(memory.pages)), SLOTS)}
        self._reached = dict.fromkeys(self._parts, -1)

    def pages(self, region: Region) -> Buffer:
        if region not in self._parts[region.cache]:
            self._add(region.cache, region, _LayerPages(self._heap, region, len(self._memory.pages[region.cache])))
        return Buffer(self._parts[region.cache][region].block, np.dtype(np.uint32))

    def slots(self, span: slice) -> Buffer:
        if span.start not in self._parts[SLOTS]:
            self._add(
                SLOTS, span.start, _LayerState(self._heap, span, span.stop - span.start, len(self._memory.state_slots))
            )
        return Buffer(self._parts[SLOTS][span.start].block, np.dtype(np.float32))

    def _add(self, pool: int, key: Any, part: _LayerState) -> None:
        self._parts[pool][key] = part
        self._reached[pool] = -1
        if self._memory.storages and part.span.stop > part.span.start:
            self._memory.storages[pool].append(part)

    def grow(self, step: Step) -> None:
        for pool, parts in self._parts.items():
            used = (
                step.tokens["save"][: step.token_count[0]] if pool == SLOTS else step.pages[pool][: step.run_count[0]]
            )
            if parts and (highest := int(used.max(initial=-1))) > self._reached[pool]:
                for part in parts.values():
                    part.reach(highest)
                self._reached[pool] = highest
