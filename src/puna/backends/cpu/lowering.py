"""Lowering for the CPU, whose kernels read the step's arrays in place."""

from collections.abc import Iterable
from functools import singledispatch
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from puna.backends import Memory
from puna.backends.cpu.calls import Count, Routine, buffer
from puna.backends.cpu.program import PhaseSchedule
from puna.backends.cpu.weights import CpuWeights
from puna.backends.shared.calls import Buffer, Call
from puna.backends.shared.lowering import Lowering
from puna.backends.shared.rows import LOWERINGS, concat
from puna.graph.build import Graph
from puna.graph.step import Step
from puna.graph.value import Op, RowKind


class CpuLowering(Lowering):
    def __init__(self, graph: Graph, step: Step, weights: CpuWeights, memory: Memory) -> None:
        super().__init__(graph, step)
        self.weights = weights
        self.target = weights.library.target
        self.memory = memory
        self.schedule = PhaseSchedule()

    @property
    def count(self) -> Count:
        """How many rows the value has in a step."""
        return self.step.output_count if self.kind is RowKind.OUTPUTS else self.step.token_count

    def addresses(self, routines: Iterable[Routine]) -> NDArray[np.int64]:
        return np.array([self.weights.library.address(routine) for routine in routines], np.int64)

    def rows(self, width: int | None = None, dtype: DTypeLike = "f4") -> Buffer:
        return buffer(self.step.capacity, self.value.width if width is None else width, dtype)

    def chain(self, call: Call, work: int | None = None) -> None:
        self.schedule.each_row(self.count, call)

    def broadcast(self, row: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.lib.stride_tricks.as_strided(row, (2, row.size), (0, 4))

    def table(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def records(self, name: Literal["tokens", "outputs"]) -> NDArray[Any]:
        return getattr(self.step, name)

    def input_embeddings(self, first: int) -> NDArray[np.float32]:
        return self.step.input_embeddings[:, first:]

    def read_rows(self, array: NDArray[np.float32]) -> Buffer:
        return self.each_row(concat, [array], widths=array.shape[1:])

    def write_rows(self, x: Buffer, array: NDArray[np.float32]) -> None:
        self.chain(concat(array, [x], widths=array.shape[1:]))


@singledispatch
def lower(op: Op, to: CpuLowering, *inputs: Any) -> Any:
    """Schedule an operation, and return the buffer or array that will hold its result."""
    raise NotImplementedError(type(op).__name__)


for _lowering in LOWERINGS:
    lower.register(_lowering)
