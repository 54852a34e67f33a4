"""Fused attention over paged keys and values.

Keys are taken in blocks that start at fixed indices. A query's softmax over one block gives a partial result, and the
partials are merged in order. So the bits are the same whether one thread merges them as it goes, which suits a long
run of queries, or many threads each take a block and the merging comes after, which suits decoding.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from puna.backends.cpu.cache import Paged
from puna.backends.cpu.calls import Buffer, Count, Matrix, buffer, kernel
from puna.backends.cpu.lowering import Lowering, lower
from puna.backends.cpu.program import ONCE
from puna.backends.cpu.target import Target
from puna.graph import ops
from puna.graph.layout import PAGE, Head
from puna.kernels import maths
from puna.kernels.form import F32, I32, I64
from puna.kernels.language import (
    fma,
    lane_numbers,
    loop,
    maximum,
    minimum,
    prefetch,
    reduce,
    select,
    total,
    vectors,
    when,
    zeros,
)
from puna.kernels.values import Pointer, Records, Value, Var, constant

_BLOCK = 4 * PAGE
_QUERIES = 48  # in one item, all of which read a block while it is in the cache
_SPLIT_TOKENS = 16  # runs up to this long get an item for each block, while there are spare partials
_SPARE_PARTIALS = 1024
_NOTHING = -1e30  # the peak score of a partial that has seen no key

# Some tokens of a run and some blocks. The nth token's result goes to partial `partial + n * apart`.
_ITEM = np.dtype([(name, "i8") for name in ("row", "tokens", "block", "end_block", "partial", "apart")])
# What a token sees, and its partials.
_SIGHT = np.dtype([(name, "i8") for name in ("first", "end", "partial", "partials")])


@kernel
def _plan(
    target: Target,
    tile: Value,
    items: Matrix,
    sights: Matrix,
    item_count: Pointer,
    tokens: Records,
    runs: Records,
    run_count: Pointer,
    together: Value,
    *,
    visibility: ops.Visibility,
) -> None:
    listed, used, spare, seen = Var(0), Var(0), Var(_SPARE_PARTIALS), sights.records()
    for r in loop(run_count[0]):
        first, length = runs[r].first.to(I64), runs[r].length.to(I64)
        for row in loop(first, first + length):
            index = tokens[row].index.to(I64)
            ends = {"earlier": index + 1, "all": index + first + length - row, "source": runs[r].source_length.to(I64)}
            end = ends[visibility.keys]
            seen[row].first = maximum(0, index - visibility.window + 1) if visibility.window else 0
            seen[row].end = minimum(end, index + visibility.window) if visibility.window else end
        for row in loop(first, first + length, together):
            count = minimum(together, first + length - row)
            block, end_block = seen[row].first // _BLOCK, (seen[row + count - 1].end + _BLOCK - 1) // _BLOCK
            split = (length <= _SPLIT_TOKENS) & (count * (end_block - block - 1) <= spare)
            parts = select(split, end_block - block, 1)
            for part in loop(parts):
                item = items.records()[listed + part]
                item.row, item.tokens, item.partial, item.apart = row, count, used + part, parts
                item.block, item.end_block = block + part, select(split, block + part + 1, end_block)
            for n in loop(count):
                seen[row + n].partial, seen[row + n].partials = used + n * parts, parts
            listed += parts
            used += count * parts
            spare -= count * (parts - 1)
    item_count[0] = listed


def _partial_floats(head: Head) -> int:
    """A partial is the weighted sum of values, then the peak score, then the sum of the weights."""
    return -(-(head.value_width + 2) // 16) * 16


def _merge(target: Target, into: Pointer, part: Pointer, width: int) -> None:
    peak = maximum(into[width], part[width])
    old, new = maths.exp(into[width] - peak), maths.exp(part[width] - peak)
    for at, lanes in vectors(width, target.lanes):
        into[at] = fma(into.load(at, lanes), old, part.load(at, lanes) * new)
    into[width], into[width + 1] = peak, fma(into[width + 1], old, part[width + 1] * new)


class Shape(NamedTuple):
    head: Head
    group: int  # query heads that share a key head
    scale: float
    softcap: float | None


class _Query(NamedTuple):
    vector: Pointer
    row: Value
    head: Value
    partial: Pointer


class _Block:
    """A few queries and the keys of one block that any of them sees, counted from the block's start."""

    def __init__(self, target: Target, head: Head, page: Callable[[Value], Pointer], first: Value, end: Value) -> None:
        self.target, self.head, self.page, self.first, self.end = target, head, page, first, end

    def _pages(self) -> Iterator[tuple[Value, Paged]]:
        for start in loop(self.first & -PAGE, self.end, PAGE):
            yield start, Paged(self.target, self.head, self.page(start // PAGE))

    def _width(self, queries: int) -> int:
        """How many columns of each query's sums fit in registers."""
        registers = self.target.float_tile.vectors * self.target.float_tile.tokens // queries
        return min(PAGE, self.target.lanes << registers.bit_length() - 1)

    def score(self, queries: list[Pointer], scores: Pointer) -> None:
        lanes, width = self.target.lanes, self._width(len(queries))
        line_bytes = PAGE * self.head.bits // 8
        for start, paged in self._pages():
            for at in loop(0, minimum(PAGE, self.end - start), width):
                sums = [[Var(zeros(F32 * lanes)) for _ in range(0, width, lanes)] for _ in queries]
                for line, keys in paged.keys([at + i for i in range(0, width, lanes)], lanes):
                    self._prefetch(paged.start + line * line_bytes + at * self.head.bits // 8, width)
                    _add_products(sums, [query[line] for query in queries], keys)
                for q, row in enumerate(sums):
                    for i, vector in enumerate(row):
                        scores[start + at + (q * _BLOCK + i * lanes)] = vector

    def weigh(self, weights: Pointer, results: list[Pointer]) -> None:
        head, lanes = self.head, self.target.lanes
        for at, width in vectors(head.value_width, self._width(len(results))):
            pieces = [(Var(at).get() + i, min(lanes, width - i)) for i in range(0, width, lanes)]
            sums = [[Var(zeros(F32 * size)) for _, size in pieces] for _ in results]
            for start, paged in self._pages():
                for token in loop(maximum(0, self.first - start), minimum(PAGE, self.end - start)):
                    offset = (token * head.value_width + at) * head.bits // 8
                    self._prefetch(paged.start + head.planes["values"].offset + offset, width)
                    values = [paged.values(token, line, size) for line, size in pieces]
                    _add_products(sums, [weights[start + token + q * _BLOCK] for q in range(len(results))], values)
            for result, row in zip(results, sums):
                for (line, _), vector in zip(pieces, row):
                    result[line] = vector

    def _prefetch(self, place: Pointer, numbers: int) -> None:
        """Half a head on from the keys are their values, and from those the keys of the next tile."""
        for line in range(0, numbers * self.head.bits // 8, 64):
            prefetch(place + (self.head.size // 2 + line))

    def soften(
        self, scores: Pointer, first: Value, end: Value, adjust: Callable[[Value, Value], Value]
    ) -> tuple[Value, Value]:
        """Turn one query's scores into weights. Returns their peak and their sum."""
        lanes = self.target.lanes
        peaks, sums = Var(constant(F32 * lanes, _NOTHING)), Var(zeros(F32 * lanes))
        for at in loop(self.first & -lanes, self.end, lanes):
            keys = lane_numbers(I32 * lanes) + at.to(I32)
            x = select((keys >= first.to(I32)) & (keys < end.to(I32)), adjust(scores.load(at, lanes), at), -np.inf)
            scores[at] = x
            peaks.set(maximum(x, peaks))
        peak = reduce(maximum, peaks)
        for at in loop(self.first & -lanes, self.end, lanes):
            scores[at] = weights = maths.exp(scores.load(at, lanes) - peak)
            sums += weights
        return peak, total(sums)


def _add_products(sums: list[list[Var]], scalars: list[Value], columns: list[Value]) -> None:
    for row, scalar in zip(sums, scalars):
        for cell, column in zip(row, columns):
            cell.set(fma(column, scalar, cell))


def _each_count(count: Value, most: int) -> Iterator[int]:
    """A branch for each value that a small count can have."""
    for known in range(1, most + 1):
        with when(count == known):
            yield known


@kernel
def _attend(
    target: Target,
    tile: Value,
    partials: Matrix,
    scratch: Matrix,
    queries: Matrix,
    stored: Matrix | None,
    items: Matrix,
    sights: Matrix,
    tokens: Records,
    tables: Matrix,
    pages: Matrix,
    offset: Value,
    heads: Value,
    bias: Matrix | None,
    reach: Value,
    *,
    shape: Shape,
) -> None:
    head, item, key_head, seen = shape.head, items.records()[tile // heads], tile % heads, sights.records()
    table, most, floats = tables[tokens[item.row].run], target.float_tile.tokens, _partial_floats(head)
    scores, fresh = scratch[0], scratch[0] + most * _BLOCK

    def query(n: Value) -> _Query:
        row, own = item.row + n // shape.group, key_head * shape.group + n % shape.group
        partial = partials[item.partial + n // shape.group * item.apart] + own * floats
        return _Query(queries[row] + own * head.key_width, row, own, partial)

    def adjust(x: Value, key: Value, asking: _Query) -> Value:
        x = maths.tanh(x * (shape.scale / shape.softcap)) * shape.softcap if shape.softcap else x * shape.scale
        if bias is None:
            return x
        place = minimum(maximum(key - tokens[asking.row].index.to(I64), -reach), reach - target.lanes) + reach
        return x + bias[asking.head].load(place, target.lanes)

    for b in loop(item.block, item.end_block):
        start = b * _BLOCK
        for n in loop(0, item.tokens * shape.group, most):
            count = minimum(most, item.tokens * shape.group - n)
            first = maximum(0, seen[query(n).row].first - start)
            end = minimum(_BLOCK, seen[query(n + count - 1).row].end - start)
            region = offset + key_head * head.size
            block = _Block(
                target, head, lambda p: pages[table[start // PAGE + p]] + region, first, select(first < end, end, 0)
            )
            for known in _each_count(count, most):
                block.score([query(n + q).vector for q in range(known)], scores)
            for q in loop(count):
                asking, result = query(n + q), fresh + q * floats + head.value_width
                bounds = seen[asking.row].first - start, seen[asking.row].end - start
                result[0], result[1] = block.soften(
                    scores + q * _BLOCK, *bounds, lambda x, at: adjust(x, start + at, asking)
                )
            for known in _each_count(count, most):
                block.weigh(scores, [fresh + q * floats for q in range(known)])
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
    target: Target, row: Value, out: Matrix, partials: Matrix, sights: Matrix, heads: Value, *, head: Head
) -> None:
    sight, width, floats = sights.records()[row], head.value_width, _partial_floats(head)
    for p in loop(1, sight.partials):
        for h in loop(heads):
            _merge(target, partials[sight.partial] + h * floats, partials[sight.partial + p] + h * floats, width)
    for h in loop(heads):
        merged, result = partials[sight.partial] + h * floats, out[row] + h * width
        factor = 1.0 / merged[width + 1]
        for at, lanes in vectors(width, target.lanes):
            result[at] = merged.load(at, lanes) * factor


@lower.register
def _lower_attention(op: ops.Attention, to: Lowering, queries: Buffer, stored: Buffer | None = None) -> Buffer:
    region, step, lanes = op.region, to.step, to.target.lanes
    heads = to.value.width // region.head.value_width
    shape, room = Shape(region.head, heads // region.heads, op.scale, op.softcap), step.capacity + _SPARE_PARTIALS
    together = max(1, _QUERIES // shape.group)

    def plan() -> tuple[Buffer, Buffer, Count]:
        items, sights, count = buffer(1, room, _ITEM), buffer(1, step.capacity, _SIGHT), np.zeros(1, np.int64)
        arguments = items, sights, count, step.tokens, step.runs, step.run_count, together
        to.schedule.spread(ONCE, _plan(*arguments, visibility=op.visibility))
        return items, sights, count

    items, sights, count = to.once((op.visibility, together), plan)
    partials = buffer(room, heads * _partial_floats(region.head))
    scratch = buffer(0, to.target.float_tile.tokens * (_BLOCK + _partial_floats(region.head)))
    # A vector that starts anywhere beyond either end of the bias must find the value at that end in every lane.
    bias: Any = None if op.relative_bias is None else np.pad(op.relative_bias, [(0, 0), (lanes, lanes)], "edge").copy()
    cache = step.pages[region.cache], to.memory.pages[region.cache], region.offset, region.heads
    arguments = partials, scratch, queries, stored, items, sights, step.tokens, *cache
    reach = 0 if bias is None else bias.shape[1] // 2
    to.schedule.spread(count, _attend(*arguments, bias, reach, shape=shape), region.heads)
    return to.each_row(_finish, partials, sights, heads, head=region.head)
