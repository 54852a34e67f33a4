"""Flash attention on the CPU, over the paged KV cache.

The score matrix is never stored. A tile of work is one KV head and one item of the plan, which is a few tokens and some
256-key blocks. The tile's queries are all the query heads of those tokens that share the KV head (GQA), so a block is
read from memory once for all of them. For each block, and each register tile of queries:

1. `score` multiplies the queries by the block's keys.
2. `softmax` scales and masks the scores, and turns them into exp(score - max).
3. `sum_values` adds up the values with those weights. With MLA, the values are the leading part of the cached keys.

That gives a partial result: the weighted sum, the maximum and the sum of the weights. `_merge` is the online softmax,
which rescales two partials to their common maximum and adds them. `_normalize` divides by the sum of the weights.

In prefill, one thread merges its blocks as it goes. In decoding, threads take a block each and `_normalize` merges
their partials (flash decoding). Blocks start at fixed indices and are merged in order, so both give the same bits.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from puna.backends.cpu.attention_plan import BLOCK, SPARE_PARTIALS, AttentionPlan
from puna.backends.cpu.calls import buffer
from puna.backends.cpu.kv_cache import KVCacheLayer, KVPage
from puna.backends.cpu.lowering import CpuLowering, lower
from puna.backends.cpu.prefetching import RoundRobinPrefetcher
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

_QUERIES = 48  # query heads in one tile, which all read a block while it is in the processor's cache
_NO_SCORE = -1e30  # the maximum of a partial whose keys are all masked


class AttentionConfig(NamedTuple):
    head: Head
    group: int  # query heads that share a key head
    scale: float
    softcap: float | None


class _Bias(NamedTuple):
    """Relative position biases, padded at each end with a vector's length of the outermost one."""

    table: Any
    reach: Any


class _Query(NamedTuple):
    vector: Pointer
    head: Value
    keys: Record  # its mask range
    partial: Pointer


