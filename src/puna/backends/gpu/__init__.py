"""The GPU back end: one program of kernels, printed as WGSL or PTX, over a thin driver for each."""

import numpy as np

from puna.backends import Memory
from puna.backends.gpu import attention, matmul, recurrent, sampling  # noqa: F401
from puna.backends.gpu.device import Device, Heap
from puna.backends.gpu.lowering import GpuLowering, lower
from puna.backends.gpu.program import GpuProgram
from puna.backends.gpu.state import DeviceState
from puna.backends.gpu.weights import GpuWeights
from puna.graph.build import Graph
from puna.graph.ops import Sample
from puna.graph.step import Step


class GpuBackend:
    def __init__(self, device: Device) -> None:
        self._heap = Heap(device)
        self._weights = GpuWeights(self._heap)
        self._states: dict[int, DeviceState] = {}  # by the memory that each stands in for, and keeps alive

    def compile(self, graph: Graph, step: Step, memory: Memory) -> GpuProgram:
        state = self._states.setdefault(id(memory), DeviceState(self._heap, memory))
        to = GpuLowering(graph, step, self._heap, self._weights, state)
        rows = to.lower_graph(lower)
        result = np.zeros((step.capacity, graph.result.width if graph.result else 0), np.float32)
        if graph.result and rows:
            to.value = graph.result
            samples = any(isinstance(value.op, Sample) for value in graph.values)
            to.write_rows(rows, result, lambda: not samples or _any_unsampled(step))
        return GpuProgram(to, result)


def _any_unsampled(step: Step) -> bool:
    """Logits from which a token is picked stay on the device."""
    runs = step.tokens["run"][step.outputs["token"][: step.output_count[0]]]
    return not step.sampling["sample"][runs].all()
