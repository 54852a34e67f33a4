"""Values, variables and pointers, whose Python operators add operations to the kernel being traced.

A Python number takes the type of the value beside it, and a scalar is repeated to match a vector. Nothing else is
converted unasked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self, overload

import numpy as np

from puna.kernels.ir import ADDRESS, BOOL, I32, I64, Op, Type, emit, for_gpu


def _binary(name: str, swap: bool = False) -> Callable[[Value, Operand], Value]:
    def operator(left: Value, right: Operand) -> Value:
        return apply(name, right, left) if swap else apply(name, left, right)

    return operator


def _comparison(name: str) -> Callable[[Value, Any], Value]:
    def operator(left: Value, right: Operand) -> Value:
        a, b = alike(left, right)
        return Value(emit("compare", BOOL * a.type.lanes, a.op, b.op, detail=name))

    return operator


class Value:
    """A scalar or vector in a register."""

    __array_ufunc__ = None

    def __init__(self, op: Op) -> None:
        assert op.type is not None
        self._op = op
        self.type = op.type

    @property
    def op(self) -> Op:
        return self._op

    __add__ = _binary("add")
    __radd__ = _binary("add", swap=True)
    __sub__ = _binary("sub")
    __rsub__ = _binary("sub", swap=True)
    __mul__ = _binary("mul")
    __rmul__ = _binary("mul", swap=True)
    __truediv__ = _binary("div")
    __rtruediv__ = _binary("div", swap=True)
    __floordiv__ = _binary("div")  # rounds toward zero
    __rfloordiv__ = _binary("div", swap=True)
    __mod__ = _binary("rem")
    __and__ = _binary("and")
    __or__ = _binary("or")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("shr")
    __lt__ = _comparison("lt")
    __le__ = _comparison("le")
    __gt__ = _comparison("gt")
    __ge__ = _comparison("ge")
    __eq__ = _comparison("eq")  # type: ignore[assignment]
    __ne__ = _comparison("ne")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is not known while tracing: use `when` or `select`")

    def __getitem__(self, lane: int) -> Value:
        return self.pick([lane])

    def pick(self, lanes: Sequence[int]) -> Value:
        """A shuffle: the given lanes, in the given order."""
        return Value(emit("pick", self.type * len(lanes), self.op, detail=tuple(lanes)))

    def repeat(self, lanes: int) -> Value:
        """Broadcast a scalar to every lane."""
        return self if self.type.lanes == lanes else self.pick([0] * lanes)

    def to(self, element: Type) -> Value:
        """The same numbers in another type. Floats are cut toward zero to make integers."""
        type = element * self.type.lanes
        return self if type == self.type else Value(emit("convert", type, self.op))

    def view(self, element: Type) -> Value:
        """A bitcast to elements of another type."""
        type = element * (self.type.bits * self.type.lanes // element.bits)
        return self if type == self.type else Value(emit("view", type, self.op))


Operand = Value | float
Index = Value | int


def constant(type: Type, value: float | Sequence[float]) -> Value:
    """A number in every lane, or one number for each."""
    return Value(Op("constant", type, detail=value))


def as_type(type: Type, operand: Operand) -> Value:
    if not isinstance(operand, Value):
        return constant(type, operand)
    if operand.type not in (type, type * 1):
        raise TypeError(f"expected {type}, got {operand.type}")
    return operand.repeat(type.lanes)


def index_type() -> Type:
    """The type of loop counters and of plain integers in the kernel being traced."""
    return I32 if for_gpu.get() else I64


@overload
def to_index(number: Value) -> Value: ...
@overload
def to_index(number: int) -> int: ...
def to_index(number: Index) -> Index:
    return number.to(index_type()) if isinstance(number, Value) else number


def alike(*operands: Operand) -> list[Value]:
    """Promote operands to one type."""
    types = [x.type for x in operands if isinstance(x, Value)] or [index_type()]
    type = max(types, key=lambda t: t.lanes)
    return [as_type(type, operand) for operand in operands]


def apply(name: str, *operands: Operand) -> Value:
    """An operation whose operands and result all have one type."""
    values = alike(*operands)
    return Value(emit(name, values[0].type, *(value.op for value in values)))


class Var(Value):
    """A value that can change, by `set`, `+=` or `-=`. Each use reads what it holds at that point."""

    def __init__(self, initial: Index) -> None:
        (first,) = alike(initial)
        self.type = first.type
        self._slot = emit("local", ADDRESS, detail=(self.type, 1))
        self.set(first)

    @property
    def op(self) -> Op:
        return emit("load", self.type, self._slot)

    def get(self) -> Value:
        """What it holds now, unaffected by later changes."""
        return Value(self.op)

    def set(self, value: Operand) -> None:
        emit("store", None, self._slot, as_type(self.type, value).op)

    def __iadd__(self, other: Operand) -> Self:
        self.set(self + other)
        return self

    def __isub__(self, other: Operand) -> Self:
        self.set(self - other)
        return self


def _advance(op: Op, index: Index, size: int) -> Op:
    offset = index.to(I64) * size if isinstance(index, Value) else constant(I64, index * size)
    return emit("advance", ADDRESS, op, offset.op)


class Pointer:
    """The address of an array. Indices count elements, and are not checked."""

    def __init__(self, op: Op, element: Type) -> None:
        self.op = op
        self.element = element

    @classmethod
    def at(cls, address: Value, element: Type) -> Pointer:
        """The pointer whose address an int64 holds."""
        return cls(emit("convert", ADDRESS, address.op), element)

    def __add__(self, index: Index) -> Pointer:
        return Pointer(_advance(self.op, index, self.element.size), self.element)

    def __getitem__(self, index: Index) -> Value:
        return self.load(index, 1)

    def __setitem__(self, index: Index, value: Operand) -> None:
        """Store a scalar, or all the lanes of a vector."""
        stored = as_type(self.element * (value.type.lanes if isinstance(value, Value) else 1), value)
        emit("store", None, (self + index).op, stored.op)

    def load(self, index: Index, lanes: int) -> Value:
        return Value(emit("load", self.element * lanes, (self + index).op))

    def cast(self, element: Type) -> Pointer:
        return Pointer(self.op, element)

    def follow(self, index: Index, element: Type) -> Pointer:
        """The pointer stored at an index of an array of addresses."""
        return Pointer(self.cast(ADDRESS)[index].op, element)

    @property
    def address(self) -> Value:
        return Value(self.op)


def element_of(dtype: np.dtype[Any]) -> Type:
    kinds: dict[str, Any] = {"f": "float", "i": "int", "u": "uint"}
    return Type(kinds[dtype.kind], dtype.itemsize * 8)


class Records:
    """A NumPy structured array. `records[i].name` reads a field, and assigning to it writes one."""

    def __init__(self, op: Op, dtype: np.dtype[Any]) -> None:
        self.op = op
        self.dtype = dtype

    def __getitem__(self, index: Index) -> Record:
        return Record(_advance(self.op, index, self.dtype.itemsize), self.dtype)


class Record:
    def __init__(self, op: Op, dtype: np.dtype[Any]) -> None:
        vars(self).update(_op=op, _fields=dtype.fields)

    def _pointer(self, name: str) -> Pointer:
        dtype, offset = vars(self)["_fields"][name]
        return Pointer(_advance(vars(self)["_op"], offset, 1), element_of(dtype))

    def __getattr__(self, name: str) -> Value:
        return self._pointer(name)[0]

    def __setattr__(self, name: str, value: Operand) -> None:
        self._pointer(name)[0] = value
