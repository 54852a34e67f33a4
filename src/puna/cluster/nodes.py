"""What each node of the cluster has to offer, and where a model's workers are placed."""

import hashlib
import logging
import os
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from puna import __version__
from puna.backends.cpu.target import choose
from puna.errors import ModelNotFoundError, ResourceError
from puna.system import available_memory, usable_cores

log = logging.getLogger("puna")

_SAMPLES = 64
_SAMPLE_BYTES = 4096
_SECONDS_TO_ANSWER = 120


class Survey(NamedTuple):
    version: str
    files: list[str | None]
    processor: str
    cores: int
    memory: int


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    processor: str
    cores: int
    memory: int


@dataclass(frozen=True)
class Placement:
    """A worker's share of a node."""

    node: Node
    threads: int
    memory: int


def on(node_id: str) -> dict[str, Any]:
    """Ray's options for a worker there. It reserves no cores, so that several models can take turns on a node."""
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False), "num_cpus": 0}


def cause(error: BaseException) -> str:
    """One line of the many that Ray gives."""
    inner = getattr(error, "cause", error)
    return type(inner).__name__ if isinstance(inner, ray.exceptions.RayError) else repr(inner)


def _sampled(path: Path) -> str | None:
    """Tells copies of a file from other files, without reading many gigabytes."""
    try:
        with path.open("rb") as file:
            digest = hashlib.sha256(str(size := os.fstat(file.fileno()).st_size).encode())
            for i in range(_SAMPLES):
                file.seek(max(0, size - _SAMPLE_BYTES) * i // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    except OSError:
        return None
    return digest.hexdigest()


def _survey(paths: Sequence[Path]) -> Survey:
    return Survey(__version__, list(map(_sampled, paths)), choose().name, usable_cores(), available_memory())


class Nodes:
    """The nodes that have cores. Each must hold the model's files, at the same paths as here.

    `threads` and `memory`, if given, are for each worker.
    """

    def __init__(self, paths: Sequence[Path], threads: int | None, memory: int | None) -> None:
        self._paths = paths
        self._threads = threads
        self._memory = memory
        self._files = list(map(_sampled, paths))
        self._lock = threading.Lock()
        self._occupied: set[str] = set()
        self.first = self._surveyed(_alive())
        if not self.first:
            raise ResourceError("the cluster has no node with a CPU; start some with ray start")
        if len(kinds := {node.processor for node in self.first}) > 1:
            log.warning("the nodes run different kernels (%s), so results may differ by node", ", ".join(sorted(kinds)))

    def placements(self, count: int) -> list[Placement]:
        """The roomiest nodes first, and more than one worker on a node only when all have one."""
        nodes = sorted(self.first, key=lambda node: -node.memory)
        chosen = [nodes[i % len(nodes)] for i in range(count)]
        sharing = Counter(chosen)
        self._occupied |= {node.id for node in chosen}
        return [self._place(node, sharing[node]) for node in chosen]

    def renewed(self, placements: list[Placement]) -> list[Placement]:
        """Workers on nodes that have gone move to nodes that this model does not use."""
        with self._lock:
            alive = _alive()
            if not (lost := [each for each in placements if each.node.id not in alive]):
                return placements
            spare = self._surveyed({id_: alive[id_] for id_ in alive.keys() - self._occupied})
            gone = dict.fromkeys(placement.node for placement in lost)
            if len(spare) < len(gone):
                raise ResourceError(f"the node {lost[0].node.name} has gone, and none is spare; add one with ray start")
            moves = dict(zip(gone, sorted(spare, key=lambda node: -node.memory)))
            self._occupied |= {node.id for node in moves.values()}
        sharing = Counter(placement.node for placement in lost)
        return [self._place(moves[old.node], sharing[old.node]) if old in lost else old for old in placements]

    def _place(self, node: Node, sharing: int) -> Placement:
        return Placement(node, self._threads or max(1, node.cores // sharing), self._memory or node.memory // sharing)

    def _surveyed(self, entries: dict[str, dict[str, Any]]) -> list[Node]:
        asked = {id_: ray.remote(_survey).options(**on(id_)).remote(self._paths) for id_ in entries}
        return [self._node(entries[id_], answer) for id_, answer in asked.items()]

    def _node(self, entry: dict[str, Any], answer: "ray.ObjectRef[Survey]") -> Node:
        name = entry["NodeManagerAddress"]
        granted = entry["Resources"]
        try:
            found = ray.get(answer, timeout=_SECONDS_TO_ANSWER)
        except ray.exceptions.RayError as error:
            raise ResourceError(f"puna does not run on the node {name} ({cause(error)}); install it there") from error
        if found.version != __version__:
            raise ResourceError(f"the node {name} has puna {found.version}; install {__version__} there too")
        for path, own, theirs in zip(self._paths, self._files, found.files):
            if theirs != own:
                raise ModelNotFoundError(
                    f"the node {name} {'has another file at' if theirs else 'lacks'} {path}; "
                    "copy it to that path, or share its folder"
                )
        cores = min(found.cores, max(1, int(granted["CPU"])))
        memory = min(found.memory, int(granted["memory"]))
        return Node(entry["NodeID"], name, found.processor, cores, memory)


def _alive() -> dict[str, dict[str, Any]]:
    known = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node for node in known if node["Alive"] and node["Resources"].get("CPU")}
