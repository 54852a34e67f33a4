"""A job on a cluster. Ray Data distributes the requests, and retries those of a worker that dies."""

import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import ray
import ray.data

from puna.api.loading import portable
from puna.batch.requests import Request
from puna.batch.results import Result
from puna.batch.runner import MAX_IN_FLIGHT, BatchRunner
from puna.chat.named import template_source
from puna.cluster.nodes import Nodes
from puna.errors import PunaError, ResourceError
from puna.server.messages import Json
from puna.store import StoredModel

_BLOCK = 16  # requests whose results come back together


class _Worker:
    def __init__(self, model: StoredModel, settings: Json) -> None:
        self._runner = BatchRunner(model, settings)

    def __call__(self, block: dict[str, Any]) -> dict[str, list[bytes]]:
        requests = [msgspec.msgpack.decode(each, type=Request) for each in block["item"]]
        try:
            return {"item": [msgspec.json.encode(result) for result in self._runner.answers(requests)]}
        except PunaError as error:  # raised, it would come back inside pages of Ray's tracebacks
            return {"item": [msgspec.json.encode(str(error))]}


def answers(model: StoredModel, settings: Json, requests: Iterable[Request]) -> Iterator[Result]:
    """Only the model's files need be on the nodes. Requests and results travel through Ray."""
    model, settings, paths = portable(model, settings)
    if "chat_template" in settings:
        settings["chat_template"] = template_source(settings["chat_template"])
    nodes = Nodes(paths, settings.get("threads"), settings.get("memory"))
    placements = nodes.placements(settings.get("replicas", len(nodes.first)))
    own = {name: settings[name] for name in settings.keys() - {"cluster", "replicas", "stages"}}
    own |= {
        "threads": min(each.threads for each in placements),
        "memory": min(each.memory for each in placements),
    }
    cores = min(each.node.cores / sum(other.node == each.node for other in placements) for each in placements)
    _configure()
    items = [msgspec.msgpack.encode(request) for request in requests]
    results = ray.data.from_items(items, override_num_blocks=math.ceil(len(items) / _BLOCK)).map_batches(
        _Worker,
        fn_constructor_args=(model, own),
        num_cpus=math.floor(cores) or cores,
        compute=ray.data.ActorPoolStrategy(
            size=len(placements),
            max_concurrent_calls_per_actor=MAX_IN_FLIGHT // _BLOCK,
            enable_true_multi_threading=True,
        ),
    )
    for block in results.iter_batches(batch_size=None, prefetch_batches=0):
        for item in block["item"]:
            result: Result | str = msgspec.json.decode(item, type=Result | str)
            if isinstance(result, str):
                raise ResourceError(f"a worker cannot load the model: {result}")
            yield result


def _configure() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
