"""Control flow and the built-in functions of the kernel language."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.kernels.ir import ADDRESS, I64, Function, Op, Type, emit, inside, nested
from puna.kernels.values import Index, Operand, Pointer, Value, Var, alike, apply, constant, element_of


def trace(body: Callable[..., None], parameters: Sequence[Type]) -> Function:
    """Run a Python function on symbolic parameters and record what it does."""
    function = Function([Op("parameter", type) for type in parameters])
    with inside(function.body):
        body(*map(Value, function.parameters))
    return function


def when(condition: Value) -> AbstractContextManager[None]:
    return inside(nested("if", condition.op))


def forever() -> AbstractContextManager[None]:
    """An endless loop, which `break_if` leaves."""
    return inside(nested("loop"))


def break_if(condition: Value) -> None:
    """Leave the nearest loop."""
    with when(condition):
        emit("break", None)


def return_if(condition: Value) -> None:
    with when(condition):
        emit("return", None)


def loop(first: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """Like `range`, but the body is traced once and repeats when the kernel runs."""
    start, stop, step = alike(*((0, first) if stop is None else (first, stop)), step)
    index = Var(start)
    with forever():
        break_if(index >= stop)
        yield index.get()
        index += step


def vectors(width: int, lanes: int) -> Iterator[tuple[Index, int]]:
    """The start and lane count of each vector in `width` elements. The last may be short."""
    if width >= lanes:
        for start in loop(0, width - width % lanes, lanes):
            yield start, lanes
    if width % lanes:
        yield width - width % lanes, width % lanes


def zeros(type: Type) -> Value:
    return constant(type, 0)


def lane_numbers(type: Type) -> Value:
    """The vector 0, 1, 2 and so on."""
    return constant(type, list(range(type.lanes)))


def local(element: Type, count: int) -> Pointer:
    """A small array on the stack."""
    return Pointer(emit("local", ADDRESS, detail=(element, count)), element)


def table(array: NDArray[Any]) -> Pointer:
    """A read-only array that is part of the kernel."""
    return Pointer(Op("table", ADDRESS, detail=array.tobytes()), element_of(array.dtype))


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    a, b = alike(chosen, otherwise)
    lanes = max(a.type.lanes, condition.type.lanes)
    return Value(emit("select", a.type * lanes, condition.op, a.repeat(lanes).op, b.repeat(lanes).op))


def maximum(a: Operand, b: Operand) -> Value:
    """The larger, or `b` if either is not a number."""
    a, b = alike(a, b)
    return select(a > b, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller, or `b` if either is not a number."""
    a, b = alike(a, b)
    return select(a < b, a, b)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once where the processor can. No other float operations are ever fused or reordered."""
    return apply("fma", a, b, c)


def sqrt(x: Value) -> Value:
    return apply("sqrt", x)


def join(a: Value, b: Value) -> Value:
    """One vector of the lanes of two vectors of one type."""
    return Value(emit("join", a.type * (2 * a.type.lanes), a.op, b.op))


def interleave(a: Value, b: Value) -> Value:
    return join(a, b).pick([lane // 2 + lane % 2 * a.type.lanes for lane in range(2 * a.type.lanes)])


def pad(x: Value, lanes: int, filler: float = 0) -> Value:
    """A vector padded to `lanes` with a constant."""
    have = x.type.lanes
    return x if have == lanes else join(x, constant(x.type, filler)).pick([min(i, have) for i in range(lanes)])


def reduce(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Combine a power-of-two number of lanes by halves, always in the same order."""
    while (half := x.type.lanes // 2) > 0:
        x = combine(x.pick(range(half)), x.pick(range(half, 2 * half)))
    return x


def total(x: Value) -> Value:
    return reduce(Value.__add__, x)


def any_lane(mask: Value) -> Value:
    return mask.view(Type("uint", mask.type.lanes)) != 0


def gather(array: Pointer, indices: Value) -> Value:
    return Value(emit("gather", array.element * indices.type.lanes, array.op, indices.op))


def prefetch(pointer: Pointer) -> None:
    """Start to bring a line into the cache. Any address is allowed."""
    emit("prefetch", None, pointer.op)


def pin(x: Value) -> Value:
    """An optimization barrier. Without it, LLVM reorders long integer sums into trees that spill registers."""
    return apply("pin", x)


def intrinsic(name: str, type: Type | None, *operands: Value) -> Op:
    """An instruction that only some processors have."""
    return emit("intrinsic", type, *(x.op for x in operands), detail=name)


def call(function: Value, *arguments: Index | Pointer) -> None:
    """Call the function at an address. Python integers are passed in 64 bits."""
    values = [constant(I64, x) if isinstance(x, int | np.integer) else x for x in arguments]
    emit("call", None, function.op, *(x.op for x in values))


def atomic_load(pointer: Pointer) -> Value:
    return Value(emit("atomic_load", pointer.element, pointer.op))


def atomic_add(pointer: Pointer, amount: Index) -> Value:
    """Add, and return what was there before."""
    return Value(emit("atomic_add", pointer.element, pointer.op, alike(amount)[0].op))


def compare_and_swap(pointer: Pointer, expected: Value, new: Value) -> Value:
    """Store `new` if the address holds `expected`, and return what was there before."""
    return Value(emit("compare_and_swap", pointer.element, pointer.op, expected.op, new.op))
