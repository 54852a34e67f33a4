"""Symbolic values. Each is a matrix with a row for every token of a step, and remembers how it was made."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from puna.errors import ModelFileError


class RowKind(Enum):
    TOKENS = "the tokens of a step"
    OUTPUTS = "the tokens whose results were asked for"
    SOURCE = "the tokens that the encoder of an encoder-decoder model reads"
    CONSTANT = "one row, the same for every token"


class Op:
    """An operation. Its fields are its settings; its inputs belong to the value that it makes."""

    independent: ClassVar[bool] = True  # each row of the result needs only that row of the inputs


@dataclass(frozen=True, eq=False)
class Constant(Op):
    row: NDArray[np.float32]


# A formula is the number of an input, a float, or the name of a function followed by its arguments.
Formula = int | float | tuple["str | Formula", ...]
FUNCTIONS = ("add", "sub", "mul", "div", "max", "min", "exp", "sigmoid", "softplus", "tanh", "erf")


def evaluate(formula: Formula, inputs: Sequence[Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
    if isinstance(formula, tuple):
        name, *arguments = formula
        return functions[str(name)](*(evaluate(x, inputs, functions) for x in arguments if not isinstance(x, str)))
    return inputs[formula] if isinstance(formula, int) else formula


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """A formula, applied to each element. An input of one column is broadcast."""

    formula: Formula


@dataclass(frozen=True, eq=False)
class Columns(Op):
    indices: NDArray[np.int32]


def require(condition: object, problem: str) -> None:
    """Raise `ModelFileError` unless the condition holds.

    Sizes come from the model's file, so a mismatch is its fault.
    """
    if not condition:
        raise ModelFileError(f"the model's settings contradict each other: {problem}")


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    op: Op
    inputs: tuple[Value, ...]
    width: int
    rows: RowKind

    def __add__(self, other: Value | float) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Value | float) -> Value:
        return apply("sub", self, other)

    def __mul__(self, other: Value | float) -> Value:
        return self if other == 1 else apply("mul", self, other)

    def __truediv__(self, other: Value | float) -> Value:
        return self if other == 1 else apply("div", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def columns(self, indices: ArrayLike) -> Value:
        flat = np.asarray(indices, np.int32).ravel()
        require(flat.size and flat.min() >= 0 and flat.max() < self.width, f"a column is outside {self.width}")
        return derive(Columns(flat), self, width=flat.size)

    def split(self, *widths: int, groups: int = 1) -> list[Value]:
        """Split the columns into parts of these widths.

        With `groups`, each group (such as a head) holds a slice of every part.
        """
        require(sum(widths) == self.width, f"{self.width} columns do not split into {widths}")
        require(all(width % groups == 0 for width in widths), f"{widths} columns do not form {groups} groups")
        ends = np.cumsum(widths[:-1]) // groups
        return [self.columns(part) for part in np.hsplit(np.arange(self.width).reshape(groups, -1), ends)]


def derive(op: Op, *inputs: Value, width: int | None = None) -> Value:
    """The result of an operation on values with the same rows. Its width defaults to the first input's."""
    (rows,) = {x.rows for x in inputs} - {RowKind.CONSTANT}
    return Value(op, inputs, inputs[0].width if width is None else width, rows)


def constant(row: ArrayLike) -> Value:
    flat = np.ascontiguousarray(row, np.float32).ravel()
    return Value(Constant(flat), (), flat.size, RowKind.CONSTANT)


def apply(function: str, *arguments: Value | float) -> Value:
    """One of `FUNCTIONS`, element by element."""
    assert function in FUNCTIONS
    inputs: Sequence[Value] = [x for x in arguments if isinstance(x, Value)]
    width = max(x.width for x in inputs)
    require(all(x.width in (1, width) for x in inputs), f"widths {[x.width for x in inputs]} differ")
    formula = (function, *(inputs.index(x) if isinstance(x, Value) else float(x) for x in arguments))
    return derive(Elementwise(formula), *inputs, width=width)
