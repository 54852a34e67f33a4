"""The memory layout of the paged KV cache and of recurrent state. All back ends and saved states share it."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.errors import UnsupportedError

PAGE = 64  # tokens
KV_GROUP = 32  # numbers that share a scale in a quantized cache
KV_BITS = {"f16": 16, "q8_0": 8, "q4_0": 4}
_WIDEST_KEY_ROTATION = 256
_WIDEST_VALUE_ROTATION = 64  # values have milder outliers than keys

# Whose keys a cache holds: the sequence's own, those of its source (the input of cross-attention), or those of one
# layer during one step.
Holds = Literal["tokens", "source", "step"]


class Plane(NamedTuple):
    """One array of a head's data in a page (keys, values or their scales), with `dims` elements for each token."""

    offset: int
    dtype: type[np.generic]
    dims: int
    tokens_last: bool  # keys are stored transposed, so that one vector load spans many tokens

    @property
    def size(self) -> int:
        return np.dtype(self.dtype).itemsize * self.dims * PAGE


@dataclass(frozen=True)
class Head:
    """One head's keys and values in a page.

    Quantized codes are signed 8-bit, or 4-bit with an offset of 8 and with elements i and i + 16 of a group in one
    byte. What they encode has been through a Hadamard rotation, which spreads an outlier over a block of elements, so
    that it does not set the scale of its group. Queries are rotated too, which leaves the scores as they were, and the
    result of attention is rotated back.
    """

    key_width: int
    value_width: int
    bits: int
    latent: bool = False  # MLA: the values are the first elements of the keys, and are not stored separately

    @property
    def key_rotation(self) -> int:
        """The size of the blocks in which keys and queries are rotated. It is 1 if they are not."""
        return self.value_rotation if self.latent or self.bits == 16 else math.gcd(self.key_width, _WIDEST_KEY_ROTATION)

    @property
    def value_rotation(self) -> int:
        widths = (self.value_width, self.key_width) if self.latent else (self.value_width,)
        return 1 if self.bits == 16 else math.gcd(*widths, _WIDEST_VALUE_ROTATION)

    @property
    def planes(self) -> dict[str, Plane]:
        planes: dict[str, Plane] = {}
        for name, width in [("keys", self.key_width)] + [("values", self.value_width)] * (not self.latent):
            parts: list[tuple[str, type[np.generic], int]] = [(name, np.float16, width)]
            if self.bits < 16:
                parts = [(name, np.uint8, width * self.bits // 8), (f"{name} scales", np.float16, width // KV_GROUP)]
            for part, dtype, dims in parts:
                planes[part] = Plane(sum(plane.size for plane in planes.values()), dtype, dims, name == "keys")
        return planes

    @property
    def size(self) -> int:
        return sum(plane.size for plane in self.planes.values())


@dataclass(frozen=True)
class Region:
    """One layer's part of each page of a cache."""

    cache: int
    offset: int
    heads: int
    head: Head

    @property
    def end(self) -> int:
        return self.offset + self.heads * self.head.size

    def view(self, page: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        """Each plane of a page as a writable [token, head, dim] array."""
        heads = page[self.offset : self.end].reshape(self.heads, -1)
        views = {}
        for name, plane in self.head.planes.items():
            flat = heads[:, plane.offset : plane.offset + plane.size].view(plane.dtype)
            if plane.tokens_last:
                views[name] = flat.reshape(self.heads, plane.dims, PAGE).transpose(2, 0, 1)
            else:
                views[name] = flat.reshape(self.heads, PAGE, plane.dims).transpose(1, 0, 2)
        return views


@dataclass
class KVCacheGroup:
    """Layers whose keys and values are kept and dropped together."""

    holds: Holds
    window: int | None
    regions: list[Region] = field(default_factory=list)
    page_bytes: int = 0


@dataclass
class Layout:
    """A model's KV cache groups, and one float32 slot that holds the state of all its recurrent layers."""

    kv_type: str = "f16"
    caches: list[KVCacheGroup] = field(default_factory=list)
    slot_floats: int = 0
    slot_parts: dict[int, int] = field(default_factory=dict)  # the size of the part that starts at each offset
    state_width: int = 0  # the width of the hidden states passed to an MTP head, or between graph segments
    adapters: int = 0  # the number of adapters; every token has a scale for each
    input_embedding_width: int = 0  # the width of the embeddings that are supplied for image tokens
    longest_span: int = 0  # the most tokens that attend to each other in both directions, and so must share a step

    @property
    def cuts_anywhere(self) -> bool:
        """Whether a sequence's state can be truncated to any prefix.

        Recurrent state and sliding windows prevent that.
        """
        return not self.slot_floats and not any(cache.window for cache in self.caches)

    def add_region(
        self, holds: Holds, window: int | None, heads: int, key_width: int, value_width: int, latent: bool = False
    ) -> Region:
        bits = 16 if holds == "step" else KV_BITS[self.kv_type]
        if bits < 16 and (key_width % KV_GROUP or value_width % KV_GROUP):
            raise UnsupportedError(f"kv_type {self.kv_type} needs heads a multiple of {KV_GROUP} wide; use f16")
        kind = (holds, window if holds == "tokens" else None)
        if kind not in (kinds := [(cache.holds, cache.window) for cache in self.caches]):
            kinds.append(kind)
            self.caches.append(KVCacheGroup(*kind))
        cache = self.caches[index := kinds.index(kind)]
        head = Head(key_width, value_width, bits, latent)
        region = Region(index, 0 if holds == "step" else cache.page_bytes, heads, head)
        cache.regions.append(region)
        cache.page_bytes = max(cache.page_bytes, region.end)
        return region

    def add_to_slot(self, floats: int) -> int:
        """Reserve part of the recurrent state slot. Returns its offset."""
        start = self.slot_floats
        self.slot_parts[start] = floats
        self.slot_floats += math.ceil(floats / 16) * 16  # whole cache lines
        return start
