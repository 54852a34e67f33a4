"""The CPU back end. Kernels are compiled for this processor, and a thread pool runs each step in one native call."""

import functools
import logging
import threading

from puna.backends import Memory
from puna.backends.cpu import attention, matmul, recurrent, sampling  # noqa: F401
from puna.backends.cpu.calls import Library
from puna.backends.cpu.lowering import CpuLowering, lower
from puna.backends.cpu.program import CpuProgram
from puna.backends.cpu.target import Target, choose, supported
from puna.backends.cpu.thread_pool import ThreadPool
from puna.backends.cpu.weight_cache import WeightCache
from puna.backends.cpu.weights import CpuWeights
from puna.errors import UnsupportedError
from puna.graph.build import Graph
from puna.graph.step import Step
from puna.system import Reserved

log = logging.getLogger("puna")


def checked_target() -> Target:
    """The chosen target if its kernels agree with the reference, which is tried once for each machine and version."""
    target = choose()

    def fault() -> bytes:
        from puna.backends.cpu.check import verify

        try:
            verify(target)
        except UnsupportedError as error:
            return str(error).encode()
        return b""

    if problem := Library(target).cache.fetch("the check against the reference", fault):
        log.warning("%s, so the slow portable ones are used; please report this", problem.decode())
        return supported()[-1]
    return target


class CpuBackend:
    def __init__(self, target: Target, threads: int, weight_cache: WeightCache | None = None) -> None:
        self._library = Library(target)
        self._pool = ThreadPool(self._library, threads)
        self._weights = CpuWeights(self._library, self._pool, weight_cache)
        self._shared_arena = functools.cache(Reserved)
        self.compiler_lock = threading.Lock()

    def compile(self, graph: Graph, step: Step, memory: Memory) -> CpuProgram:
        with self.compiler_lock:
            return self._compile(graph, step, memory)

    def _compile(self, graph: Graph, step: Step, memory: Memory) -> CpuProgram:
        self._weights.load(graph.tensors)
        to = CpuLowering(graph, step, self._weights, memory)
        result = to.lower_graph(lower)
        width = graph.result.width if graph.result else 0
        # Nothing outlasts a run of a graph with no result, so the many like segments of a model can share memory.
        reserve = Reserved if graph.result else self._shared_arena
        return CpuProgram(to.schedule, self._library, self._pool, result, width, reserve)
