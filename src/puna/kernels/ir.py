"""The kernel IR: typed operations in nested blocks. It is printed as LLVM IR for CPUs and PTX, or as WGSL."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal

ENTRY = "kernel"  # the name of the kernel's function in every printed form


@dataclass(frozen=True)
class Type:
    kind: Literal["float", "int", "uint", "bool", "pointer"]
    bits: int
    lanes: int = 1

    def __repr__(self) -> str:
        return f"{self.kind}{self.bits}" + (f"x{self.lanes}" if self.lanes > 1 else "")

    def __mul__(self, lanes: int) -> "Type":
        """The vector of this many of the same element."""
        return replace(self, lanes=lanes)

    @property
    def size(self) -> int:
        return self.bits // 8 * self.lanes


BOOL = Type("bool", 1)
ADDRESS = Type("pointer", 64)
I8, I16, I32, I64 = (Type("int", bits) for bits in (8, 16, 32, 64))
U8, U16, U32 = (Type("uint", bits) for bits in (8, 16, 32))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))


@dataclass(eq=False, slots=True)
class Op:
    """One operation, which also stands for its result. `if` and `loop` have a body; `break` leaves the nearest loop."""

    name: str
    type: Type | None
    operands: tuple["Op", ...] = ()
    detail: Any = None
    body: list["Op"] | None = None


@dataclass
class Function:
    parameters: list[Op]
    body: list[Op] = field(default_factory=list)


_block: ContextVar[list[Op]] = ContextVar("block")
# Whether the kernel being traced is for a GPU, whose plain integers have 32 bits and which has an exponential.
for_gpu = ContextVar("for_gpu", default=False)


def emit(name: str, type: Type | None, *operands: Op, detail: Any = None) -> Op:
    """Append an operation to the block being traced."""
    op = Op(name, type, operands, detail)
    _block.get().append(op)
    return op


@contextmanager
def inside(body: list[Op]) -> Iterator[None]:
    token = _block.set(body)
    try:
        yield
    finally:
        _block.reset(token)


def nested(name: str, *operands: Op) -> list[Op]:
    """Append an operation that has a body, and return the body."""
    op = emit(name, None, *operands)
    op.body = []
    return op.body


class Deferred:
    """Pure operations that are traced early but emitted at their first use, which lowers register pressure."""

    def __init__(self) -> None:
        self._waiting: set[Op] = set()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        body: list[Op] = []
        with inside(body):
            yield
        self._waiting.update(body)

    def need(self, op: Op) -> None:
        if op in self._waiting:
            self._waiting.remove(op)
            for operand in op.operands:
                self.need(operand)
            _block.get().append(op)
