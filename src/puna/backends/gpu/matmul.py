"""Matrix products, plain and by expert, and the reading of single rows of a weight."""

import math
from collections import defaultdict
from contextlib import nullcontext
from typing import Any, NamedTuple

from puna.backends.gpu import dots
from puna.backends.gpu.activations import Activations, prepared
from puna.backends.gpu.descriptor import Descriptor
from puna.backends.gpu.lowering import GpuLowering, lower
from puna.backends.gpu.packing import RUN, STRIPE, Chunk
from puna.backends.gpu.team import Team
from puna.backends.gpu.tiles import Shape, tile_product
from puna.backends.gpu.weights import padded_rows
from puna.backends.shared.calls import ANY_SIZE, Buffer, Matrix, kernel
from puna.gguf import Tensor
from puna.graph import ops
from puna.graph import value as symbolic
from puna.graph.value import RowKind
from puna.kernels.ir import I32
from puna.kernels.language import loop, minimum, return_if, when
from puna.kernels.threads import Words, barrier, team_number
from puna.kernels.values import Index, Value

FEW = 16  # steps of up to this many rows stream the weights, and give each row the same bits
_TOGETHER = 4  # rows in one pass over the weights
_ROUTING_THREADS = 256
_LARGE_FROM = 129  # rows

# For few rows or experts, and for many.
FLOAT_TILES = Shape("floats", 128, 64, 32, 1), Shape("floats", 128, 64, 64, 1)
TENSOR_TILES = Shape("halves", 256, 64, 32, 4), Shape("halves", 256, 128, 128, 2)


