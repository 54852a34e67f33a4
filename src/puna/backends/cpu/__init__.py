"""The CPU back end: kernels compiled for this processor, run by native threads, one native call a step."""

from typing import Any

from puna.backends import Memory
from puna.backends.cpu import attention, matmul, recurrent, rows, sampling  # noqa: F401
from puna.backends.cpu.calls import Library
from puna.backends.cpu.lowering import Lowering, lower
from puna.backends.cpu.program import CpuProgram
from puna.backends.cpu.target import Target
from puna.backends.cpu.weights import WeightStore
from puna.backends.cpu.workers import Workers
from puna.graph.build import Graph
from puna.graph.step import Step
from puna.graph.value import Value


class CpuBackend:
    def __init__(self, target: Target, threads: int, mapped: bool = False) -> None:
        self._library = Library(target)
        self._workers = Workers(self._library, threads)
        self._weights = WeightStore(self._library, self._workers, mapped)

    def compile(self, graph: Graph, step: Step, memory: Memory) -> CpuProgram:
        self._weights.load(graph.tensors)
        to, results = Lowering(self._weights, step, memory), dict[Value | None, Any]({None: None})
        for to.value in graph.values:
            results[to.value] = lower(to.value.op, to, *(results[x] for x in to.value.inputs))
        width = graph.result.width if graph.result else 0
        return CpuProgram(to.schedule, self._library, self._workers, results[graph.result], width)
