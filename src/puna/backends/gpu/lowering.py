"""What the modules that turn operations into kernel calls share."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.backends.gpu.calls import Buffer, Call
from puna.backends.gpu.descriptor import Uploader
from puna.backends.gpu.device import Block, Heap
from puna.backends.gpu.schedule import Schedule, Temporary
from puna.backends.gpu.state import State
from puna.backends.gpu.weights import WeightStore
from puna.backends.shared.once import Once
from puna.errors import UnsupportedError
from puna.graph.build import Graph
from puna.graph.step import Step
from puna.graph.value import Op, RowKind, Value
from puna.kernels.ir import F32, Type
from puna.kernels.values import element_of


class Transfer(NamedTuple):
    """The live rows of an array, which a block holds without gaps."""

    block: Block
    array: NDArray[Any]
    rows: RowKind
    needed: Callable[[], bool] = lambda: True


class Lowering:
    """One graph on its way to a schedule. `value` is the one whose turn it is."""

    value: Value

    def __init__(self, graph: Graph, heap: Heap, weights: WeightStore, state: State, step: Step) -> None:
        self.graph = graph
        self.heap = heap
        self.weights = weights
        self.state = state
        self.host = step
        self.traits = heap.device.traits
        self.uploader = Uploader(heap, step)
        self.step = self.uploader.descriptor
        self.schedule = Schedule(heap.device, self.step)
        self.uploads: list[Transfer] = []
        self.downloads: list[Transfer] = []
        self.once = Once()

    @property
    def kind(self) -> RowKind:
        """Which count of the step is the value's number of rows."""
        return RowKind.OUTPUTS if self.value.rows is RowKind.OUTPUTS else RowKind.TOKENS

    def rows(self, width: int | None = None, element: Type = F32) -> Buffer:
        width = self.value.width if width is None else width
        return Buffer(Temporary(4 * width, rows=self.kind), width, 0, element)

    def scratch(self, rows: int, width: int, element: Type = F32) -> Buffer:
        """A buffer whose size is the same in every step."""
        return Buffer(Temporary(4 * rows * width), width, 0, element)

    def constant(self, array: NDArray[Any]) -> Buffer:
        """An array of 32-bit numbers. If it has one axis, it stands for every row."""
        block = self.heap.holding(np.ascontiguousarray(array))
        return Buffer(block, array.shape[1] if array.ndim == 2 else 0, 0, element_of(array.dtype))

    def chain(self, call: Call, width: int | None = None) -> None:
        self.schedule.each_row(self.kind, call, width or self.value.width)

    def each_row(self, kernel: Callable[..., Call], *arguments: Any) -> Buffer:
        """Make the value with a kernel that takes a row number, its result, and then these arguments."""
        result = self.rows()
        self.chain(kernel(result, *arguments))
        return result

    def uploaded(self, array: NDArray[np.float32], needed: Callable[[], bool] = lambda: True) -> Buffer:
        """The rows of an array as they are at the start of each step."""
        rows = self.rows(array.shape[1])
        self.uploads.append(Transfer(rows.block, array, self.kind, needed))
        return rows

    def downloaded(self, array: NDArray[Any], needed: Callable[[], bool] = lambda: True) -> Buffer:
        """Rows that are copied to an array at the end of each step."""
        rows = self.rows(array.shape[1], element_of(array.dtype))
        self.downloads.append(Transfer(rows.block, array, self.kind, needed))
        return rows


@singledispatch
def lower(op: Op, to: Lowering, *inputs: Any) -> Any:
    """Schedule an operation, and return the buffer that will hold its result."""
    raise UnsupportedError(f"the operation {type(op).__name__} has no GPU kernel; use the device 'cpu'")
