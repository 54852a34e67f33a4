"""Where the bytes of pages and slots are, when they are not all in the processor's memory."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from puna.graph.ops import Attention, WriteKVCache
from puna.graph.recurrent import CausalConv, LinearRecurrence
from puna.graph.value import Value

SLOTS = -1  # their place among the pools, after the caches


def slot_span(value: Value) -> slice:
    """The bytes of a slot that a recurrent operation keeps."""
    op = value.op
    assert isinstance(op, CausalConv | LinearRecurrence)
    lines = len(op.taps) - 1 if isinstance(op, CausalConv) else op.key_width
    return slice(4 * op.slot_offset, 4 * (op.slot_offset + lines * value.width))


def state_of(value: Value) -> tuple[int, slice] | None:
    """The pool that an operation uses, if any, and its bytes of each piece."""
    if isinstance(value.op, WriteKVCache | Attention):
        return value.op.region.cache, slice(value.op.region.offset, value.op.region.end)
    return (SLOTS, slot_span(value)) if isinstance(value.op, CausalConv | LinearRecurrence) else None


class PageStorage(Protocol):
    """Keeps the same span of every piece of a pool. It reads and writes in the layout of `graph.layout`."""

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