class _Product(NamedTuple):
    """The work is a list of pairs of a token and one of its `chosen` experts. A plain product has one expert."""

    x: Activations
    chunk: Chunk
    width: int  # of the result for one pair
    chosen: int
    step: Descriptor
    rows: RowKind

    @property
    def pairs(self) -> Value:
        return self.step.row_count(self.rows) * self.chosen

    def inputs(self, pair: Value) -> Words:
        return self.x.part(pair // self.chosen, pair % self.chosen)

    def store(self, out: Matrix, pair: Value, row: Value, total: Value) -> None:
        with when(row < min(self.chunk.stripes * STRIPE, self.width - self.chunk.first)):
            token = pair // self.chosen
            total = total * self.x.factor(token)[0] if self.x.form == "halves" else total
            out[token][pair % self.chosen * self.width + self.chunk.first + row] = total


class _Routes(NamedTuple):
    """The pairs of each expert, in no order, and the tiles into which they fall."""

    counts: Any  # for each expert, and then of the tiles
    pairs: Any  # [expert, place]
    tiles: Any  # [tile, (expert, first place)]
    experts: int


@kernel
def _stream(team: Team, out: Matrix, product: _Product, choices: Matrix | None, together: int) -> None:
    first = team_number(0) * together
    stripe = team_number(1)
    chosen = product.chosen
    if choices or together > 1:  # otherwise there is just one, and the weights need not wait for the count
        return_if(first >= product.pairs)
    expert = choices[first // chosen][first % chosen].to(I32) if choices else 0
    inputs = [product.inputs(first + t) for t in range(together)]
    total = dots.stripe_product(team, product.chunk, expert, stripe, product.x, inputs)
    with when(team.thread < together * STRIPE):
        product.store(out, first + team.thread // STRIPE, stripe * STRIPE + team.thread % STRIPE, total)


@kernel
def _tile(team: Team, out: Matrix, product: _Product, routes: _Routes | None, shape: Shape) -> None:
    tile = team_number(0)
    first_row = team_number(1) * shape.rows
    expert: Index = 0
    if routes:
        return_if(tile >= routes.counts[0][routes.experts])
        expert = routes.tiles[tile][0]
        first = routes.tiles[tile][1]
        end = routes.counts[0][expert]
    else:
        first = tile * shape.tokens
        end = product.pairs
        return_if(first >= end)

    def pair(n: Value) -> Value:
        place = minimum(first + n, end - 1)
        return routes.pairs[expert][place] if routes else place

    for n, row, total in tile_product(team, shape, product.chunk, expert, first_row, lambda n: product.inputs(pair(n))):
        with when(first + n < end):
            product.store(out, pair(n), first_row + row, total)


@kernel
def _route(
    team: Team, routes: _Routes, choices: Matrix, chosen: int, step: Descriptor, rows: RowKind, tile: int
) -> None:
    """No token chooses an expert twice, so none has more pairs than the step has rows."""
    for expert in team.strided(routes.experts + 1):
        routes.counts[0][expert] = 0
    barrier(storage=True)
    for pair in loop(team.thread, step.row_count(rows) * chosen, team.threads):
        expert = choices[pair // chosen][pair % chosen].to(I32)
        place = routes.counts[0].add_atomically(expert, 1)
        routes.pairs[expert][place] = pair
        with when(place % tile == 0):
            listed = routes.tiles[routes.counts[0].add_atomically(routes.experts, 1)]
            listed[0] = expert
            listed[1] = place


def _shapes(to: GpuLowering, tensor: Tensor) -> tuple[Shape, Shape]:
    return TENSOR_TILES if to.traits.tensor_cores and tensor.format.name != "F32" else FLOAT_TILES


def _operands(to: GpuLowering, x: Buffer, tensor: Tensor, few: int) -> tuple[Activations, Activations]:
    """For streaming, and for tiles."""
    forms: Any = "codes" if tensor.format.quantized else "floats", _shapes(to, tensor)[0].form
    sizes = (ANY_SIZE, ANY_SIZE) if forms[0] == forms[1] else (range(1, few + 1), range(few + 1, ANY_SIZE.stop))
    streamed, tiled = (prepared(to, x, tensor.shape[-1], form, size) for form, size in zip(forms, sizes))
    return streamed, tiled


def _add_stream(to: GpuLowering, out: Buffer, product: _Product, choices: Buffer | None, sizes: range) -> None:
    together = _TOGETHER if sizes.start > 1 else 1
    call = _stream(out, product, choices, together).only(sizes)
    stripes = product.chunk.stripes
    to.schedule.spread(to.kind, call, dots.THREADS, lambda size: (-(-size * product.chosen // together), stripes, 1))


def _add_tiles(
    to: GpuLowering, out: Buffer, product: _Product, routes: _Routes | None, shape: Shape, sizes: range
) -> None:
    down = -(-product.chunk.stripes * STRIPE // shape.rows)
    experts = routes.experts if routes else 1
    call = _tile(out, product, routes, shape).only(sizes)
    to.schedule.spread(
        to.kind, call, shape.threads, lambda size: (_tiles(size * product.chosen, experts, shape), down, 1)
    )


def _tiles(pairs: int, experts: int, shape: Shape) -> int:
    """At most."""
    return (pairs + min(pairs, experts) * (shape.tokens - 1)) // shape.tokens


def _siblings(to: GpuLowering) -> dict[symbolic.Value, list[tuple[symbolic.Value, Tensor]]]:
    """The plain products of each input."""
    products = defaultdict(list)
    for value in to.graph.values:
        if isinstance(value.op, ops.MatMul):
            products[value.inputs[0]].append((value, value.op.weight))
    return products


def _multiply_all(to: GpuLowering, x: Buffer) -> dict[symbolic.Value, Buffer]:
    """Matrices that have the same input and format are joined, so that one launch reads them all."""
    siblings = to.once(_siblings, lambda: _siblings(to))[to.value.inputs[0]]
    results: dict[symbolic.Value, Buffer] = {}
    for format in dict.fromkeys(tensor.format for _, tensor in siblings):
        values, tensors = zip(*((value, tensor) for value, tensor in siblings if tensor.format is format))
        starts = [sum(map(padded_rows, tensors[:i])) for i in range(len(tensors))]
        out = to.rows(starts[-1] + values[-1].width)
        results |= {value: out + start for value, start in zip(values, starts)}
        (streamed, tiled) = _operands(to, x, tensors[0], FEW)
        (small, large) = _shapes(to, tensors[0])
        for chunk in to.weights.chunks(list(tensors)):
            product = _Product(streamed, chunk, out.storage.stride, 1, to.descriptor, to.kind)
            for sizes in (range(1, 2), range(2, FEW + 1)):
                _add_stream(to, out, product, None, sizes)
            for shape, sizes in ((small, range(FEW + 1, _LARGE_FROM)), (large, range(_LARGE_FROM, ANY_SIZE.stop))):
                _add_tiles(to, out, product._replace(x=tiled), None, shape, sizes)
    return results


@lower.register
def _matmul(op: ops.MatMul, to: GpuLowering, x: Buffer) -> Buffer:
    return to.once((_multiply_all, to.value.inputs[0]), lambda: _multiply_all(to, x))[to.value]


@lower.register
def _expert_matmul(op: ops.ExpertMatMul, to: GpuLowering, x: Buffer, choices: Buffer) -> Buffer:
    out = to.rows()
    (experts, width, _) = op.weight.shape
    chosen = to.value.inputs[1].width
    few, shape = max(FEW, 2 * experts // chosen), _shapes(to, op.weight)[0]  # until tokens begin to share experts
    many = range(few + 1, ANY_SIZE.stop)
    capacity = to.step.capacity

    def route() -> _Routes:
        sizes = (1, experts + 1), (experts, capacity), (_tiles(capacity * chosen, experts, shape), 2)
        counts, pairs, tiles = (to.scratch(*size, "i4") for size in sizes)
        routes = _Routes(counts, pairs, tiles, experts)
        call = _route(routes, choices, chosen, to.descriptor, to.kind, shape.tokens).only(many)
        to.schedule.spread(to.kind, call, _ROUTING_THREADS, lambda size: (1, 1, 1))
        return routes

    streamed, tiled = _operands(to, x, op.weight, few)
    routes = to.once((to.value.inputs[1], to.kind, experts, shape.tokens), route)
    for chunk in to.weights.chunks([op.weight]):
        product = _Product(streamed, chunk, width, chosen, to.descriptor, to.kind)
        _add_stream(to, out, product, choices, range(1, few + 1))
        _add_tiles(to, out, product._replace(x=tiled), routes, shape, many)
    return out


@kernel
def _embed(team: Team, row: Value, out: Matrix, step: Descriptor, field: str, chunk: Chunk, entries: int) -> None:
    entry = minimum(getattr(step.token(row), field), entries - 1) - chunk.first
    depth = chunk.packing.depth
    with when((entry >= 0) & (entry < chunk.stripes * STRIPE)):
        for run in team.strided(-(-depth // RUN)):
            for i, weight in enumerate(chunk.decode(0, entry, run)):
                with when(run * RUN + i < depth) if 0 < depth % RUN <= i else nullcontext():
                    out[row][run * RUN + i] = weight


@lower.register
def _lower_embed(op: ops.Embed, to: GpuLowering) -> Buffer:
    out = to.rows()
    for chunk in to.weights.chunks([op.table]):
        to.chain(_embed(out, to.descriptor, op.field, chunk, math.prod(op.table.shape[:-1])))
    return out
