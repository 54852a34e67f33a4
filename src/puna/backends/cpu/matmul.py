"""Matrix products, plain and by expert, and the reading of single rows of a weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu import tiles
from puna.backends.cpu.calls import Buffer, Count, Matrix, Routine, buffer, kernel
from puna.backends.cpu.lowering import Lowering, lower
from puna.backends.cpu.packing import Activations, PackedBlock, Source, quantize, tile_of
from puna.backends.cpu.program import ONCE
from puna.backends.cpu.target import Target
from puna.backends.cpu.weights import Weight
from puna.graph import ops
from puna.kernels.form import ADDRESS, F32, I32, I64, U8
from puna.kernels.language import call, local, loop, minimum, select, when
from puna.kernels.values import Pointer, Records, Value, Var
from puna.quant import Format

_GRAIN = 8  # a tile has up to 2**8 tokens, whose activations stay in the cache from one stripe to the next
_AHEAD = 8192  # bytes between the end of the block being read and the weights being prefetched

# The tokens that chose one expert are `count` entries of the order, from `first` on.
_SHARE = np.dtype([("expert", "i8"), ("first", "i8"), ("count", "i8")])

Places = Callable[[Value], tuple[Pointer, Pointer]]  # the activations and the results of a tile's nth token


class _Tiles(NamedTuple):
    """One way to multiply a stripe."""

    routines: Any  # the address of a tile for each number of tokens
    prefetches: Any  # that one pass issues


class _Panel(NamedTuple):
    scratch: Any
    unpack: Any
    passes: Any  # over a stripe, from which it pays to unpack it first
    tiles: _Tiles


class _Stripes(NamedTuple):
    """A weight as a kernel's argument."""

    rows: Any
    blocks: Any
    size: Any  # of a stripe, in bytes
    per_expert: Any
    direct: _Tiles
    panel: _Panel | None
    stored: Any  # every stripe, or scratch for one
    source: Source | None  # if each must be repacked when it is used

    @classmethod
    def of(cls, to: Lowering, weight: Weight) -> "_Stripes":
        target, format = to.target, weight.tensor.format

        def table(tile: Callable[..., Routine], **fixed: Any) -> NDArray[np.int64]:
            counts = range(1, tile_of(target, format.quantized).tokens + 1)
            return to.once((tile, *fixed.values()), lambda: to.addresses(tile(**fixed, tokens=n) for n in counts))

        tile, panel = tiles.packed_tile if format.quantized else tiles.float_tile, None
        direct = _Tiles(table(tile, format=format), weight.blocks * tiles.prefetches(target, format))
        if format.quantized:
            shape, groups = tiles.Product.for_format(target, format), weight.tensor.shape[-1] // format.group
            unpacked = _Tiles(table(tiles.panel_tile, shape=shape), groups * shape.prefetches)
            scratch = buffer(0, groups * shape.panel_words * weight.height)
            panel = _Panel(scratch, tiles.unpack_panel(format=format), tiles.panel_passes(target, format), unpacked)
        sizes = weight.rows, weight.blocks, weight.stripe_bytes, weight.stripe_count
        if weight.stripes is None:
            return cls(*sizes, direct, panel, buffer(0, weight.stripe_bytes, "u1"), weight.source)
        return cls(*sizes, direct, panel, weight.stripes, None)

    def multiply(self, target: Target, number: Value, tokens: Value, places: Places) -> None:
        vectors, most = tile_of(target, quantized=self.panel is not None)
        stripe, height, passes = self.stored[number], vectors * target.lanes, (tokens + most - 1) // most
        if self.source:
            self.source.pack_into(stripe, number, height)
        weights, routines, prefetches = map(Var, (stripe.address, self.direct.routines.address, self.direct.prefetches))
        if self.panel:
            with when(passes >= self.panel.passes):
                call(self.panel.unpack, self.panel.scratch[0], stripe, self.blocks)
                weights.set(self.panel.scratch[0].address)
                routines.set(self.panel.tiles.routines.address)
                prefetches.set(self.panel.tiles.prefetches)
        # One pass prefetches just ahead of itself. Several share out the next stripe, so that memory is never idle.
        ahead = stripe + select(passes == 1, self.size // self.blocks + _AHEAD, self.size)
        step = minimum(64, (self.size + passes * prefetches - 1) // (passes * prefetches))
        column = number % self.per_expert * height
        for p in loop(passes):
            first, end = tokens * p // passes, tokens * (p + 1) // passes
            tile = Pointer(routines.op, U8).follow(end - first - 1, U8).address
            with _operands(lambda t: places(first + t), end - first, most, column, self.rows, height) as (xs, outs):
                call(tile, weights, self.blocks, xs, outs, ahead + self.size * p // passes, step)


@contextmanager
def _operands(
    places: Places, tokens: Value, most: int, column: Value, end: Value, height: int
) -> Iterator[tuple[Pointer, Pointer]]:
    """Where a pass reads and writes. A tile stores whole stripes, so the results of a partial one are copied."""
    xs, outs, spare = local(ADDRESS, most), local(ADDRESS, most), local(F32, most * height)
    partial = column + height > end
    for t in loop(tokens):
        x, out = places(t)
        xs[t], outs[t] = x.address, select(partial, (spare + t * height).address, (out + column).address)
    yield xs, outs
    with when(partial):
        for t in loop(tokens):
            out = places(t)[1] + column
            for c in loop(end - column):
                out[c] = spare[t * height + c]


@kernel
def _multiply(target: Target, tile: Value, out: Matrix, x: Matrix, count: Pointer, weight: _Stripes) -> None:
    first = tile // weight.per_expert << _GRAIN
    tokens = minimum(1 << _GRAIN, count[0] - first)
    weight.multiply(target, tile % weight.per_expert, tokens, lambda t: (x[first + t], out[first + t]))


@kernel
def _multiply_experts(
    target: Target, tile: Value, out: Matrix, x: Matrix, part: Value, shares: Matrix, order: Matrix, weight: _Stripes
) -> None:
    share = shares.records()[tile // weight.per_expert]

    def places(t: Value) -> tuple[Pointer, Pointer]:
        row, choice = (order[0][2 * (share.first + t) + i].to(I64) for i in range(2))
        return x[row].cast(U8) + choice * part, out[row] + choice * weight.rows

    weight.multiply(target, share.expert * weight.per_expert + tile % weight.per_expert, share.count, places)


@kernel
def _sort_by_expert(
    target: Target,
    tile: Value,
    shares: Matrix,
    order: Matrix,
    active: Pointer,
    scratch: Matrix,
    choices: Matrix,
    count: Pointer,
    experts: Value,
    chosen: Value,
) -> None:
    """The order lists (row, choice) pairs. Only experts that were chosen get a share."""
    places, listed, first = scratch[0], Var(0), Var(0)
    for expert in loop(experts):
        places[expert] = 0
    for row in loop(count[0]):
        for choice in loop(chosen):
            places[choices[row][choice].to(I64)] += 1
    for expert in loop(experts):
        size = places[expert]
        with when(size > 0):
            share = shares.records()[listed]
            share.expert, share.first, share.count, places[expert] = expert, first, size, first
            listed += 1
            first += size
    active[0] = listed
    for row in loop(count[0]):
        for choice in loop(chosen):
            place = places + choices[row][choice].to(I64)
            order[0][2 * place[0]], order[0][2 * place[0] + 1] = row.to(I32), choice.to(I32)
            place[0] += 1


def _activations(to: Lowering, x: Buffer, format: Format, depth: int) -> tuple[Buffer, int]:
    """x as a format's tiles read it, and the bytes that `depth` of its columns take."""
    if not format.quantized:
        return x, 4 * depth
    layout, blocks = Activations.for_format(to.target, format), to.value.inputs[0].width // format.block

    def quantized() -> Buffer:
        result = to.rows(blocks * layout.size, "u1")
        to.schedule.each_row(to.count, quantize(result, x, blocks, layout=layout))
        return result

    return to.once((to.value.inputs[0], layout), quantized), depth // format.block * layout.size


@lower.register
def _matmul(op: ops.MatMul, to: Lowering, x: Buffer) -> Buffer:
    weight, result = to.weights[op.weight], to.rows()
    x, _ = _activations(to, x, op.weight.format, op.weight.shape[-1])
    to.schedule.spread(
        to.count,
        _multiply(result, x, to.count, _Stripes.of(to, weight)),
        weight.stripe_count,
        _GRAIN,
        weight.stripes,
    )
    return result


@lower.register
def _expert_matmul(op: ops.ExpertMatMul, to: Lowering, x: Buffer, choices: Buffer) -> Buffer:
    weight, result, depth = to.weights[op.weight], to.rows(), op.weight.shape[-1]
    chosen = to.value.inputs[1].width

    def sort() -> tuple[Buffer, Buffer, Count]:
        shares, order = buffer(1, weight.experts, _SHARE), buffer(1, 2 * chosen * to.step.capacity, "i4")
        active, scratch = np.zeros(1, np.int64), buffer(0, weight.experts, "i8")
        to.schedule.spread(
            ONCE, _sort_by_expert(shares, order, active, scratch, choices, to.count, weight.experts, chosen)
        )
        return shares, order, active

    shares, order, active = to.once(to.value.inputs[1], sort)
    x, part_bytes = _activations(to, x, op.weight.format, depth)
    part_bytes *= to.value.inputs[0].width > depth
    multiply = _multiply_experts(result, x, part_bytes, shares, order, _Stripes.of(to, weight))
    to.schedule.spread(active, multiply, weight.stripe_count)
    return result


@kernel
def _embed(
    target: Target,
    row: Value,
    out: Matrix,
    tokens: Records,
    stripes: Matrix,
    rows: Value,
    blocks: Value,
    *,
    field: str,
    format: Format,
    height: int,
) -> None:
    entry = minimum(getattr(tokens[row], field).to(I64), rows - 1)
    for b in loop(blocks):
        block = PackedBlock(
            target, format, stripes[entry // height] + b * (format.size * height), height, entry % height, 1
        )
        for g in range(format.block // format.group):
            group, place = format.describe(block, g), out[row] + (b * format.block + g * format.group)
            for i, word in enumerate(group.codes):
                if format.quantized:
                    word = (word.view(U8).to(I32) - format.zero).to(F32) * group.scale
                place[4 * i] = word - group.offset if format.offsets else word


@lower.register
def _lower_embed(op: ops.Embed, to: Lowering) -> Buffer:
    weight = to.weights[op.table]
    stripes, height = (weight.stripes, weight.height)
    if stripes is None:
        stripes, height = op.table.data.reshape(weight.rows, -1), 1
    arguments = to.step.tokens, stripes, weight.rows, weight.blocks
    return to.each_row(_embed, *arguments, field=op.field, format=op.table.format, height=height)
