"""What the modules that turn operations into kernel calls share."""

from collections.abc import Callable, Iterable
from functools import singledispatch
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.backends import Memory
from puna.backends.cpu.calls import Buffer, Call, Count, Routine, buffer
from puna.backends.cpu.program import Schedule
from puna.backends.cpu.weights import WeightStore
from puna.backends.shared.once import Once
from puna.graph.step import Step
from puna.graph.value import Op, RowKind, Value


class Lowering:
    """One graph on its way to a schedule. `value` is the one whose turn it is."""

    value: Value

    def __init__(self, weights: WeightStore, step: Step, memory: Memory) -> None:
        self.weights = weights
        self.target = weights.library.target
        self.step = step
        self.memory = memory
        self.schedule = Schedule()
        self.once = Once()

    @property
    def count(self) -> Count:
        """How many rows the value has in a step."""
        return self.step.output_count if self.value.rows is RowKind.OUTPUTS else self.step.token_count

    def rows(self, width: int | None = None, dtype: Any = "f4") -> Buffer:
        return buffer(self.step.capacity, self.value.width if width is None else width, dtype)

    def each_row(self, kernel: Callable[..., Call], *arguments: Any, **fixed: Any) -> Buffer:
        """Make the value with a kernel that takes a row number, its result, and then these arguments."""
        result = self.rows()
        self.schedule.each_row(self.count, kernel(result, *arguments, **fixed))
        return result

    def addresses(self, routines: Iterable[Routine]) -> NDArray[np.int64]:
        return np.array([self.weights.library.address(routine) for routine in routines], np.int64)


@singledispatch
def lower(op: Op, to: Lowering, *inputs: Any) -> Any:
    """Schedule an operation, and return the buffer or array that will hold its result."""
    raise NotImplementedError(type(op).__name__)
