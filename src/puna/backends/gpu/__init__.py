"""The GPU back end: one program of kernels, printed as WGSL or PTX, over a thin driver for each."""

from typing import Any

import numpy as np

from puna.backends import Memory
from puna.backends.gpu import attention, matmul, recurrent, rows, sampling  # noqa: F401
from puna.backends.gpu.device import Device, Heap
from puna.backends.gpu.lowering import Lowering, lower
from puna.backends.gpu.program import GpuProgram
from puna.backends.gpu.state import State
from puna.backends.gpu.weights import WeightStore
from puna.graph.build import Graph
from puna.graph.ops import Sample
from puna.graph.step import Step
from puna.graph.value import Value


class GpuBackend:
    def __init__(self, device: Device) -> None:
        self._heap = Heap(device)
        self._weights = WeightStore(self._heap)
        self._states: dict[int, State] = {}  # by the memory that each stands in for, and keeps alive

    def compile(self, graph: Graph, step: Step, memory: Memory) -> GpuProgram:
        state = self._states.setdefault(id(memory), State(self._heap, memory))
        to = Lowering(graph, self._heap, self._weights, state, step)
        results = dict[Value, Any]()
        for to.value in graph.values:
            results[to.value] = lower(to.value.op, to, *(results[x] for x in to.value.inputs))
        result = np.zeros((step.capacity, graph.result.width if graph.result else 0), np.float32)
        if graph.result:
            to.value = graph.result
            samples = any(isinstance(value.op, Sample) for value in graph.values)
            rows.download(to, results[graph.result], result, lambda: not samples or _any_unsampled(step))
        return GpuProgram(to, result)


def _any_unsampled(step: Step) -> bool:
    """Logits from which a token is picked stay on the device."""
    runs = step.tokens["run"][step.outputs["token"][: step.output_count[0]]]
    return not step.sampling["sample"][runs].all()
