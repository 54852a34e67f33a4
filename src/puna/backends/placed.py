"""Run a graph that is split among several back ends. Values pass between them through host memory."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from puna.backends import Backend, Memory, Program
from puna.graph.build import Graph
from puna.graph.partition import partition
from puna.graph.step import Step
from puna.graph.storage import HostStorage, state_of
from puna.graph.value import Value

HOST = 0  # the place whose back end keeps its state in the arrays of a `Memory`


class PlacedProgram:
    def __init__(self, programs: list[Program], result_index: int, step: Step, wider: Step) -> None:
        self._programs = programs
        self._result_index = result_index
        self._step = step
        self._states = wider.states[:, : step.states.shape[1]]

    def run(self) -> NDArray[np.float32]:
        rows = slice(self._step.token_count[0])
        self._states[rows] = self._step.states[rows]
        results = [program.run() for program in self._programs]
        self._step.states[rows] = self._states[rows]
        return results[self._result_index]


class PlacedBackend:
    """`places` maps each value that has weights or state, and perhaps others, to the key of a back end."""

    def __init__(self, backends: Mapping[int, Backend], places: Mapping[Value, int]) -> None:
        self._backends = backends
        self._places = places
        # A graph that reads hidden states has other values, made by the same operations.
        self._by_operation = {id(value.op): place for value, place in places.items()}

    def compile(self, graph: Graph, step: Step, memory: Memory) -> Program:
        known = [value for value in graph.values if id(value.op) in self._by_operation]
        places = {value: self._places.get(value, self._by_operation[id(value.op)]) for value in known}
        used = set(places.values()) or {max(self._backends)}
        if len(used) == 1:
            return self._compile(used.pop(), graph, step, memory)
        cut = partition(graph, places, step.states.shape[1])
        wider = copy.copy(step)
        wider.states = np.zeros((step.capacity, cut.state_width), np.float32)
        programs = [self._compile(segment.place, segment.graph, wider, memory) for segment in cut.segments]
        result_index = next((i for i, segment in enumerate(cut.segments) if segment.graph.result), -1)
        return PlacedProgram(programs, result_index, step, wider)

    def _compile(self, place: int, graph: Graph, step: Step, memory: Memory) -> Program:
        if place == HOST and memory.storages:
            arrays: Sequence[NDArray[np.uint8]] = [*memory.pages, memory.state_slots.view(np.uint8)]
            for pool, span in filter(None, map(state_of, graph.values)):
                if not any(isinstance(other, HostStorage) and other.span == span for other in memory.storages[pool]):
                    memory.storages[pool].append(HostStorage(arrays[pool], span))
        return self._backends[place].compile(graph, step, memory)
