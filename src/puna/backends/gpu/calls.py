"""Kernel functions, and how Python objects reach them as arguments.

A kernel's only arguments at run time are blocks of memory. All else, offsets and strides included, is fixed when it is
compiled, and what changes from step to step is in the descriptor. So equal layers share their kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from puna.backends.gpu.device import Block
from puna.backends.shared.arguments import leaves, mapped
from puna.kernels.ir import F32, Op, Type
from puna.kernels.threads import Words
from puna.kernels.values import Index

ANY_SIZE = range(1, 1 << 31)


@dataclass(frozen=True)
class Buffer:
    """Rows of words in a block. With a stride of 0 there is one row, which stands for all."""

    block: Block
    stride: int = 0
    offset: int = 0
    element: Type = F32

    def __add__(self, words: int) -> "Buffer":
        return replace(self, offset=self.offset + words)


class Matrix:
    """A buffer inside a kernel."""

    def __init__(self, array: Op, buffer: Buffer) -> None:
        self._start = Words(array, buffer.element, buffer.offset)
        self._stride = buffer.stride

    def __getitem__(self, row: Index) -> Words:
        return self._start + row * self._stride if self._stride else self._start


def replaced(argument: Any, change: Callable[[Buffer], Any]) -> Any:
    """An argument with each buffer in it changed."""
    return mapped(argument, lambda leaf: change(leaf) if isinstance(leaf, Buffer) else leaf)


def blocks_in(argument: Any) -> list[Block]:
    return [leaf.block for leaf in leaves(argument) if isinstance(leaf, Buffer)]


class Call(NamedTuple):
    function: Callable[..., None]
    arguments: tuple[Any, ...]  # the first is all that it writes for other calls to read
    columnwise: bool  # each slice of its row needs only that slice of its inputs
    sizes: range = ANY_SIZE  # the numbers of rows for which it is needed

    def only(self, sizes: range) -> "Call":
        return self._replace(sizes=sizes)


def kernel(function: Callable[..., None], columnwise: bool = False) -> Callable[..., Call]:
    """The function takes a team, in a chain also a row's number, and then its arguments with buffers as matrices."""
    return lambda *arguments: Call(function, arguments, columnwise)


def columnwise(function: Callable[..., None]) -> Callable[..., Call]:
    return kernel(function, columnwise=True)
