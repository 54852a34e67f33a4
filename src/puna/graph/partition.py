"""Cut a graph into segments that run one after another in different places, such as devices or machines.

Values cross through columns of the step's `states`: a segment ends with a `GraphOutput` for each value that a later one
needs, and that one starts with a `GraphInput`. The graph is cut after fusion, so the segments do exactly the same
arithmetic as the whole.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from puna.graph.arena import Lifetime, plan
from puna.graph.build import Graph, ordered, tensors_of
from puna.graph.layout import KVCacheGroup, Layout, Region
from puna.graph.ops import Attention, GraphInput, GraphOutput, SelectOutputs, WriteKVCache
from puna.graph.recurrent import CausalConv, LinearRecurrence
from puna.graph.value import Op, Value, derive

_LAYER = re.compile(r"\bblk\.(\d+)\.")


@dataclass(frozen=True)
class Segment:
    place: int
    graph: Graph  # only the segment that computes the whole graph's result has one
    passed: list[slice]  # the columns of `states` that later segments read, some of which earlier ones wrote


@dataclass(frozen=True)
class Partition:
    segments: list[Segment]
    state_width: int  # the width that the step's `states` must have


def layers(graph: Graph) -> dict[Value, int]:
    """The layer of each operation that has weights. Those before all layers get -1, and the head one past the last."""
    numbers: dict[Value, int | None] = {}
    deep: set[Value] = set()  # what depends on some layer
    for value in graph.values:
        for tensor in tensors_of(value):
            numbers[value] = int(found[1]) if (found := _LAYER.search(tensor.name)) else None
        if numbers.get(value) is not None or not deep.isdisjoint(value.inputs):
            deep.add(value)
    head = 1 + max((number for number in numbers.values() if number is not None), default=-1)
    return {value: (head if value in deep else -1) if number is None else number for value, number in numbers.items()}


def partition(graph: Graph, places: Mapping[Value, int], state_width: int = 0) -> Partition:
    """`places` must place every operation that has weights. The others are placed so as to minimize transfers.

    The first `state_width` columns of the step's `states` are the model's own, and are left to it.
    """
    order = sorted(set(places.values()))
    needs = _needs(graph)
    turns = _turns(needs, {value: order.index(place) for value, place in places.items()}, len(order))
    last_use = dict(turns)
    for value, needed in needs.items():
        last_use |= {x: max(last_use[x], turns[value]) for x in needed}
    lives = {x: Lifetime(x.width, turns[x], last) for x, last in last_use.items() if last > turns[x]}
    offsets, width = plan(lives)
    columns = {x: slice(state_width + offset, state_width + offset + x.width) for x, offset in offsets.items()}
    segments = [
        Segment(
            order[turn % len(order)],
            _segment(graph, [value for value in turns if turns[value] == turn], columns),
            [columns[x] for x, life in lives.items() if life.first <= turn < life.last],
        )
        for turn in sorted(set(turns.values()))
    ]
    return Partition(segments, state_width + width)


def _needs(graph: Graph) -> dict[Value, list[Value]]:
    """The dependencies among the values that are computed in exactly one segment.

    The other values are recomputed by each segment that reads them. They are those without inputs or weights, and KV
    cache writes: a layer that attends to the keys of a layer in another place keeps its own copy of them.
    """
    read = {x for value in graph.values for x in value.inputs}
    needs: dict[Value, list[Value]] = {}
    repeated: dict[Value, list[Value]] = {}
    for value in graph.values:
        repeats = value in read and (isinstance(value.op, WriteKVCache) or not (value.inputs or tensors_of(value)))
        needed = list(dict.fromkeys(y for x in value.inputs for y in repeated.get(x, [x])))
        (repeated if repeats else needs)[value] = needed
    return needs


def _turns(needs: dict[Value, list[Value]], places: dict[Value, int], count: int) -> dict[Value, int]:
    """Assign each operation a turn. The places take turns in a ring, and each operation runs in the earliest it can.

    An operation without a place is then delayed until it is read, unless that would transfer more data.
    """
    turns: dict[Value, int] = {}
    readers: dict[Value, list[Value]] = defaultdict(list)
    for value, needed in needs.items():
        turn = max((turns[x] for x in needed), default=0)
        turns[value] = turn + (places.get(value, turn) - turn) % count
        for x in needed:
            readers[x].append(value)
    for value in reversed(needs):
        later = min((turns[reader] for reader in readers[value]), default=turns[value])
        stateless = value.op.independent or isinstance(value.op, SelectOutputs)
        if value not in places and stateless and later > turns[value]:
            absent = [x for x in needs[value] if all((turns[y] - later) % count for y in (x, *readers[x]))]
            if sum(x.width for x in absent) <= value.width:
                turns[value] = later
    return turns


def _segment(graph: Graph, own: list[Value], columns: dict[Value, slice]) -> Graph:
    new: dict[Value, Value] = {}

    def read(x: Value) -> Value:
        if x not in new:
            new[x] = replace(x, op=GraphInput(columns[x].start), inputs=()) if x in columns else copied(x)
        return new[x]

    def copied(x: Value) -> Value:
        return replace(x, inputs=tuple(map(read, x.inputs)))

    for value in own:
        new[value] = copied(value)
    kept = [derive(GraphOutput(columns[value].start), new[value], width=0) for value in own if value in columns]
    result = new[graph.result] if graph.result and graph.result in own else None
    return Graph(ordered([*(new[value] for value in own), *kept]), result)


def with_own_state(graphs: list[Graph], whole: Layout) -> tuple[list[Graph], Layout]:
    """Rewrite the graphs of one place to use a layout that holds only their part of each page and slot.

    It has the same caches as the whole, some of them empty, so pages and slots have the same numbers in every place.
    """
    empty = [KVCacheGroup(cache.holds, cache.window) for cache in whole.caches]
    layout = replace(whole, caches=empty, slot_floats=0, slot_parts={})
    regions: dict[Region, Region] = {}

    def moved(op: Op) -> Op:
        if isinstance(op, CausalConv | LinearRecurrence):
            return replace(op, slot_offset=layout.add_to_slot(whole.slot_parts[op.slot_offset]))
        if isinstance(op, WriteKVCache | Attention):
            if (old := op.region) not in regions:
                cache = whole.caches[old.cache]
                head = old.head
                sizes = old.heads, head.key_width, head.value_width, head.latent
                regions[old] = layout.add_region(cache.holds, cache.window, *sizes)
            return replace(op, region=regions[old])
        return op

    new: dict[Value, Value] = {}
    for value in (value for graph in graphs for value in graph.values):
        new[value] = replace(value, op=moved(value.op), inputs=tuple(new[x] for x in value.inputs))
    return [Graph([new[x] for x in graph.values], graph.result and new[graph.result]) for graph in graphs], layout
