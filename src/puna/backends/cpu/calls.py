"""Native functions, and how Python objects reach them as arguments.

A routine has a plain signature and is called by address. A kernel is compiled to a routine that the thread pool calls
with a tile number, and whose other arguments are stored in a table. Both are specialized on their keyword arguments.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu.target import Target
from puna.backends.shared.calls import Buffer, Call, Matrix, leaves, tree_map
from puna.kernels.cache import ObjectCache
from puna.kernels.ir import ADDRESS, I64, U8, Function, Type
from puna.kernels.language import trace
from puna.kernels.native import LLVM_VERSION, compile_object, load_object
from puna.kernels.values import Pointer, Records, Value, element_of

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
        def specialize(**constants: Any) -> Routine:
            def traced(target: Target) -> Function:
                def body(*values: Value) -> None:
                    function(target, *(Pointer(x.op, p) if p else x for x, p in zip(values, parameters)), **constants)

                return trace(body, [ADDRESS if parameter else I64 for parameter in parameters])

            return Routine(_key(function, constants), traced)

        return specialize

    return decorate


_loaded: dict[tuple[str, str], int] = {}


class Library:
    """The compiled routines of one target, cached in this process and on disk."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._name = f"LLVM {LLVM_VERSION} for {target}"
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
    """Temporary rows, which the first call that is given them writes. With `rows` 0, each thread has one row."""

    row_bytes: int
    rows: int
    address: int = 0
    row_stride: int = 0
    thread_stride: int = 0


def buffer(rows: int, width: int, dtype: Any = np.float32) -> Buffer:
    return Buffer(Storage(width * np.dtype(dtype).itemsize, rows), np.dtype(dtype))


class _Passing(NamedTuple):
    """How an argument goes through a kernel's table."""

    kind: Any  # all that the kernel's code depends on
    store: Callable[[Library], list[int]]  # gives its words, once buffers have their addresses
    receive: Callable[[Iterator[Pointer], Value], Any]  # reads those in the kernel, given the thread's number


def _passing(argument: Any) -> _Passing:
    match argument:
        case None:
            return _Passing(None, lambda _: [], lambda words, _: None)
        case Routine():
            return _Passing(
                "routine", lambda library: [library.address(argument)], lambda words, _: _next(words).address
            )
        case Buffer(rows, dtype, offset):
            start = offset * dtype.itemsize
            return _as_matrix(dtype, lambda _: [rows.address + start, rows.thread_stride, rows.row_stride])
        case np.ndarray(ndim=2):
            return _as_matrix(argument.dtype, lambda _: [argument.ctypes.data, 0, argument.strides[0]])
        case np.ndarray():
            return _as_array(argument)
        case _:
            return _Passing("integer", lambda _: [int(argument)], lambda words, _: next(words)[0])


def _next(words: Iterator[Pointer]) -> Pointer:
    return next(words).follow(0, U8)


def _as_matrix(dtype: np.dtype[Any], store: Callable[[Library], list[int]]) -> _Passing:
    """The words are an address, the bytes from one thread's rows to the next's, and those from row to row."""

    def receive(words: Iterator[Pointer], thread: Value) -> Matrix:
        return Matrix(_next(words) + next(words)[0] * thread, next(words)[0], dtype)

    return _Passing(("matrix", dtype.descr), store, receive)


def _as_array(array: NDArray[Any]) -> _Passing:
    def receive(words: Iterator[Pointer], thread: Value) -> Records | Pointer:
        start = _next(words)
        return Records(start.op, array.dtype) if array.dtype.names else start.cast(element_of(array.dtype))

    return _Passing(("array", array.dtype.descr), lambda _: [array.ctypes.data], receive)


class NativeCall:
    """A kernel call as a routine and the words of its argument table.

    In the kernel, buffers and two-dimensional arrays become `Matrix`, other arrays `Pointer` or `Records`, and integers
    and routines `Value`.
    """

    def __init__(self, call: Call) -> None:
        self._passed = [_passing(leaf) for leaf in leaves(call.arguments)]
        kinds = (argument.kind for argument in self._passed)
        key = _key(call.function, tree_map(call.arguments, lambda _: next(kinds)), call.constants)
        self.routine = Routine(key, partial(_trace_call, call))  # a bound method would keep weights in a cycle

    def words(self, library: Library) -> list[int]:
        return [word for argument in self._passed for word in argument.store(library)]


def _trace_call(call: Call, target: Target) -> Function:
    def body(table: Value, tile: Value, thread: Value) -> None:
        words = (Pointer(table.op, I64) + i for i in range(1 << 16))
        received = tree_map(call.arguments, lambda leaf: _passing(leaf).receive(words, thread))
        call.function(target, tile, *received, **call.constants)

    return trace(body, [ADDRESS, I64, I64])
