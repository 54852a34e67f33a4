"""Attention. A team takes some queries that share a key head, and every so many pages of their keys.

It goes a page at a time with a running softmax, and leaves partial results, which are then merged in order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from puna.backends.gpu.cache import Cached, Paged
from puna.backends.gpu.descriptor import PARTIALS, Descriptor, splits
from puna.backends.gpu.lowering import GpuLowering, lower
from puna.backends.gpu.team import Team, power_of_two, tree
from puna.backends.shared.calls import ANY_SIZE, Buffer, Matrix, columnwise, kernel
from puna.backends.shared.sight import seen_keys
from puna.backends.shared.simd import Combine
from puna.graph import ops
from puna.graph.layout import PAGE
from puna.kernels.ir import F32
from puna.kernels.language import fma, loop, maximum, minimum, return_if, select, when, zeros
from puna.kernels.maths import exp, tanh
from puna.kernels.threads import QUAD, barrier, shared, team_number
from puna.kernels.values import Pointer, Value, Var, constant

_APART = 64  # in steps of up to this many tokens, each token has teams of its own
_MOST_QUERIES, _QUERY_WORDS = 32, 4096  # of a team
_LINES = 8  # of a key, in one load
_STRIDE = PAGE + QUAD  # between the scores of two queries, so that they start in different banks
_NEVER = -1e30


class _Layer(NamedTuple):
    cache: Cached
    step: Descriptor
    heads: int  # of the queries
    scale: float
    attention_mask: ops.AttentionMask
    softcap: float | None
    bias: Any
    reach: int

    def sight(self, row: Value) -> tuple[Value, Value]:
        token = self.step.token(row)
        return seen_keys(self.attention_mask, token, self.step.run(token.run), row)

    def partial(self, partials: Matrix, row: Value, split: Value, head: Value) -> Pointer:
        """Weighted values, then the peak of the scores and the sum of the weights."""
        return partials[row * self.step.header.splits + split] + head * (self.cache.head.value_width + 2)


class _Share(NamedTuple):
    """A team's queries are `heads` heads of `tokens` tokens. Its threads form `hands` of 64, with `each` queries."""

    tokens: int
    heads: int
    hands: int
    each: int

    @classmethod
    def of(cls, layer: _Layer, together: bool) -> "_Share":
        head = layer.cache.head
        group = layer.heads // layer.cache.heads
        most = max(1, min(_MOST_QUERIES, _QUERY_WORDS // power_of_two(max(head.key_width, head.value_width))))
        heads = -(-group // -(-group // most))
        tokens = most // heads if together else 1
        hands = min(4, power_of_two(-(-tokens * heads // 2)))
        return cls(tokens, heads, hands, -(-tokens * heads // hands))


class _Query(NamedTuple):
    real: Value  # a team's last queries may only repeat others
    row: Value
    head: Value


class _Sweep:
    """A team's running softmax. Thread 64 * h + i has key i of a page, and then pairs of columns from 2i on."""

    def __init__(self, team: Team, layer: _Layer, share: _Share, query: Callable[[Value], _Query]) -> None:
        self.team = team
        self.layer = layer
        self.query = query
        self.head = layer.cache.head
        self.count = share.hands * share.each
        self.width = -(-self.head.key_width // _LINES) * _LINES
        self.lane = team.thread % PAGE
        self.own = [team.thread // PAGE * share.each + i for i in range(share.each)]
        self.sights = [layer.sight(query(n).row) for n in self.own]
        self.queries = shared(F32, self.count * self.width)
        self.scores = shared(F32, self.count * _STRIDE)
        self.peaks = shared(F32, self.count)
        self.factors = shared(F32, self.count)
        self.peak, self.mass = Var(constant(F32, _NEVER)), Var(zeros(F32))  # of query n, in thread n
        self.columns = [2 * self.lane + first for first in range(0, self.head.value_width, 2 * PAGE)]
        self.sums = [[[Var(zeros(F32)) for _ in range(2)] for _ in self.columns] for _ in self.own]

    def load(self, x: Matrix) -> None:
        width = self.head.key_width
        for at in self.team.strided(self.count * self.width):
            query = self.query(at // self.width)
            line = at % self.width
            number = x[query.row][query.head * width + minimum(line, width - 1)]
            self.queries[at] = select(line < width, number * self.layer.scale, 0.0)

    def add(self, page: Paged, first_key: Value) -> None:
        barrier()
        scores = self._scores(page, first_key + self.lane)
        for n, score in zip(self.own, scores):
            self.scores[n * _STRIDE + self.lane] = score
        barrier()
        with when(self.team.thread < self.count):
            peak = self._over_keys(maximum, self.peak)
            self.peaks[self.team.thread], self.factors[self.team.thread] = peak, exp(self.peak - peak)
            self.peak.set(peak)
        barrier()
        for n, score in zip(self.own, scores):
            self.scores[n * _STRIDE + self.lane] = select(score <= _NEVER, 0.0, exp(score - self.peaks[n]))
        barrier()
        with when(self.team.thread < self.count):
            self.mass.set(self._over_keys(Value.__add__, self.mass * self.factors[self.team.thread]))
        self._add_values(page)

    def _scores(self, page: Paged, key: Value) -> list[Value]:
        layer = self.layer
        dots = [Var(zeros(F32)) for _ in self.own]
        for line in loop(0, self.width, _LINES):
            keys = page.read("keys", self.lane, line, _LINES)
            for n, dot in zip(self.own, dots):
                query = self.queries + n * self.width + line
                for a, b in zip(keys, query.quad(0) + query.quad(QUAD)):
                    dot.set(fma(a, b, dot))
        scores = []
        for n, dot, (first, end) in zip(self.own, dots, self.sights):
            score = tanh(dot * (1 / layer.softcap)) * layer.softcap if layer.softcap else dot.get()
            if layer.bias:
                distance = key - layer.step.token(self.query(n).row).index
                score += layer.bias[self.query(n).head][minimum(maximum(distance + layer.reach, 0), 2 * layer.reach)]
            scores.append(select((key >= first) & (key < end), score, _NEVER))
        return scores

    def _over_keys(self, combine: Combine, start: Value) -> Value:
        result = Var(start)
        for key in loop(0, PAGE, QUAD):
            result.set(combine(result, tree(combine, self.scores.quad(self.team.thread * _STRIDE + key))))
        return result.get()

    def _add_values(self, page: Paged) -> None:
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
                    with when(query.real & (column + i < width)):
                        partial[column + i] = total
        query = self.query(self.team.thread)
        with when(query.real):
            partial = self.layer.partial(partials, query.row, split, query.head)
            partial[width] = self.peak
            partial[width + 1] = self.mass


@kernel
def _attend(team: Team, partials: Matrix, x: Matrix, layer: _Layer, share: _Share) -> None:
    step = layer.step
    row = team_number(0)
    split = team_number(2)
    return_if(row >= step.header.tokens)
    run = step.run(step.token(row).run)
    count = step.header.splits
    return_if((row - run.first) % share.tokens != 0)
    last = minimum(row + share.tokens, run.first + run.length) - 1
    first_page = layer.sight(row)[0] // PAGE
    end_page = (layer.sight(last)[1] + PAGE - 1) // PAGE
    first_page += (split + count - first_page % count) % count
    return_if(first_page >= end_page)

    group = layer.heads // layer.cache.heads
    parts = -(-group // share.heads)
    key_head = team_number(1) // parts
    first_head = team_number(1) % parts * share.heads

    def query(n: Value) -> _Query:
        own_row = row + n // share.heads
        head = first_head + n % share.heads
        real = (own_row <= last) & (head < group)
        return _Query(real, minimum(own_row, last), key_head * group + minimum(head, group - 1))

    sweep = _Sweep(team, layer, share, query)
    sweep.load(x)
    for page in loop(first_page, end_page, count):
        sweep.add(layer.cache.page(step, step.token(row).run, page, key_head), page * PAGE)
    sweep.store(partials, split)


@columnwise
def _merge(team: Team, row: Value, out: Matrix, partials: Matrix, layer: _Layer, sinks: Matrix | None) -> None:
    width = layer.cache.head.value_width
    count = layer.step.header.splits
    (first, end) = layer.sight(row)
    for at in team.columns(layer.heads * width):
        head = at // width
        peak = Var(sinks[0][head] if sinks else constant(F32, _NEVER))
        total = Var(zeros(F32))
        mass = Var(constant(F32, 1 if sinks else 0))
        for page in loop(first // PAGE, minimum((end + PAGE - 1) // PAGE, first // PAGE + count)):
            partial = layer.partial(partials, row, page % count, head)
            higher = maximum(peak, partial[width])
            old = exp(peak - higher)
            new = exp(partial[width] - higher)
            total.set(fma(total, old, partial[at % width] * new))
            mass.set(fma(mass, old, partial[width + 1] * new))
            peak.set(higher)
        out[row][at] = select(first < end, total / mass, 0.0)


@lower.register
def _lower_attention(op: ops.Attention, to: GpuLowering, x: Buffer, *stored: None) -> Buffer:
    cache = Cached.of(to, op.region)
    width = op.region.head.value_width
    bias, reach = (
        (None, 0) if op.relative_bias is None else (to.constant(op.relative_bias), op.relative_bias.shape[1] // 2)
    )
    layer = _Layer(cache, to.descriptor, to.value.width // width, op.scale, op.attention_mask, op.softcap, bias, reach)
    partials = to.scratch(max(PARTIALS, to.step.capacity), layer.heads * (width + 2))

    def add(share: _Share, sizes: range) -> None:
        across = cache.heads * -(-layer.heads // cache.heads // share.heads)
        call = _attend(partials, x, layer, share).only(sizes)
        to.schedule.spread(to.kind, call, share.hands * PAGE, lambda size: (size, across, splits(size)))

    add(_Share.of(layer, together=False), range(1, _APART + 1))
    add(_Share.of(layer, together=True), range(_APART + 1, ANY_SIZE.stop))
    return to.each_row(_merge, partials, layer, None if op.sinks is None else to.constant(op.sinks))
