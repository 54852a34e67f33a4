"""Dividing a model's layers among stages, by the memory of each."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from puna.engine.memory_plan import STEP_TOKENS, Plan, plan_memory
from puna.engine.prepared_model import PreparedModel
from puna.errors import RequestError, ResourceError, UnsupportedError
from puna.graph.build import Graph, tensors_of
from puna.graph.layout import Layout
from puna.graph.partition import layers, partition, with_own_state
from puna.models.trace import DECODER, TracedModel
from puna.state.kv_cache import bytes_for, page_sizes

# Prepares the model, with the settings that it is given in place of the caller's.
Preparing = partial[PreparedModel]


class Share(NamedTuple):
    """A stage's part, as a model of its own."""

    model: TracedModel
    passed: list[slice]  # the columns of the step's `states` that go on to the next


@dataclass(frozen=True)
class Split:
    cuts: list[int]  # the first layer of each stage but the first
    stages: list[Plan]
    whole: Plan  # its cache is counted as if one process held all of it


def split(model: TracedModel, context: int | None, memories: list[int]) -> Split:
    if model.programs.keys() != {DECODER}:
        raise UnsupportedError("only a decoder that writes from left to right can be split into stages; use replicas")
    cuts = _cuts(model.programs[DECODER], memories)
    parts = [share.model for share in shares(model, cuts)]
    plans = [plan_memory([part], context, memory) for part, memory in zip(parts, memories)]
    # Any one pool may take the whole budget, so a stage must be able to hold its part of each.
    budgets = [(plan.cache_budget, _largest_part(part.layout, model.layout)) for plan, part in zip(plans, parts)]
    budget = min(int(own / part) for own, part in budgets if part)
    longest = min(plan.context for plan in plans)
    fitted = bisect_right(range(1, longest + 1), budget, key=lambda n: bytes_for(model.layout, n, STEP_TOKENS))
    if not fitted:
        raise ResourceError("the stages have no memory left for a cache; use more nodes or a smaller model")
    whole = replace(
        plans[0],
        available=sum(memories),
        weights=sum(plan.weights for plan in plans),
        scratch=sum(plan.scratch for plan in plans),
        cache=bytes_for(model.layout, fitted, STEP_TOKENS),
        cache_budget=budget,
        context=fitted,
        mapped=any(plan.mapped for plan in plans),
    )
    return Split(cuts, plans, whole)


def shares(model: TracedModel, cuts: list[int]) -> list[Share]:
    """The first stage's node also encodes images."""
    decoder = model.programs[DECODER]
    places = {value: bisect_right(cuts, layer) for value, layer in layers(decoder).items()}
    whole = partition(decoder, places, model.layout.state_width)
    assert [segment.place for segment in whole.segments] == list(range(len(cuts) + 1))
    parts = []
    for segment in whole.segments:
        (graph,), layout = with_own_state([segment.graph], model.layout)
        layout.state_width = whole.state_width
        vision = None if segment.place else model.vision
        parts.append(Share(replace(model, programs={DECODER: graph}, layout=layout, vision=vision), segment.passed))
    return parts


def check_context(plan: Plan) -> None:
    """Requests are checked against the context that the model started with, so a worker cannot shorten it."""
    if plan.context < plan.wanted_context:
        raise ResourceError(f"a node lacks the memory for a context of {plan.wanted_context} tokens; add a larger one")


def _cuts(graph: Graph, memories: list[int]) -> list[int]:
    """Each stage's share of the weights comes as near to its share of the memory as whole layers allow."""
    numbers = layers(graph)
    count = max(numbers.values())
    if len(memories) > count:
        raise RequestError(f"the model has {count} layers, so it cannot have {len(memories)} stages; use fewer")
    sizes = [sum(tensor.data.size for tensor in tensors_of(value)) for value in numbers]
    before = np.cumsum(np.bincount(np.array(list(numbers.values())) + 1, sizes))  # the weights before each layer
    cuts = [0]
    for stage, share in enumerate(np.cumsum(memories[:-1]) / sum(memories), 1):
        nearest = int(abs(before - share * before[-1]).argmin())
        cuts.append(min(max(nearest, cuts[-1] + 1), count - len(memories) + stage))
    return cuts[1:]


def _largest_part(own: Layout, whole: Layout) -> float:
    return max(part / size for part, size in zip(page_sizes(own), page_sizes(whole)) if size)
