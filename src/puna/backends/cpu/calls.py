"""Native functions, and how Python objects reach them as arguments.

A routine has a plain signature and is called by address. A kernel is a routine that the workers call with a tile
number; its other arguments are stored in a table. In both, keyword arguments are fixed when it is compiled.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu.target import Target
from puna.kernels.cache import ObjectCache
from puna.kernels.form import ADDRESS, I64, U8, Function, Type
from puna.kernels.language import trace
from puna.kernels.native import LLVM_VERSION, compile_object, load_object
from puna.kernels.values import Index, Pointer, Records, Value, element_of

Count = NDArray[np.int64]  # one number, which a step or an earlier kernel sets


@dataclass(frozen=True)
class Routine:
    key: str
    trace: Callable[[Target], Function] = field(compare=False)


def _key(function: Callable[..., None], *details: object) -> str:
    return f"{function.__module__}.{function.__name__}{details}"


def routine(*parameters: Type | None) -> Callable[[Callable[..., None]], Callable[..., Routine]]:
    """Each parameter after the target is a pointer to elements of the given type, or an int64 if that is None."""

    def decorate(function: Callable[..., None]) -> Callable[..., Routine]:
        def specialize(**fixed: Any) -> Routine:
            def traced(target: Target) -> Function:
                def body(*values: Value) -> None:
                    function(target, *(Pointer(x.op, p) if p else x for x, p in zip(values, parameters)), **fixed)

                return trace(body, [ADDRESS if parameter else I64 for parameter in parameters])

            return Routine(_key(function, fixed), traced)

        return specialize

    return decorate


_loaded: dict[tuple[str, str], int] = {}


class Library:
    """The routines of one target: from this process, else from disk, else compiled."""

    def __init__(self, target: Target) -> None:
        self.target, self._name = target, f"LLVM {LLVM_VERSION} for {target}"
        self.cache = ObjectCache(self._name)

    def address(self, routine: Routine) -> int:
        if (self._name, routine.key) not in _loaded:
            code = self.cache.fetch(
                routine.key, lambda: compile_object(routine.trace(self.target), self.target.processor)
            )
            _loaded[self._name, routine.key] = load_object(code)
        return _loaded[self._name, routine.key]


@dataclass(eq=False)
class Storage:
    """Temporary rows. The first call that is given them writes them. With no rows, each thread has one of its own."""

    row_bytes: int
    rows: int
    address: int = 0
    row_stride: int = 0
    thread_stride: int = 0


@dataclass(frozen=True)
class Buffer:
    storage: Storage
    dtype: np.dtype[Any]
    offset: int = 0

    def __add__(self, elements: int) -> "Buffer":
        return replace(self, offset=self.offset + elements * self.dtype.itemsize)


def buffer(rows: int, width: int, dtype: Any = np.float32) -> Buffer:
    return Buffer(Storage(width * np.dtype(dtype).itemsize, rows), np.dtype(dtype))


class Matrix:
    """A buffer or a two-dimensional array inside a kernel. `matrix[row]` is a pointer."""

    def __init__(self, start: Pointer, stride: Value, dtype: np.dtype[Any]) -> None:
        self._start, self._stride, self._dtype = start, stride, dtype

    def __getitem__(self, row: Index) -> Pointer:
        return self._row(row).cast(element_of(self._dtype))

    def records(self) -> Records:
        return Records(self._start.op, self._dtype)

    def _row(self, row: Index) -> Pointer:
        return self._start + self._stride * (row.to(I64) if isinstance(row, Value) else row)


def _kind(argument: Any) -> Any:
    """All that a kernel's code depends on in an argument."""
    if isinstance(argument, list | tuple):
        return [_kind(item) for item in argument]
    if isinstance(argument, Buffer) or (isinstance(argument, np.ndarray) and argument.ndim == 2):
        return "matrix", argument.dtype.descr
    if isinstance(argument, np.ndarray):
        return "array", argument.dtype.descr
    return None if argument is None else "routine" if isinstance(argument, Routine) else "integer"


def _flatten(argument: Any) -> list[Any]:
    nested = isinstance(argument, list | tuple)
    return [leaf for item in argument for leaf in _flatten(item)] if nested else [argument]


def _receive(argument: Any, slots: Iterator[Pointer], thread: Value) -> Any:
    """An argument as a kernel sees it. `Call.slots` stores what this reads."""
    if isinstance(argument, list):
        return [_receive(item, slots, thread) for item in argument]
    if isinstance(argument, tuple):
        return type(argument)(*_receive(list(argument), slots, thread))
    if argument is None:
        return None
    if not isinstance(argument, Buffer | np.ndarray | Routine):
        return next(slots)[0]
    start = next(slots).follow(0, U8)
    if isinstance(argument, Routine):
        return start.address
    if isinstance(argument, Buffer) or argument.ndim == 2:
        return Matrix(start + next(slots)[0] * thread, next(slots)[0], argument.dtype)
    return Records(start.op, argument.dtype) if argument.dtype.names else start.cast(element_of(argument.dtype))


@dataclass(frozen=True, eq=False)
class Call:
    routine: Routine
    arguments: Sequence[Any]  # flat

    @property
    def storages(self) -> list[Storage]:
        return [argument.storage for argument in self.arguments if isinstance(argument, Buffer)]

    def slots(self, library: Library) -> list[int]:
        slots = []
        for argument in self.arguments:
            if isinstance(argument, Buffer):
                place = argument.storage
                slots += [place.address + argument.offset, place.thread_stride, place.row_stride]
            elif isinstance(argument, np.ndarray):
                slots += (
                    [argument.ctypes.data, 0, argument.strides[0]] if argument.ndim == 2 else [argument.ctypes.data]
                )
            elif argument is not None:
                slots.append(library.address(argument) if isinstance(argument, Routine) else int(argument))
        return slots


def kernel(function: Callable[..., None]) -> Callable[..., Call]:
    """The function takes the target, a tile number, and then what each argument becomes in a kernel.

    Buffers and two-dimensional arrays become `Matrix`, other arrays `Pointer` or `Records`, integers and routines
    `Value`. Lists, named tuples and None stay what they are.
    """

    def bind(*arguments: Any, **fixed: Any) -> Call:
        def traced(target: Target) -> Function:
            def body(table: Value, tile: Value, thread: Value) -> None:
                slots = (Pointer(table.op, I64) + i for i in range(1 << 16))
                function(target, tile, *_receive(list(arguments), slots, thread), **fixed)

            return trace(body, [ADDRESS, I64, I64])

        return Call(Routine(_key(function, _kind(arguments), fixed), traced), _flatten(arguments))

    return bind
