"""Lowers matrix products, plain and mixture-of-experts, to GEMV or GEMM by the step's size. Also embedding lookups."""

import math
from collections import defaultdict
from contextlib import nullcontext
from typing import Any, NamedTuple

from puna.backends.gpu import gemv
from puna.backends.gpu.activations import Activations, prepared
from puna.backends.gpu.descriptor import Descriptor
from puna.backends.gpu.gemm import TileShape, gemm
from puna.backends.gpu.lowering import GpuLowering, lower
from puna.backends.gpu.packing import PANEL, SUBBLOCK, Chunk
from puna.backends.gpu.weights import padded_rows
from puna.backends.gpu.workgroup import Workgroup
from puna.backends.shared.calls import ANY_SIZE, Buffer, Matrix, kernel
from puna.gguf import Tensor
from puna.graph import ops
from puna.graph import value as symbolic
from puna.graph.value import RowKind
from puna.kernels.ir import I32
from puna.kernels.language import loop, minimum, return_if, when
from puna.kernels.threads import Words, barrier, workgroup_id
from puna.kernels.values import Index, Value

MAX_GEMV_ROWS = 16  # steps of up to this many rows use GEMV, whose results do not depend on the batch
_GEMV_BATCH = 4  # rows in one pass over the weights
_ROUTING_THREADS = 256
_LARGE_FROM = 129  # rows, from which GEMM takes the large tile

# A small tile, for few rows or for experts, and a large one.
FLOAT_TILES = TileShape("floats", 128, 64, 32, 1), TileShape("floats", 128, 64, 64, 1)
MMA_TILES = TileShape("halves", 256, 64, 32, 4), TileShape("halves", 256, 128, 128, 2)


class _MatMul(NamedTuple):
    """The work is a list of pairs of a token and one of its `chosen` experts. A plain matmul has one expert."""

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
        with when(row < min(self.chunk.panels * PANEL, self.width - self.chunk.first)):
            token = pair // self.chosen
            total = total * self.x.factor(token)[0] if self.x.form == "halves" else total
            out[token][pair % self.chosen * self.width + self.chunk.first + row] = total


class _Routes(NamedTuple):
    """The pairs of each expert, in no order, and the GEMM tiles that cover them."""

    counts: Any  # for each expert, and then of the tiles
    pairs: Any  # [expert, place]
    tiles: Any  # [tile, (expert, first place)]
    experts: int


