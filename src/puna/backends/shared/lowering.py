"""Lowering turns each operation of a graph into kernel calls. This is the part that every back end has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from puna.backends.shared.calls import Buffer, Call
from puna.graph.build import Graph
from puna.graph.step import Step
from puna.graph.value import RowKind, Value

T = TypeVar("T")


class Lowering(ABC):
    """The state of one graph's lowering. Methods that return `Any` give a back end's own kind of kernel argument."""

    value: Value  # the one that is being lowered

    def __init__(self, graph: Graph, step: Step) -> None:
        self.graph = graph
        self.step = step
        self._made: dict[Hashable, Any] = {}

    def lower_graph(self, lower: Callable[..., Any]) -> Buffer | None:
        """Call `lower(op, self, *inputs)` for each value in order. Returns the buffer of the graph's result."""
        results: dict[Value | None, Any] = {None: None}
        for value in self.graph.values:
            self.value = value
            results[value] = lower(value.op, self, *(results[x] for x in value.inputs))
        return results[self.graph.result]

    @property
    def kind(self) -> RowKind:
        """Whether the value has a row for each of the step's outputs, or for each of its tokens."""
        return RowKind.OUTPUTS if self.value.rows is RowKind.OUTPUTS else RowKind.TOKENS

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Schedule work that several operations share, such as quantizing an input, only for the first of them."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def each_row(self, kernel: Callable[..., Call], *arguments: Any, **constants: Any) -> Buffer:
        """Compute the value with a kernel that takes a row number, its result, and then these arguments."""
        result = self.rows()
        self.chain(kernel(result, *arguments, **constants))
        return result

    @abstractmethod
    def rows(self, width: int | None = None, dtype: DTypeLike = "f4") -> Buffer:
        """A temporary buffer with the value's rows and, by default, its width."""

    @abstractmethod
    def chain(self, call: Call, work: int | None = None) -> None:
        """Schedule a call for each row, fused with other such calls. `work`, in columns, sizes a GPU's workgroups."""

    @abstractmethod
    def broadcast(self, row: NDArray[np.float32]) -> Any:
        """Reaches a kernel as a `Matrix` in which every row is this one."""

    @abstractmethod
    def table(self, array: NDArray[Any]) -> Any:
        """A constant array with one axis, which reaches a kernel as a `Pointer`."""

    @abstractmethod
    def records(self, name: Literal["tokens", "outputs"]) -> Any:
        """One of the step's structured arrays, which a kernel indexes like `Records`."""

    @abstractmethod
    def input_embeddings(self, first: int) -> Any:
        """The step's input embeddings from a column on, which reach a kernel as a `Matrix`."""

    @abstractmethod
    def read_rows(self, array: NDArray[np.float32]) -> Buffer:
        """A copy of a host array's rows, made in each step."""

    @abstractmethod
    def write_rows(self, x: Buffer, array: NDArray[np.float32]) -> None:
        """Copy a buffer's rows to a host array in each step."""

    def bindable(self, inputs: Sequence[Buffer], others: int) -> list[Buffer]:
        """The value's inputs, in few enough arrays for a kernel that also has `others`."""
        return list(inputs)

    def top_k_work(self, width: int) -> int:
        """The `work` of `Simd.top_k` over so many columns."""
        return width