def _partial_floats(head: Head) -> int:
    """The size of a partial: the weighted sum of values, the maximum score and the sum of weights, padded."""
    return -(-(head.value_width + 2) // 16) * 16


def _merge(target: Target, into: Pointer, part: Pointer, width: int) -> None:
    max_score = maximum(into[width], part[width])
    old = maths.exp(into[width] - max_score)
    new = maths.exp(part[width] - max_score)
    for at, lanes in vectors(width, target.lanes):
        into[at] = fma(into.load(at, lanes), old, part.load(at, lanes) * new)
    denominator = fma(into[width + 1], old, part[width + 1] * new)
    into[width] = max_score
    into[width + 1] = denominator


class _Pages(NamedTuple):
    """The pages of one block, for one KV head."""

    start: Callable[[Index], Pointer]
    end: Value  # of the keys in the block

    def prefetcher(self, first: int, end: int) -> RoundRobinPrefetcher:
        """Prefetches the same range of bytes in each page."""
        starts = [self.start(page) + first for page in range(BLOCK // PAGE)]
        return RoundRobinPrefetcher(starts, (self.end + PAGE - 1) // PAGE, end - first)


@dataclass
class _KeyBlock:
    """The part of a block, from key `first` to `end`, that is visible to some query of a register tile."""

    target: Target
    head: Head
    page: Callable[[Index], Pointer]
    following: _Pages  # the next block, which is prefetched meanwhile
    first: Value
    end: Value

    def score(self, queries: list[Pointer], scores: Pointer) -> None:
        lanes = self.target.lanes
        width = self._width(len(queries))
        values = self.head.planes.get("values")
        ahead = _Pages(self.page, self.end).prefetcher(values.offset, self.head.size) if values else self._next_keys()
        for start, page in self._pages():
            for at in loop(0, minimum(PAGE, self.end - start), width):
                sums = [[Var(zeros(F32 * lanes)) for _ in range(0, width, lanes)] for _ in queries]
                for dim, keys in page.keys([at + i for i in range(0, width, lanes)], lanes):
                    ahead.fetch(width * self.head.bits // 8)
                    _add_products(sums, [query[dim] for query in queries], keys)
                for q, row in enumerate(sums):
                    for i, vector in enumerate(row):
                        scores[start + at + (q * BLOCK + i * lanes)] = vector

    def softmax(
        self, scores: Pointer, first: Value, end: Value, adjust: Callable[[Value, Value], Value]
    ) -> list[Value]:
        """Turn a query's scores into weights, masking keys outside `first` to `end`. Returns the maximum and sum."""
        lanes = self.target.lanes
        maxima = Var(constant(F32 * lanes, _NO_SCORE))
        sums = Var(zeros(F32 * lanes))
        for at in loop(self.first & -lanes, self.end, lanes):
            keys = lane_numbers(I32 * lanes) + at.to(I32)
            x = select((keys >= first.to(I32)) & (keys < end.to(I32)), adjust(scores.load(at, lanes), at), -np.inf)
            scores[at] = x
            maxima.set(maximum(x, maxima))
        max_score = reduce(maximum, maxima)
        for at in loop(self.first & -lanes, self.end, lanes):
            scores[at] = weights = maths.exp(scores.load(at, lanes) - max_score)
            sums += weights
        return [max_score, total(sums)]

    def sum_values(self, weights: Pointer, results: list[Pointer]) -> None:
        lanes = self.target.lanes
        ahead = self._next_keys()
        for at, width in vectors(self.head.value_width, self._width(len(results))):
            pieces = [(Var(at).get() + i, min(lanes, width - i)) for i in range(0, width, lanes)]
            sums = [[Var(zeros(F32 * size)) for _, size in pieces] for _ in results]
            for start, page in self._pages():
                for token in loop(maximum(0, self.first - start), minimum(PAGE, self.end - start)):
                    ahead.fetch(width * self.head.bits // 8)
                    values = [page.values(token, dim, size) for dim, size in pieces]
                    _add_products(sums, [weights[start + token + q * BLOCK] for q in range(len(results))], values)
            for result, row in zip(results, sums):
                for (dim, _), vector in zip(pieces, row):
                    result[dim] = vector

    def sum_latent_values(self, weights: Pointer, results: list[Pointer]) -> None:
        """For MLA. Keys are stored transposed, so each lane sums its own tokens and the lanes are added at the end."""
        lanes = self.target.lanes
        for dim, dims in vectors(self.head.value_width, self._width(len(results)) // lanes):
            sums = [[Var(zeros(F32 * lanes)) for _ in range(dims)] for _ in results]
            for start, page in self._pages():
                for token in loop(maximum(0, self.first - start) & -lanes, minimum(PAGE, self.end - start), lanes):
                    written = lane_numbers(I32 * lanes) < (self.end - start - token).to(I32)
                    values = [select(written, page.values(token, Var(dim).get() + i, lanes), 0) for i in range(dims)]
                    shares = [weights.load(start + token + q * BLOCK, lanes) for q in range(len(results))]
                    _add_products(sums, shares, values)
            for result, row in zip(results, sums):
                for i, vector in enumerate(row):
                    result[dim + i] = total(vector)

    def _next_keys(self) -> RoundRobinPrefetcher:
        return self.following.prefetcher(0, self.head.size if self.head.latent else self.head.planes["values"].offset)

    def _pages(self) -> Iterator[tuple[Value, KVPage]]:
        for start in loop(self.first & -PAGE, self.end, PAGE):
            yield start, KVPage(self.target, self.head, self.page(start // PAGE))

    def _width(self, queries: int) -> int:
        """How many columns of each query's sums fit in registers."""
        registers = self.target.float_tile.vectors * self.target.float_tile.tokens // queries
        return min(PAGE, self.target.lanes << registers.bit_length() - 1)


def _add_products(sums: list[list[Var]], scalars: list[Value], columns: list[Value]) -> None:
    """Add an outer product to the sums. The shorter operand stays in registers, so that no sum is spilled."""
    cells = list(product(range(len(scalars)), range(len(columns))))
    for q, i in sorted(cells, key=itemgetter(1)) if len(scalars) < len(columns) else cells:
        sums[q][i].set(fma(columns[i], scalars[q], sums[q][i]))


def _each_count(count: Value, most: int) -> Iterator[int]:
    """Trace a branch for each value of a small count, so that its loops can be unrolled."""
    for known in range(1, most + 1):
        with when(count == known):
            yield known


def _adjust_scores(x: Value, key: Value, query: _Query, config: AttentionConfig, bias: _Bias | None) -> Value:
    """The scores of the keys from `key` on, scaled, capped and biased."""
    x = maths.tanh(x * (config.scale / config.softcap)) * config.softcap if config.softcap else x * config.scale
    if bias is None:
        return x
    place = minimum(maximum(key - query.keys.index, -bias.reach), bias.reach - x.type.lanes) + bias.reach
    return x + bias.table[query.head].load(place, x.type.lanes)


@kernel
def _flash_attention(
    target: Target,
    tile: Value,
    partials: Matrix,
    scratch: Matrix,
    queries: Matrix,
    stored: Matrix | None,
    plan: AttentionPlan,
    cache: KVCacheLayer,
    bias: _Bias | None,
    *,
    config: AttentionConfig,
) -> None:
    head = config.head
    most = target.float_tile.tokens
    floats = _partial_floats(config.head)
    item = plan.items.records()[tile // cache.heads]
    key_head = tile % cache.heads
    following = plan.items.records()[minimum((tile + 1) // cache.heads, plan.length[0] - 1)]
    scores = scratch[0]
    fresh = scratch[0] + most * BLOCK  # the partials of the current block

    def query(n: Value) -> _Query:
        token = n // config.group
        own = key_head * config.group + n % config.group
        partial = partials[item.partial + token * item.partial_stride] + own * floats
        return _Query(
            queries[item.row + token] + own * head.key_width, own, plan.queries.records()[item.row + token], partial
        )

    def pages(run: Value, row: Value, block: Value, key_head: Value) -> _Pages:
        end = plan.queries.records()[row].end - block * BLOCK
        return _Pages(lambda page: cache.start(run, block * (BLOCK // PAGE) + page) + key_head * head.size, end)

    for b in loop(item.block, item.end_block):
        start = b * BLOCK
        # After this item's last block, prefetch the first block of the next tile.
        last = b + 1 == item.end_block
        in_item = item.run, item.row, b + 1, key_head
        after = zip((following.run, following.row, following.block, (tile + 1) % cache.heads), in_item)
        places = pages(item.run, item.row, b, key_head).start, pages(*(select(last, *pair) for pair in after))
        for n in loop(0, item.tokens * config.group, most):
            count = minimum(most, item.tokens * config.group - n)
            first = maximum(0, query(n).keys.first - start)
            end = minimum(BLOCK, query(n + count - 1).keys.end - start)
            block = _KeyBlock(target, head, *places, first, select(first < end, end, 0))
            for known in _each_count(count, most):
                block.score([query(n + q).vector for q in range(known)], scores)
            for q in loop(count):
                current = query(n + q)
                result = fresh + q * floats + head.value_width
                visible = current.keys.first - start, current.keys.end - start
                result[0], result[1] = block.softmax(
                    scores + q * BLOCK, *visible, lambda x, at: _adjust_scores(x, start + at, current, config, bias)
                )
            sum_values = block.sum_latent_values if head.latent else block.sum_values
            for known in _each_count(count, most):
                sum_values(scores, [fresh + q * floats for q in range(known)])
            for q in loop(count):
                _accumulate(target, query(n + q).partial, fresh + q * floats, head.value_width, b == item.block)


def _accumulate(target: Target, into: Pointer, part: Pointer, width: int, first: Value) -> None:
    with when(first):
        for at, lanes in vectors(width + 2, target.lanes):
            into[at] = part.load(at, lanes)
    with when(~first):
        _merge(target, into, part, width)


@kernel
def _normalize(
    target: Target,
    row: Value,
    out: Matrix,
    partials: Matrix,
    plan: AttentionPlan,
    heads: Value,
    sinks: Pointer | None,
    *,
    head: Head,
) -> None:
    keys = plan.queries.records()[row]
    width = head.value_width
    floats = _partial_floats(head)
    for p in loop(1, keys.partials):
        for h in loop(heads):
            _merge(target, partials[keys.partial] + h * floats, partials[keys.partial + p] + h * floats, width)
    for h in loop(heads):
        merged = partials[keys.partial] + h * floats
        result = out[row] + h * width
        denominator = merged[width + 1]
        factor = 1.0 / (denominator if sinks is None else denominator + maths.exp(sinks[h] - merged[width]))
        for at, lanes in vectors(width, target.lanes):
            result[at] = select(keys.first < keys.end, merged.load(at, lanes) * factor, 0.0)


@lower.register
def _lower_attention(op: ops.Attention, to: CpuLowering, queries: Buffer, stored: Buffer | None = None) -> Buffer:
    head = op.region.head
    heads = to.value.width // op.region.head.value_width
    bias = None
    config = AttentionConfig(head, heads // op.region.heads, op.scale, op.softcap)
    plan = AttentionPlan.of(to, op.attention_mask, max(1, _QUERIES // config.group))
    partials = buffer(to.step.capacity + SPARE_PARTIALS, heads * _partial_floats(head))
    scratch = buffer(0, to.target.float_tile.tokens * (BLOCK + _partial_floats(head)))
    if op.relative_bias is not None:
        table = np.ascontiguousarray(np.pad(op.relative_bias, [(0, 0), (to.target.lanes,) * 2], "edge"))
        bias = _Bias(table, table.shape[1] // 2)
    cache = KVCacheLayer.of(to, op.region)
    attend = _flash_attention(partials, scratch, queries, stored, plan, cache, bias, config=config)
    to.schedule.parallel_for(plan.length, attend, op.region.heads)
    return to.each_row(_normalize, partials, plan, heads, op.sinks, head=head)
