"""Fused attention over paged keys and values.

Keys are taken in blocks that start at fixed indices. A query's softmax over one block gives a partial result, and the
partials are merged in order. So the bits are the same whether one thread merges them as it goes, which suits a long
run of queries, or many threads each take a block and the merging comes after, which suits decoding.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from puna.backends.cpu.attention_plan import BLOCK, SPARE_PARTIALS, Plan
from puna.backends.cpu.cache import Cached, Paged
from puna.backends.cpu.calls import buffer
from puna.backends.cpu.lowering import CpuLowering, lower
from puna.backends.cpu.prefetching import Rotation
from puna.backends.cpu.target import Target
from puna.backends.shared.calls import Buffer, Matrix, kernel
from puna.graph import ops
from puna.graph.layout import PAGE, Head
from puna.kernels import maths
from puna.kernels.ir import F32, I32
from puna.kernels.language import (
    fma,
    lane_numbers,
    loop,
    maximum,
    minimum,
    reduce,
    select,
    total,
    vectors,
    when,
    zeros,
)
from puna.kernels.values import Index, Pointer, Record, Value, Var, constant

_QUERIES = 48  # in one item, all of which read a block while it is in the cache
_NOTHING = -1e30  # the peak score of a partial that has seen no key


class Shape(NamedTuple):
    head: Head
    group: int  # query heads that share a key head
    scale: float
    softcap: float | None


class _Bias(NamedTuple):
    """Relative biases, with a vector's length of the outermost ones added at each end."""

    table: Any
    reach: Any


class _Query(NamedTuple):
    vector: Pointer
    head: Value
    sight: Record
    partial: Pointer


