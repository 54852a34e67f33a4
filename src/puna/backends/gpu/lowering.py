"""Lowering for a GPU, which also lists what must be copied to and from the device in each step."""

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from puna.backends.gpu.descriptor import StepRecords, Uploader
from puna.backends.gpu.device import Block, Heap
from puna.backends.gpu.schedule import LaunchSchedule, TableBuffer, Temporary
from puna.backends.gpu.state import DeviceState
from puna.backends.gpu.weights import GpuWeights
from puna.backends.shared.calls import Buffer, Call
from puna.backends.shared.lowering import Lowering
from puna.backends.shared.rows import LOWERINGS, concat
from puna.errors import UnsupportedError
from puna.graph.build import Graph
from puna.graph.step import Step
from puna.graph.value import Op, RowKind

_MAX_TOP_K_WIDTH = 4096  # since its work grows with the square of the width


class Transfer(NamedTuple):
    """A copy between a step's rows of a host array and a block, which holds them without gaps."""

    block: Block
    array: NDArray[Any]
    rows: RowKind
    needed: Callable[[], bool] = lambda: True


class GpuLowering(Lowering):
    def __init__(self, graph: Graph, step: Step, heap: Heap, weights: GpuWeights, state: DeviceState) -> None:
        super().__init__(graph, step)
        self.heap = heap
        self.weights = weights
        self.state = state
        self.traits = heap.device.traits
        self.uploader = Uploader(heap, step)
        self.descriptor = self.uploader.descriptor
        self.schedule = LaunchSchedule(heap.device, self.descriptor)
        self.uploads: list[Transfer] = []
        self.downloads: list[Transfer] = []

    def rows(self, width: int | None = None, dtype: DTypeLike = "f4") -> Buffer:
        width = self.value.width if width is None else width
        return Buffer(Temporary(4 * width, stride=width, rows=self.kind), np.dtype(dtype))

    def scratch(self, rows: int, width: int, dtype: DTypeLike = "f4") -> Buffer:
        """A temporary buffer whose size is the same in every step."""
        return Buffer(Temporary(4 * rows * width, stride=width), np.dtype(dtype))

    def chain(self, call: Call, work: int | None = None) -> None:
        self.schedule.each_row(self.kind, call, work or self.value.width)

    def constant(self, array: NDArray[Any]) -> Buffer:
        """An array of 32-bit numbers on the device. If it has one axis, every row of the buffer is that array."""
        return Buffer(self.heap.upload(np.ascontiguousarray(array)), array.dtype)

    def broadcast(self, row: NDArray[np.float32]) -> Buffer:
        return self.constant(row)

    def table(self, array: NDArray[Any]) -> Buffer:
        return TableBuffer(self.constant(array).storage, array.dtype)

    def records(self, name: Literal["tokens", "outputs"]) -> StepRecords:
        return StepRecords(self.descriptor, name)

    def input_embeddings(self, first: int) -> Buffer:
        step = self.step

        def needed() -> bool:
            return bool(step.tokens["has_embeddings"][: step.token_count[0]].any())

        return self.once("input embeddings", lambda: self.read_rows(step.input_embeddings, needed)) + first

    def read_rows(self, array: NDArray[np.float32], needed: Callable[[], bool] = lambda: True) -> Buffer:
        rows = self.rows(array.shape[1])
        self.uploads.append(Transfer(rows.storage, array, self.kind, needed))
        return rows

    def write_rows(self, x: Buffer, array: NDArray[np.float32], needed: Callable[[], bool] = lambda: True) -> None:
        width = array.shape[1]
        if x.storage.stride == width:
            self.downloads.append(Transfer(x.storage, array, self.kind, needed))
        else:
            self.chain(concat(self.downloaded(array, needed), [x], widths=(width,)), width)

    def downloaded(self, array: NDArray[Any], needed: Callable[[], bool] = lambda: True) -> Buffer:
        """A new buffer whose rows are copied to a host array at the end of each step."""
        rows = self.rows(array.shape[1], array.dtype)
        self.downloads.append(Transfer(rows.storage, array, self.kind, needed))
        return rows

    def bindable(self, inputs: Sequence[Buffer], others: int) -> list[Buffer]:
        """A kernel may bind only a few arrays, so the inputs beyond that are first copied into one."""
        room = self.traits.arrays - others
        if len({x.storage for x in inputs}) <= room:
            return list(inputs)
        widths = [x.width for x in self.value.inputs[room - 1 :]]
        joined = self.rows(sum(widths))
        copies = [joined + sum(widths[:i]) for i in range(len(widths))]
        for copy, x, width in zip(copies, inputs[room - 1 :], widths):
            self.chain(concat(copy, [x], widths=(width,)))
        return [*inputs[: room - 1], *copies]

    def top_k_work(self, width: int) -> int:
        if width > _MAX_TOP_K_WIDTH:
            raise UnsupportedError(
                f"a GPU chooses among at most {_MAX_TOP_K_WIDTH} experts, not {width}; use the device 'cpu'"
            )
        return 4 * width  # which asks for a thread for each column


@singledispatch
def lower(op: Op, to: GpuLowering, *inputs: Any) -> Any:
    """Schedule an operation, and return the buffer that will hold its result."""
    raise UnsupportedError(f"the operation {type(op).__name__} has no GPU kernel; use the device 'cpu'")


for _lowering in LOWERINGS:
    lower.register(_lowering)
