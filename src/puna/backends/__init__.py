"""Back ends run graphs. None of them knows which model a graph came from."""

import threading
from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from puna.graph.build import Graph
from puna.graph.step import Step
from puna.graph.storage import PageStorage


class Memory(NamedTuple):
    """The KV caches and the recurrent state of all sequences."""

    pages: Sequence[NDArray[np.uint8]]  # [page, byte] for each cache
    state_slots: NDArray[np.float32]  # [slot, number]
    # For each cache and then the slots. A back end that does not use the arrays above adds what it uses instead.
    storages: Sequence[list[PageStorage]] = ()


class Program(Protocol):
    def run(self) -> NDArray[np.float32]:
        """Run the step as it is filled in. The result has a row for each output, and is valid until the next run."""


@runtime_checkable
class Pausable(Protocol):
    """A program that can stop in mid-step, while others run."""

    def slices(self, parts: int) -> Generator[None, None, NDArray[np.float32]]:
        """Like `run`, but splits each phase into `parts` and yields after each."""


@runtime_checkable
class Concurrent(Protocol):
    """A back end with which one thread may compile while another runs programs."""

    compiler_lock: threading.Lock


class Backend(Protocol):
    def compile(self, graph: Graph, step: Step, memory: Memory) -> Program: ...