def _partial_floats(head: Head) -> int:
    """A partial is the weighted sum of values, then the peak score, then the sum of the weights."""
    return -(-(head.value_width + 2) // 16) * 16


def _merge(target: Target, into: Pointer, part: Pointer, width: int) -> None:
    peak = maximum(into[width], part[width])
    old = maths.exp(into[width] - peak)
    new = maths.exp(part[width] - peak)
    for at, lanes in vectors(width, target.lanes):
        into[at] = fma(into.load(at, lanes), old, part.load(at, lanes) * new)
    into[width], into[width + 1] = peak, fma(into[width + 1], old, part[width + 1] * new)


class _Pages(NamedTuple):
    """Those of one block and head."""

    start: Callable[[Index], Pointer]
    end: Value  # of the keys in the block

    def rotation(self, first: int, end: int) -> Rotation:
        """Fetches the same bytes of each, side by side."""
        starts = [self.start(page) + first for page in range(BLOCK // PAGE)]
        return Rotation(starts, (self.end + PAGE - 1) // PAGE, end - first)


@dataclass
class _Block:
    """The keys of one block, from `first` to `end` of it, that any of a few queries sees."""

    target: Target
    head: Head
    page: Callable[[Index], Pointer]
    following: _Pages  # that will be read after these
    first: Value
    end: Value

    def score(self, queries: list[Pointer], scores: Pointer) -> None:
        lanes = self.target.lanes
        width = self._width(len(queries))
        values = self.head.planes.get("values")
        ahead = _Pages(self.page, self.end).rotation(values.offset, self.head.size) if values else self._next_keys()
        for start, paged in self._pages():
            for at in loop(0, minimum(PAGE, self.end - start), width):
                sums = [[Var(zeros(F32 * lanes)) for _ in range(0, width, lanes)] for _ in queries]
                for line, keys in paged.keys([at + i for i in range(0, width, lanes)], lanes):
                    ahead.fetch(width * self.head.bits // 8)
                    _add_products(sums, [query[line] for query in queries], keys)
                for q, row in enumerate(sums):
                    for i, vector in enumerate(row):
                        scores[start + at + (q * BLOCK + i * lanes)] = vector

    def soften(self, scores: Pointer, first: Value, end: Value, adjust: Callable[[Value, Value], Value]) -> list[Value]:
        """Turn the scores of a query that sees from `first` to `end` into weights. Returns their peak and their sum."""
        lanes = self.target.lanes
        peaks = Var(constant(F32 * lanes, _NOTHING))
        sums = Var(zeros(F32 * lanes))
        for at in loop(self.first & -lanes, self.end, lanes):
            keys = lane_numbers(I32 * lanes) + at.to(I32)
            x = select((keys >= first.to(I32)) & (keys < end.to(I32)), adjust(scores.load(at, lanes), at), -np.inf)
            scores[at] = x
            peaks.set(maximum(x, peaks))
        peak = reduce(maximum, peaks)
        for at in loop(self.first & -lanes, self.end, lanes):
            scores[at] = weights = maths.exp(scores.load(at, lanes) - peak)
            sums += weights
        return [peak, total(sums)]

    def weigh(self, weights: Pointer, results: list[Pointer]) -> None:
        lanes = self.target.lanes
        ahead = self._next_keys()
        for at, width in vectors(self.head.value_width, self._width(len(results))):
            pieces = [(Var(at).get() + i, min(lanes, width - i)) for i in range(0, width, lanes)]
            sums = [[Var(zeros(F32 * size)) for _, size in pieces] for _ in results]
            for start, paged in self._pages():
                for token in loop(maximum(0, self.first - start), minimum(PAGE, self.end - start)):
                    ahead.fetch(width * self.head.bits // 8)
                    values = [paged.values(token, line, size) for line, size in pieces]
                    _add_products(sums, [weights[start + token + q * BLOCK] for q in range(len(results))], values)
            for result, row in zip(results, sums):
                for (line, _), vector in zip(pieces, row):
                    result[line] = vector

    def weigh_latent(self, weights: Pointer, results: list[Pointer]) -> None:
        """The values lie with their tokens last, so each lane sums its own tokens and the lanes are added after."""
        lanes = self.target.lanes
        for line, lines in vectors(self.head.value_width, self._width(len(results)) // lanes):
            sums = [[Var(zeros(F32 * lanes)) for _ in range(lines)] for _ in results]
            for start, paged in self._pages():
                for token in loop(maximum(0, self.first - start) & -lanes, minimum(PAGE, self.end - start), lanes):
                    written = lane_numbers(I32 * lanes) < (self.end - start - token).to(I32)
                    values = [select(written, paged.values(token, Var(line).get() + i, lanes), 0) for i in range(lines)]
                    shares = [weights.load(start + token + q * BLOCK, lanes) for q in range(len(results))]
                    _add_products(sums, shares, values)
            for result, row in zip(results, sums):
                for i, vector in enumerate(row):
                    result[line + i] = total(vector)

    def _next_keys(self) -> Rotation:
        return self.following.rotation(0, self.head.size if self.head.latent else self.head.planes["values"].offset)

    def _pages(self) -> Iterator[tuple[Value, Paged]]:
        for start in loop(self.first & -PAGE, self.end, PAGE):
            yield start, Paged(self.target, self.head, self.page(start // PAGE))

    def _width(self, queries: int) -> int:
        """How many columns of each query's sums fit in registers."""
        registers = self.target.float_tile.vectors * self.target.float_tile.tokens // queries
        return min(PAGE, self.target.lanes << registers.bit_length() - 1)


def _add_products(sums: list[list[Var]], scalars: list[Value], columns: list[Value]) -> None:
    """The fewer of the two kinds stay in registers while the others go by, or a sum would be spilled."""
    cells = list(product(range(len(scalars)), range(len(columns))))
    for q, i in sorted(cells, key=itemgetter(1)) if len(scalars) < len(columns) else cells:
        sums[q][i].set(fma(columns[i], scalars[q], sums[q][i]))


def _each_count(count: Value, most: int) -> Iterator[int]:
    """A branch for each value that a small count can have."""
    for known in range(1, most + 1):
        with when(count == known):
            yield known


def _adjusted(x: Value, key: Value, query: _Query, shape: Shape, bias: _Bias | None) -> Value:
    """The scores of the keys from `key` on, scaled, capped and biased."""
    x = maths.tanh(x * (shape.scale / shape.softcap)) * shape.softcap if shape.softcap else x * shape.scale
    if bias is None:
        return x
    place = minimum(maximum(key - query.sight.index, -bias.reach), bias.reach - x.type.lanes) + bias.reach
    return x + bias.table[query.head].load(place, x.type.lanes)


@kernel
def _attend(
    target: Target,
    tile: Value,
    partials: Matrix,
    scratch: Matrix,
    queries: Matrix,
    stored: Matrix | None,
    plan: Plan,
    cache: Cached,
    bias: _Bias | None,
    *,
    shape: Shape,
) -> None:
    head = shape.head
    most = target.float_tile.tokens
    floats = _partial_floats(shape.head)
    item = plan.items.records()[tile // cache.heads]
    key_head = tile % cache.heads
    following = plan.items.records()[minimum((tile + 1) // cache.heads, plan.length[0] - 1)]
    scores = scratch[0]
    fresh = scratch[0] + most * BLOCK

    def query(n: Value) -> _Query:
        token = n // shape.group
        own = key_head * shape.group + n % shape.group
        partial = partials[item.partial + token * item.apart] + own * floats
        return _Query(
            queries[item.row + token] + own * head.key_width, own, plan.sights.records()[item.row + token], partial
        )

    def pages(run: Value, row: Value, block: Value, key_head: Value) -> _Pages:
        end = plan.sights.records()[row].end - block * BLOCK
        return _Pages(lambda page: cache.start(run, block * (BLOCK // PAGE) + page) + key_head * head.size, end)

    for b in loop(item.block, item.end_block):
        start = b * BLOCK
        last = b + 1 == item.end_block
        in_item = item.run, item.row, b + 1, key_head
        after = zip((following.run, following.row, following.block, (tile + 1) % cache.heads), in_item)
        places = pages(item.run, item.row, b, key_head).start, pages(*(select(last, *pair) for pair in after))
        for n in loop(0, item.tokens * shape.group, most):
            count = minimum(most, item.tokens * shape.group - n)
            first = maximum(0, query(n).sight.first - start)
            end = minimum(BLOCK, query(n + count - 1).sight.end - start)
            block = _Block(target, head, *places, first, select(first < end, end, 0))
            for known in _each_count(count, most):
                block.score([query(n + q).vector for q in range(known)], scores)
            for q in loop(count):
                asking = query(n + q)
                result = fresh + q * floats + head.value_width
                seen = asking.sight.first - start, asking.sight.end - start
                result[0], result[1] = block.soften(
                    scores + q * BLOCK, *seen, lambda x, at: _adjusted(x, start + at, asking, shape, bias)
                )
            for known in _each_count(count, most):
                (block.weigh_latent if head.latent else block.weigh)(scores, [fresh + q * floats for q in range(known)])
            for q in loop(count):
                _fold(target, query(n + q).partial, fresh + q * floats, head.value_width, b == item.block)


def _fold(target: Target, into: Pointer, part: Pointer, width: int, first: Value) -> None:
    with when(first):
        for at, lanes in vectors(width + 2, target.lanes):
            into[at] = part.load(at, lanes)
    with when(~first):
        _merge(target, into, part, width)


@kernel
def _finish(
    target: Target,
    row: Value,
    out: Matrix,
    partials: Matrix,
    plan: Plan,
    heads: Value,
    sinks: Pointer | None,
    *,
    head: Head,
) -> None:
    sight = plan.sights.records()[row]
    width = head.value_width
    floats = _partial_floats(head)
    for p in loop(1, sight.partials):
        for h in loop(heads):
            _merge(target, partials[sight.partial] + h * floats, partials[sight.partial + p] + h * floats, width)
    for h in loop(heads):
        merged = partials[sight.partial] + h * floats
        result = out[row] + h * width
        mass = merged[width + 1]
        factor = 1.0 / (mass if sinks is None else mass + maths.exp(sinks[h] - merged[width]))
        for at, lanes in vectors(width, target.lanes):
            result[at] = select(sight.first < sight.end, merged.load(at, lanes) * factor, 0.0)


@lower.register
def _lower_attention(op: ops.Attention, to: CpuLowering, queries: Buffer, stored: Buffer | None = None) -> Buffer:
    head = op.region.head
    heads = to.value.width // op.region.head.value_width
    bias = None
    shape = Shape(head, heads // op.region.heads, op.scale, op.softcap)
    plan = Plan.of(to, op.attention_mask, max(1, _QUERIES // shape.group))
    partials = buffer(to.step.capacity + SPARE_PARTIALS, heads * _partial_floats(head))
    scratch = buffer(0, to.target.float_tile.tokens * (BLOCK + _partial_floats(head)))
    if op.relative_bias is not None:
        table = np.ascontiguousarray(np.pad(op.relative_bias, [(0, 0), (to.target.lanes,) * 2], "edge"))
        bias = _Bias(table, table.shape[1] // 2)
    attend = _attend(partials, scratch, queries, stored, plan, Cached.of(to, op.region), bias, shape=shape)
    to.schedule.spread(plan.length, attend, op.region.heads)
    return to.each_row(_finish, partials, plan, heads, op.sinks, head=head)
