"""From a model's files to its workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from puna.cluster.ray_init import join
from puna.cluster.stage_split import Preparing, split
from puna.engine.engine import EngineClient
from puna.engine.loading import warn_of
from puna.engine.prepared_model import PreparedModel
from puna.errors import RequestError, UnsupportedError
from puna.validation import Positive, checked

_AMPLE = 1 << 50  # bytes
_MOST_WORKERS = 1024


class Spread(msgspec.Struct, frozen=True):
    cluster: str
    replicas: Positive | None
    stages: Positive | None


def prepare(
    preparing: Preparing, paths: Sequence[Path], asked: Mapping[str, Any]
) -> tuple[PreparedModel, Callable[[], EngineClient]]:
    """The model with the plan of its smallest replica, whose context all of them take, and what starts the workers."""
    spread = checked(asked, Spread, "setting")
    stages = spread.stages or 1
    given = preparing.keywords
    if (spread.replicas or 1) * stages > _MOST_WORKERS:
        raise RequestError(f"replicas times stages may be up to {_MOST_WORKERS}; use fewer")
    if stages > 1:
        if given["draft"]:
            raise UnsupportedError("a model in stages takes no draft model; leave one or the other out")
        if given["device"] not in ("auto", "cpu"):
            raise UnsupportedError("stages run on the CPU; leave out the device, or use replicas")
        preparing = partial(preparing, device="cpu")
    # A model that cannot be planned fails here, before a cluster is started.
    _plan(preparing, [checked(given["memory"] or _AMPLE, int, "memory")] * stages)
    join(spread.cluster)
    from puna.cluster.nodes import Nodes
    from puna.cluster.replicas import Replicas

    nodes = Nodes(paths, given["threads"], given["memory"])
    placements = nodes.placements((spread.replicas or (1 if stages > 1 else len(nodes.first))) * stages)
    groups = [placements[first : first + stages] for first in range(0, len(placements), stages)]
    kinds = {tuple(placement.memory for placement in group) for group in groups}
    prepared = min((_plan(preparing, list(kind)) for kind in kinds), key=lambda each: each.plan.context)
    warn_of(prepared.plan)
    fixed = partial(preparing, context=prepared.plan.context)
    return prepared, partial(Replicas, fixed, nodes, groups, diffusion=bool(prepared.models[0].diffusion))


def _plan(preparing: Preparing, memories: list[int]) -> PreparedModel:
    preparing = partial(preparing, device="cpu", gpu_memory=None)  # this machine's GPUs say nothing of the nodes'
    if len(memories) == 1:
        return preparing(memory=memories[0])
    prepared = preparing(memory=sum(memories), speculate=False)
    return replace(prepared, plan=split(prepared.models[0], prepared.settings.context, memories).whole)
