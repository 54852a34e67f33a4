"""Access to the bytes of KV pages and recurrent state slots, which may be in host or device memory."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from puna.graph.ops import Attention, WriteKVCache
from puna.graph.recurrent import CausalConv, LinearRecurrence
from puna.graph.value import Value

SLOTS = -1  # the index of the pool of recurrent state slots, which follows the KV caches


def slot_span(value: Value) -> slice:
    """The bytes of a slot that a recurrent operation keeps."""
    op = value.op
    assert isinstance(op, CausalConv | LinearRecurrence)
    lines = len(op.taps) - 1 if isinstance(op, CausalConv) else op.key_width
    return slice(4 * op.slot_offset, 4 * (op.slot_offset + lines * value.width))


def state_of(value: Value) -> tuple[int, slice] | None:
    """The pool that an operation uses, if any, and its byte range within each page or slot."""
    if isinstance(value.op, WriteKVCache | Attention):
        return value.op.region.cache, slice(value.op.region.offset, value.op.region.end)
    return (SLOTS, slot_span(value)) if isinstance(value.op, CausalConv | LinearRecurrence) else None


class PageStorage(Protocol):
    """Holds one byte range of every piece (page or slot) of a pool, read and written as `graph.layout` describes."""

    @property
    def span(self) -> slice: ...

    def copy(self, to: int, source: int) -> None: ...

    def read(self, piece: int) -> NDArray[np.uint8]: ...

    def write(self, piece: int, data: NDArray[np.uint8]) -> None: ...


@dataclass
class HostStorage:
    pieces: NDArray[np.uint8]  # [piece, byte]
    span: slice

    def copy(self, to: int, source: int) -> None:
        self.write(to, self.read(source))

    def read(self, piece: int) -> NDArray[np.uint8]:
        return self.pieces[piece, self.span]

    def write(self, piece: int, data: NDArray[np.uint8]) -> None:
        self.pieces[piece, self.span] = data
