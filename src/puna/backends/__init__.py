"""Back ends run graphs. None of them knows which model a graph came from."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from puna.graph.build import Graph
from puna.graph.keepers import Keeper
from puna.graph.step import Step


class Memory(NamedTuple):
    """Where sequences keep their state."""

    pages: Sequence[NDArray[np.uint8]]  # [page, byte] for each cache
    slots: NDArray[np.float32]  # [slot, number]
    # For each cache and then the slots. A back end that does not use the arrays above adds what it uses instead.
    keepers: Sequence[list[Keeper]] = ()


class Program(Protocol):
    def run(self) -> NDArray[np.float32]:
        """Do the step as it now stands. The graph's result has a row for each output, and lasts until the next run."""


class Backend(Protocol):
    def compile(self, graph: Graph, step: Step, memory: Memory) -> Program: ...
