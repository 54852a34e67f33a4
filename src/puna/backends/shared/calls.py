"""Calls of kernels, and their arguments. Each back end decides how these reach the compiled code."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from puna.kernels.values import Index, Pointer, Records, element_of, to_index

ANY_SIZE = range(1, 1 << 31)


@dataclass(frozen=True)
class Buffer:
    """Rows of numbers in a back end's memory, from one column on."""

    storage: Any  # a `Storage` on the CPU and a `Block` on a GPU, each of which knows its row stride
    dtype: np.dtype[Any]
    offset: int = 0  # in elements

    def __add__(self, elements: int) -> "Buffer":
        return replace(self, offset=self.offset + elements)


class Matrix:
    """A buffer inside a kernel. `matrix[row]` is a pointer to that row."""

    def __init__(self, start: Pointer, stride: Index, dtype: np.dtype[Any]) -> None:
        self._start = start
        self._stride = stride  # in elements of `start`
        self._dtype = dtype

    def __getitem__(self, row: Index) -> Pointer:
        return (self._start + self._stride * to_index(row)).cast(element_of(self._dtype))

    def records(self) -> Records:
        """The first row of a buffer with a structured dtype."""
        return Records(self._start.op, self._dtype)


@dataclass(frozen=True, eq=False)
class Call:
    """A kernel function with its arguments. The CPU needs only the first three fields."""

    function: Callable[..., None]
    arguments: tuple[Any, ...]  # the first holds all that it writes for other calls to read
    constants: dict[str, Any]  # keyword arguments, on which the kernel is specialized
    columnwise: bool = False  # each slice of its row needs only that slice of its inputs
    sizes: range = ANY_SIZE  # the numbers of rows for which it is needed

    def only(self, sizes: range) -> "Call":
        return replace(self, sizes=sizes)


def kernel(function: Callable[..., None], columnwise: bool = False) -> Callable[..., Call]:
    """Calling the decorated function makes a `Call`. The function itself runs later, when the kernel is traced.

    It then gets the back end's `Simd`, the number of its row or CPU tile if it has one, and the call's arguments with
    each buffer as a `Matrix`. Lists, named tuples and None keep their shape. A positional integer is a run-time value
    on the CPU, and a constant on a GPU.
    """
    return lambda *arguments, **constants: Call(function, arguments, constants, columnwise)


def columnwise(function: Callable[..., None]) -> Callable[..., Call]:
    return kernel(function, columnwise=True)


def tree_map(argument: Any, change: Callable[[Any], Any]) -> Any:
    """Nested lists and tuples, with each leaf changed."""
    if not isinstance(argument, list | tuple):
        return change(argument)
    items = [tree_map(item, change) for item in argument]
    return type(argument)(*items) if hasattr(argument, "_fields") else type(argument)(items)


def leaves(argument: Any) -> list[Any]:
    return [leaf for item in argument for leaf in leaves(item)] if isinstance(argument, list | tuple) else [argument]


def storages_in(argument: Any) -> list[Any]:
    return [leaf.storage for leaf in leaves(argument) if isinstance(leaf, Buffer)]
