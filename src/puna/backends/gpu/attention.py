"""Flash attention on a GPU, over the paged KV cache.

The score matrix is never stored. A workgroup keeps a tile of queries in shared memory: query heads that share a KV head
(GQA), of one token in decoding and of several in prefill. It then goes through the keys a page at a time with an online
softmax. Each query has a running maximum, a sum of weights and a weighted sum of values, and both sums are rescaled
whenever a page raises the maximum. With MLA, the values are the leading part of the cached keys.

A small step would leave most of the GPU idle, so a query's pages are strided over several workgroups (split-KV, or
flash decoding). Each writes a partial result, and `_merge` rescales those to a common maximum, adds them and
normalizes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from puna.backends.gpu.descriptor import PARTIALS, Descriptor, splits
from puna.backends.gpu.kv_cache import DeviceKVCacheLayer, DeviceKVPage
from puna.backends.gpu.lowering import GpuLowering, lower
from puna.backends.gpu.workgroup import Workgroup, power_of_two, tree_reduce
from puna.backends.shared.attention_mask import mask_range
from puna.backends.shared.calls import ANY_SIZE, Buffer, Matrix, columnwise, kernel
from puna.backends.shared.simd import Combine
from puna.graph import ops
from puna.graph.layout import PAGE
from puna.kernels.ir import F32
from puna.kernels.language import fma, loop, maximum, minimum, return_if, select, when, zeros
from puna.kernels.maths import exp, tanh
from puna.kernels.threads import QUAD, barrier, shared, workgroup_id
from puna.kernels.values import Pointer, Value, Var, constant

_MAX_DECODE_TOKENS = 64  # in steps of up to this many tokens, each token has workgroups of its own
_MAX_QUERIES = 32  # in a workgroup
_QUERY_WORDS = 4096  # of shared memory for them
_DIMS_A_LOAD = 8  # of a key
_STRIDE = PAGE + QUAD  # between the scores of two queries, so that they start in different banks
_NO_SCORE = -1e30


class _Layer(NamedTuple):
    cache: DeviceKVCacheLayer
    step: Descriptor
    heads: int  # of the queries
    scale: float
    attention_mask: ops.AttentionMask
    softcap: float | None
    bias: Any
    reach: int  # the greatest distance that has a relative bias of its own

    def mask_range(self, row: Value) -> tuple[Value, Value]:
        token = self.step.token(row)
        return mask_range(self.attention_mask, token, self.step.run(token.run), row)

    def partial(self, partials: Matrix, row: Value, split: Value, head: Value) -> Pointer:
        """A partial result: the weighted sum of values, then the maximum score and the sum of the weights."""
        return partials[row * self.step.header.splits + split] + head * (self.cache.head.value_width + 2)


class _QueryTile(NamedTuple):
    """A workgroup has `heads` heads of `tokens` tokens. Each of its rows of 64 threads takes `per_row` queries."""

    tokens: int
    heads: int
    thread_rows: int
    per_row: int

    @classmethod
    def of(cls, layer: _Layer, prefill: bool) -> "_QueryTile":
        head = layer.cache.head
        group = layer.heads // layer.cache.heads
        most = max(1, min(_MAX_QUERIES, _QUERY_WORDS // power_of_two(max(head.key_width, head.value_width))))
        tiles = math.ceil(group / most)
        heads = math.ceil(group / tiles)  # the group is split evenly
        tokens = most // heads if prefill else 1
        thread_rows = min(4, power_of_two(-(-tokens * heads // 2)))
        return cls(tokens, heads, thread_rows, -(-tokens * heads // thread_rows))


class _QueryIndex(NamedTuple):
    valid: Value  # false for the padding at the end of a tile, which repeats another query
    row: Value
    head: Value


class _OnlineSoftmax:
    """A workgroup's running state. Thread i of a row scores key i of a page, and sums values 2i and 2i + 1."""

    def __init__(
        self, workgroup: Workgroup, layer: _Layer, tile: _QueryTile, query: Callable[[Value], _QueryIndex]
    ) -> None:
        self.workgroup = workgroup
        self.layer = layer
        self.query = query
        self.head = layer.cache.head
        self.count = tile.thread_rows * tile.per_row
        self.width = -(-self.head.key_width // _DIMS_A_LOAD) * _DIMS_A_LOAD
        self.lane = workgroup.thread % PAGE
        self.own = [workgroup.thread // PAGE * tile.per_row + i for i in range(tile.per_row)]
        self.ranges = [layer.mask_range(query(n).row) for n in self.own]
        self.queries = shared(F32, self.count * self.width)
        self.scores = shared(F32, self.count * _STRIDE)
        self.maxima = shared(F32, self.count)
        self.factors = shared(F32, self.count)
        # Thread n keeps these two for query n.
        self.max_score = Var(constant(F32, _NO_SCORE))
        self.denominator = Var(zeros(F32))
        self.columns = [2 * self.lane + first for first in range(0, self.head.value_width, 2 * PAGE)]
        self.sums = [[[Var(zeros(F32)) for _ in range(2)] for _ in self.columns] for _ in self.own]

    def load(self, x: Matrix) -> None:
        width = self.head.key_width
        for at in self.workgroup.strided(self.count * self.width):
            query = self.query(at // self.width)
            dim = at % self.width
            number = x[query.row][query.head * width + minimum(dim, width - 1)]
            self.queries[at] = select(dim < width, number * self.layer.scale, 0.0)

    def add(self, page: DeviceKVPage, first_key: Value) -> None:
        """Score a page's keys, update the maxima, and add its weights and values to the rescaled sums."""
        barrier()
        scores = self._scores(page, first_key + self.lane)
        for n, score in zip(self.own, scores):
            self.scores[n * _STRIDE + self.lane] = score
        barrier()
        with when(self.workgroup.thread < self.count):
            max_score = self._over_keys(maximum, self.max_score)
            self.maxima[self.workgroup.thread] = max_score
            self.factors[self.workgroup.thread] = exp(self.max_score - max_score)
            self.max_score.set(max_score)
        barrier()
        for n, score in zip(self.own, scores):
            self.scores[n * _STRIDE + self.lane] = select(score <= _NO_SCORE, 0.0, exp(score - self.maxima[n]))
        barrier()
        with when(self.workgroup.thread < self.count):
            self.denominator.set(self._over_keys(Value.__add__, self.denominator * self.factors[self.workgroup.thread]))
        self._add_values(page)

    def _scores(self, page: DeviceKVPage, key: Value) -> list[Value]:
        layer = self.layer
        dots = [Var(zeros(F32)) for _ in self.own]
        for dim in loop(0, self.width, _DIMS_A_LOAD):
            keys = page.read("keys", self.lane, dim, _DIMS_A_LOAD)
            for n, dot in zip(self.own, dots):
                query = self.queries + n * self.width + dim
                for a, b in zip(keys, query.quad(0) + query.quad(QUAD)):
                    dot.set(fma(a, b, dot))
        scores = []
        for n, dot, (first, end) in zip(self.own, dots, self.ranges):
            score = tanh(dot * (1 / layer.softcap)) * layer.softcap if layer.softcap else dot.get()
            if layer.bias:
                distance = key - layer.step.token(self.query(n).row).index
                score += layer.bias[self.query(n).head][minimum(maximum(distance + layer.reach, 0), 2 * layer.reach)]
            scores.append(select((key >= first) & (key < end), score, _NO_SCORE))
        return scores

    def _over_keys(self, combine: Combine, start: Value) -> Value:
        result = Var(start)
        for key in loop(0, PAGE, QUAD):
            result.set(combine(result, tree_reduce(combine, self.scores.quad(self.workgroup.thread * _STRIDE + key))))
        return result.get()

    def _add_values(self, page: DeviceKVPage) -> None:
        name = "keys" if self.head.latent else "values"
        last = (self.head.value_width - 1) // 2 * 2
        for n, sums in zip(self.own, self.sums):
            for total in (total for pair in sums for total in pair):
                total.set(total * self.factors[n])
        for key in loop(0, PAGE, QUAD):
            weights = [self.scores.quad(n * _STRIDE + key) for n in self.own]
            for c, column in enumerate(self.columns):
                for i in range(QUAD):
                    values = page.read(name, key + i, minimum(column, last), 2)
                    for four, sums in zip(weights, self.sums):
                        for total, value in zip(sums[c], values):
                            total.set(fma(four[i], value, total))

    def store(self, partials: Matrix, split: Value) -> None:
        width = self.head.value_width
        for query, sums in zip(map(self.query, self.own), self.sums):
            partial = self.layer.partial(partials, query.row, split, query.head)
            for column, pair in zip(self.columns, sums):
                for i, total in enumerate(pair):
                    with when(query.valid & (column + i < width)):
                        partial[column + i] = total
        query = self.query(self.workgroup.thread)
        with when(query.valid):
            partial = self.layer.partial(partials, query.row, split, query.head)
            partial[width] = self.max_score
            partial[width + 1] = self.denominator


@kernel
def _flash_attention(workgroup: Workgroup, partials: Matrix, x: Matrix, layer: _Layer, tile: _QueryTile) -> None:
    step = layer.step
    row = workgroup_id(0)
    split = workgroup_id(2)
    return_if(row >= step.header.tokens)
    run = step.run(step.token(row).run)
    count = step.header.splits
    return_if((row - run.first) % tile.tokens != 0)
    last = minimum(row + tile.tokens, run.first + run.length) - 1
    first_page = layer.mask_range(row)[0] // PAGE
    end_page = (layer.mask_range(last)[1] + PAGE - 1) // PAGE
    first_page += (split + count - first_page % count) % count
    return_if(first_page >= end_page)

    group = layer.heads // layer.cache.heads
    parts = -(-group // tile.heads)
    key_head = workgroup_id(1) // parts
    first_head = workgroup_id(1) % parts * tile.heads

    def query(n: Value) -> _QueryIndex:
        own_row = row + n // tile.heads
        head = first_head + n % tile.heads
        valid = (own_row <= last) & (head < group)
        return _QueryIndex(valid, minimum(own_row, last), key_head * group + minimum(head, group - 1))

    softmax = _OnlineSoftmax(workgroup, layer, tile, query)
    softmax.load(x)
    for page in loop(first_page, end_page, count):
        softmax.add(layer.cache.page(step, step.token(row).run, page, key_head), page * PAGE)
    softmax.store(partials, split)


@columnwise
def _merge(
    workgroup: Workgroup, row: Value, out: Matrix, partials: Matrix, layer: _Layer, sinks: Matrix | None
) -> None:
    width = layer.cache.head.value_width
    count = layer.step.header.splits
    first, end = layer.mask_range(row)
    for at in workgroup.columns(layer.heads * width):
        head = at // width
        max_score = Var(sinks[0][head] if sinks else constant(F32, _NO_SCORE))
        total = Var(zeros(F32))
        denominator = Var(constant(F32, 1 if sinks else 0))
        for page in loop(first // PAGE, minimum((end + PAGE - 1) // PAGE, first // PAGE + count)):
            partial = layer.partial(partials, row, page % count, head)
            higher = maximum(max_score, partial[width])
            old = exp(max_score - higher)
            new = exp(partial[width] - higher)
            total.set(fma(total, old, partial[at % width] * new))
            denominator.set(fma(denominator, old, partial[width + 1] * new))
            max_score.set(higher)
        out[row][at] = select(first < end, total / denominator, 0.0)


@lower.register
def _lower_attention(op: ops.Attention, to: GpuLowering, x: Buffer, *stored: None) -> Buffer:
    """`stored` stands for the writes to the KV cache, which must come first and have no value."""
    cache = DeviceKVCacheLayer.of(to, op.region)
    width = op.region.head.value_width
    bias = None if op.relative_bias is None else to.constant(op.relative_bias)
    reach = 0 if op.relative_bias is None else op.relative_bias.shape[1] // 2
    layer = _Layer(cache, to.descriptor, to.value.width // width, op.scale, op.attention_mask, op.softcap, bias, reach)
    partials = to.scratch(max(PARTIALS, to.step.capacity), layer.heads * (width + 2))

    def add(tile: _QueryTile, sizes: range) -> None:
        across = cache.heads * -(-layer.heads // cache.heads // tile.heads)
        call = _flash_attention(partials, x, layer, tile).only(sizes)
        to.schedule.add_launch(to.kind, call, tile.thread_rows * PAGE, lambda size: (size, across, splits(size)))

    add(_QueryTile.of(layer, prefill=False), range(1, _MAX_DECODE_TOKENS + 1))
    add(_QueryTile.of(layer, prefill=True), range(_MAX_DECODE_TOKENS + 1, ANY_SIZE.stop))
    return to.each_row(_merge, partials, layer, None if op.sinks is None else to.constant(op.sinks))