@kernel
def _gemv(workgroup: Workgroup, out: Matrix, matmul: _MatMul, choices: Matrix | None, batch: int) -> None:
    first = workgroup_id(0) * batch
    panel = workgroup_id(1)
    chosen = matmul.chosen
    if choices or batch > 1:  # otherwise there is just one, and the weights need not wait for the count
        return_if(first >= matmul.pairs)
    expert = choices[first // chosen][first % chosen].to(I32) if choices else 0
    inputs = [matmul.inputs(first + t) for t in range(batch)]
    total = gemv.gemv(workgroup, matmul.chunk, expert, panel, matmul.x, inputs)
    with when(workgroup.thread < batch * PANEL):
        matmul.store(out, first + workgroup.thread // PANEL, panel * PANEL + workgroup.thread % PANEL, total)


@kernel
def _gemm(workgroup: Workgroup, out: Matrix, matmul: _MatMul, routes: _Routes | None, shape: TileShape) -> None:
    tile = workgroup_id(0)
    first_row = workgroup_id(1) * shape.rows
    expert: Index = 0
    if routes:
        return_if(tile >= routes.counts[0][routes.experts])
        expert = routes.tiles[tile][0]
        first = routes.tiles[tile][1]
        end = routes.counts[0][expert]
    else:
        first = tile * shape.tokens
        end = matmul.pairs
        return_if(first >= end)

    def pair(n: Value) -> Value:
        place = minimum(first + n, end - 1)
        return routes.pairs[expert][place] if routes else place

    for n, row, total in gemm(workgroup, shape, matmul.chunk, expert, first_row, lambda n: matmul.inputs(pair(n))):
        with when(first + n < end):
            matmul.store(out, pair(n), first_row + row, total)


@kernel
def _route(
    workgroup: Workgroup, routes: _Routes, choices: Matrix, chosen: int, step: Descriptor, rows: RowKind, tile: int
) -> None:
    """Group pairs by expert. No token chooses an expert twice, so an expert has at most one pair for each row."""
    for expert in workgroup.strided(routes.experts + 1):
        routes.counts[0][expert] = 0
    barrier(storage=True)
    for pair in loop(workgroup.thread, step.row_count(rows) * chosen, workgroup.threads):
        expert = choices[pair // chosen][pair % chosen].to(I32)
        place = routes.counts[0].atomic_add(expert, 1)
        routes.pairs[expert][place] = pair
        with when(place % tile == 0):
            listed = routes.tiles[routes.counts[0].atomic_add(routes.experts, 1)]
            listed[0] = expert
            listed[1] = place


def _shapes(to: GpuLowering, tensor: Tensor) -> tuple[TileShape, TileShape]:
    return MMA_TILES if to.traits.tensor_cores and tensor.format.name != "F32" else FLOAT_TILES


def _operands(to: GpuLowering, x: Buffer, tensor: Tensor, few: int) -> tuple[Activations, Activations]:
    """The input as GEMV reads it, and as GEMM does."""
    forms: Any = "codes" if tensor.format.quantized else "floats", _shapes(to, tensor)[0].form
    sizes = (ANY_SIZE, ANY_SIZE) if forms[0] == forms[1] else (range(1, few + 1), range(few + 1, ANY_SIZE.stop))
    gemv_input, gemm_input = (prepared(to, x, tensor.shape[-1], form, size) for form, size in zip(forms, sizes))
    return gemv_input, gemm_input


def _add_gemv(to: GpuLowering, out: Buffer, matmul: _MatMul, choices: Buffer | None, sizes: range) -> None:
    batch = _GEMV_BATCH if sizes.start > 1 else 1
    call = _gemv(out, matmul, choices, batch).only(sizes)
    panels = matmul.chunk.panels
    to.schedule.add_launch(to.kind, call, gemv.THREADS, lambda size: (-(-size * matmul.chosen // batch), panels, 1))


def _add_gemm(
    to: GpuLowering, out: Buffer, matmul: _MatMul, routes: _Routes | None, shape: TileShape, sizes: range
) -> None:
    down = -(-matmul.chunk.panels * PANEL // shape.rows)
    experts = routes.experts if routes else 1
    call = _gemm(out, matmul, routes, shape).only(sizes)
    to.schedule.add_launch(
        to.kind, call, shape.threads, lambda size: (_max_tiles(size * matmul.chosen, experts, shape), down, 1)
    )


def _max_tiles(pairs: int, experts: int, shape: TileShape) -> int:
    """An upper bound on the tiles that cover some pairs."""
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
        gemv_input, gemm_input = _operands(to, x, tensors[0], MAX_GEMV_ROWS)
        small, large = _shapes(to, tensors[0])
        for chunk in to.weights.chunks(list(tensors)):
            matmul = _MatMul(gemv_input, chunk, out.storage.stride, 1, to.descriptor, to.kind)
            for sizes in (range(1, 2), range(2, MAX_GEMV_ROWS + 1)):
                _add_gemv(to, out, matmul, None, sizes)
            matmul = matmul._replace(x=gemm_input)
            _add_gemm(to, out, matmul, None, small, range(MAX_GEMV_ROWS + 1, _LARGE_FROM))
            _add_gemm(to, out, matmul, None, large, range(_LARGE_FROM, ANY_SIZE.stop))
    return results


@lower.register
def _lower_matmul(op: ops.MatMul, to: GpuLowering, x: Buffer) -> Buffer:
    return to.once((_multiply_all, to.value.inputs[0]), lambda: _multiply_all(to, x))[to.value]


@lower.register
def _lower_expert_matmul(op: ops.ExpertMatMul, to: GpuLowering, x: Buffer, choices: Buffer) -> Buffer:
    out = to.rows()
    experts, width, _ = op.weight.shape
    chosen = to.value.inputs[1].width
    few = max(MAX_GEMV_ROWS, 2 * experts // chosen)  # GEMM pays only once tokens share experts
    shape = _shapes(to, op.weight)[0]
    many = range(few + 1, ANY_SIZE.stop)
    capacity = to.step.capacity

    def route() -> _Routes:
        sizes = (1, experts + 1), (experts, capacity), (_max_tiles(capacity * chosen, experts, shape), 2)
        counts, pairs, tiles = (to.scratch(*size, "i4") for size in sizes)
        routes = _Routes(counts, pairs, tiles, experts)
        call = _route(routes, choices, chosen, to.descriptor, to.kind, shape.tokens).only(many)
        to.schedule.add_launch(to.kind, call, _ROUTING_THREADS, lambda size: (1, 1, 1))
        return routes

    gemv_input, gemm_input = _operands(to, x, op.weight, few)
    routes = to.once((to.value.inputs[1], to.kind, experts, shape.tokens), route)
    for chunk in to.weights.chunks([op.weight]):
        matmul = _MatMul(gemv_input, chunk, width, chosen, to.descriptor, to.kind)
        _add_gemv(to, out, matmul, choices, range(1, few + 1))
        _add_gemm(to, out, matmul._replace(x=gemm_input), routes, shape, many)
    return out


@kernel
def _embed(
    workgroup: Workgroup, row: Value, out: Matrix, step: Descriptor, field: str, chunk: Chunk, entries: int
) -> None:
    entry = minimum(getattr(step.token(row), field), entries - 1) - chunk.first
    depth = chunk.packing.depth
    with when((entry >= 0) & (entry < chunk.panels * PANEL)):
        for subblock in workgroup.strided(-(-depth // SUBBLOCK)):
            for i, weight in enumerate(chunk.decode(0, entry, subblock)):
                with when(subblock * SUBBLOCK + i < depth) if 0 < depth % SUBBLOCK <= i else nullcontext():
                    out[row][subblock * SUBBLOCK + i] = weight


@lower.register
def _lower_embed(op: ops.Embed, to: GpuLowering) -> Buffer:
    out = to.rows()
    for chunk in to.weights.chunks([op.table]):
        to.chain(_embed(out, to.descriptor, op.field, chunk, math.prod(op.table.shape[:-1])))
    return out
