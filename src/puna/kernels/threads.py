"""The kernel language on a GPU, where the threads of a workgroup run one function on scalars and share some memory.

Only what both CUDA and WebGPU have is here. All memory is arrays of 32-bit words, there are no 64-bit numbers, and an
integer that is divided is never negative. Only `mma` depends on warps.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.kernels.ir import ADDRESS, F32, I32, U32, Function, Op, Type, emit, for_gpu
from puna.kernels.language import trace
from puna.kernels.values import Index, Operand, Pointer, Record, Value, as_type, element_of

QUAD = 4  # words in the widest load, of 16 bytes
WARP = 32  # threads that execute one MMA together
WRITES = ("write", "atomic_add", "atomic_max")  # the operations that change the array that is their operand


@dataclass(frozen=True)
class Kernel:
    """Each parameter of the function is an array."""

    function: Function
    threads: int  # in a workgroup

    def operations(self) -> Iterator[Op]:
        waiting = list(self.function.body)
        while waiting:
            yield (op := waiting.pop())
            waiting += op.body or ()

    def written(self) -> set[Op]:
        return {op.operands[0] for op in self.operations() if op.name in WRITES}


def trace_kernel(body: Callable[[list[Op]], None], arrays: int, threads: int) -> Kernel:
    token = for_gpu.set(True)
    try:
        return Kernel(trace(lambda *values: body([x.op for x in values]), [ADDRESS] * arrays), threads)
    finally:
        for_gpu.reset(token)


class Words(Pointer):
    """A pointer into an array. An access of several words must be aligned to their number."""

    def __init__(self, op: Op, element: Type, start: Index = 0) -> None:
        super().__init__(op, element)
        self.start = start

    def __add__(self, index: Index) -> "Words":
        return Words(self.op, self.element, self.start + index)

    def _index(self, index: Index) -> Op:
        return as_type(I32, self.start + index).op

    def __getitem__(self, index: Index) -> Value:
        return Value(emit("read", U32, self.op, self._index(index))).view(self.element)

    def __setitem__(self, index: Index, value: Operand) -> None:
        self.put(index, [value])

    def load(self, index: Index, lanes: int) -> Value:
        assert lanes == 1
        return self[index]

    def quad(self, index: Index) -> list[Value]:
        words = Value(emit("read", U32 * QUAD, self.op, self._index(index)))
        return [words[i].view(self.element) for i in range(QUAD)]

    def put(self, index: Index, values: Sequence[Operand]) -> None:
        """Store one word, or a quad."""
        emit("write", None, self.op, self._index(index), *(as_type(self.element, x).view(U32).op for x in values))

    def cast(self, element: Type) -> "Words":
        return Words(self.op, element, self.start)

    def atomic_add(self, index: Index, amount: Index) -> Value:
        """Add to an integer, and return what was there before."""
        return self._atomic("atomic_add", index, amount)

    def atomic_max(self, index: Index, least: Index) -> Value:
        """Take the maximum of two integers that are not negative, and return what was there before."""
        return self._atomic("atomic_max", index, least)

    def _atomic(self, name: str, index: Index, x: Index) -> Value:
        return Value(emit(name, U32, self.op, self._index(index), as_type(I32, x).view(U32).op)).view(I32)


class Fields(Record):
    """One record of a NumPy structured array."""

    def __init__(self, array: Words, dtype: np.dtype[Any], index: Index) -> None:
        vars(self).update(_words=array + index * (dtype.itemsize // 4), _fields=dtype.fields)

    def _pointer(self, name: str) -> Words:
        dtype, offset = vars(self)["_fields"][name]
        return (vars(self)["_words"] + offset // 4).cast(element_of(dtype))

    def halves(self, name: str) -> tuple[Value, Value]:
        """The low and the high word of a 64-bit field."""
        words = self._pointer(name).cast(U32)
        return words[0], words[1]


def shared(element: Type, count: int) -> Words:
    """An array in the workgroup's shared memory."""
    return Words(emit("shared", ADDRESS, detail=-(-count // QUAD) * QUAD), element)


def constants(array: NDArray[np.uint32]) -> Words:
    return Words(Op("table", ADDRESS, detail=array.tobytes()), U32)


def thread_id() -> Value:
    return Value(emit("thread", I32))


def workgroup_id(axis: int) -> Value:
    """The workgroup's index along one of the three axes of the launch's grid."""
    return Value(emit("workgroup", I32, detail=axis))


def barrier(storage: bool = False) -> None:
    """Wait for the whole workgroup, and see its writes to shared arrays or, with `storage`, to all arrays."""
    emit("barrier", None, detail=storage)


def uniform_load(array: Words) -> Value:
    """Read a shared array's first word between two barriers. WebGPU lets only such a value control a barrier."""
    return Value(emit("uniform_load", U32, array.op)).view(array.element)


def four_bytes(numbers: Sequence[Value]) -> Value:
    """A word of the low bytes of four integers."""
    a, b, c, d = ((number.view(U32) & 255) << 8 * i for i, number in enumerate(numbers))
    return a | b | c | d


def dp4a(a: Value, b: Value, total: Value) -> Value:
    """A total plus the products of the four signed bytes of two words."""
    return Value(emit("dp4a", I32, a.op, b.op, total.op))


def half_of(word: Value, which: int = 0) -> Value:
    """The low or the high float16 of a word."""
    return Value(emit("half_of", F32, word.op, detail=which))


def two_halves(low: Value, high: Value) -> Value:
    """A word of two float16. WebGPU may round them either way, and the numbers must be within their range."""
    return Value(emit("two_halves", U32, low.op, high.op))


def translate(table: Sequence[int], word: Value) -> Value:
    """Replace each byte, which is under 16, by its entry in a table of 16."""
    return Value(emit("translate", U32, word.op, detail=np.array(table, np.uint8).view("<u4").tolist()))


def mma(a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    """A tensor core's matrix multiply-accumulate (MMA): sums [16, 8] + a [16, 16] times b [8, 16] transposed.

    Thread 4 * g + t of a warp has words of two float16. Its `a` are words t of rows g and g + 8, then words t + 4 of
    those rows. Its `b` are words t and t + 4 of row g. Its sums are columns 2t and 2t + 1 of row g, then of row g + 8.
    """
    result = Value(emit("mma", F32 * 4, *(x.op for x in (*a, *b, *sums))))
    return [result[i] for i in range(4)]
