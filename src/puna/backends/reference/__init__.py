"""The NumPy back end. It is slow and plain, and defines what each operation means."""

import numpy as np
from numpy.typing import NDArray

from puna.backends import Memory
from puna.backends.reference import attention, recurrent, sampling  # noqa: F401
from puna.backends.reference.operations import OpContext, compute
from puna.graph.build import Graph
from puna.graph.step import Step
from puna.graph.value import Value


class ReferenceProgram:
    def __init__(self, graph: Graph, step: Step, memory: Memory) -> None:
        self.graph = graph
        self.step = step
        self.memory = memory

    def run(self) -> NDArray[np.float32]:
        results: dict[Value | None, NDArray[np.float32]] = {None: np.zeros((0, 0), np.float32)}
        for value in self.graph.values:
            context = OpContext(self.step, self.memory, value.width, value.rows)
            with np.errstate(over="ignore"):
                result = compute(value.op, context, *map(results.get, value.inputs))
            results[value] = result.astype(np.float32)
        return results[self.graph.result]


class ReferenceBackend:
    def compile(self, graph: Graph, step: Step, memory: Memory) -> ReferenceProgram:
        return ReferenceProgram(graph, step, memory)
