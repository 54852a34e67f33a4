"""Lowers matrix products, plain and mixture-of-experts, to a tile of work for each panel. Also embedding lookups."""

import numpy as np

from puna.backends.cpu.calls import Count, buffer
from puna.backends.cpu.gemm import GemmWeight, multiply_panel
from puna.backends.cpu.lowering import CpuLowering, lower
from puna.backends.cpu.packing import ActivationLayout, PackedBlock, quantize, tile_of
from puna.backends.cpu.program import ONCE
from puna.backends.cpu.target import RegisterTile, Target
from puna.backends.shared.calls import Buffer, Matrix, kernel
from puna.graph import ops
from puna.kernels.ir import F32, I32, I64, U8
from puna.kernels.language import loop, minimum, when
from puna.kernels.values import Pointer, Records, Value, Var
from puna.quant import Format

_GRAIN = 8  # a tile has up to 2**8 tokens, whose activations stay in the cache from one panel to the next

# The tokens that chose one expert are `count` entries of the order, from `first` on.
_EXPERT_BATCH = np.dtype([("expert", "i8"), ("first", "i8"), ("count", "i8")])


@kernel
def _matmul_tile(
    target: Target, tile: Value, out: Matrix, x: Matrix, count: Pointer, weight: GemmWeight, *, shape: RegisterTile
) -> None:
    first = tile // weight.per_expert << _GRAIN
    tokens = minimum(1 << _GRAIN, count[0] - first)
    multiply_panel(target, shape, weight, tile % weight.per_expert, tokens, lambda t: (x[first + t], out[first + t]))


@kernel
def _expert_matmul_tile(
    target: Target,
    tile: Value,
    out: Matrix,
    x: Matrix,
    part: Value,
    batches: Matrix,
    order: Matrix,
    weight: GemmWeight,
    *,
    shape: RegisterTile,
) -> None:
    batch = batches.records()[tile // weight.per_expert]

    def token_rows(t: Value) -> tuple[Pointer, Pointer]:
        row, choice = (order[0][2 * (batch.first + t) + i].to(I64) for i in range(2))
        return x[row].cast(U8) + choice * part, out[row] + choice * weight.rows

    multiply_panel(
        target, shape, weight, batch.expert * weight.per_expert + tile % weight.per_expert, batch.count, token_rows
    )


@kernel
def _sort_by_expert(
    target: Target,
    tile: Value,
    batches: Matrix,
    order: Matrix,
    active: Pointer,
    scratch: Matrix,
    choices: Matrix,
    count: Pointer,
    experts: Value,
    chosen: Value,
) -> None:
    """A counting sort of (row, choice) pairs into `order`. Each expert that was chosen gets a batch."""
    places = scratch[0]
    listed = Var(0)
    first = Var(0)
    for expert in loop(experts):
        places[expert] = 0
    for row in loop(count[0]):
        for choice in loop(chosen):
            places[choices[row][choice].to(I64)] += 1
    for expert in loop(experts):
        size = places[expert]
        with when(size > 0):
            batch = batches.records()[listed]
            batch.expert = expert
            batch.first = first
            batch.count = size
            places[expert] = first
            listed += 1
            first += size
    active[0] = listed
    for row in loop(count[0]):
        for choice in loop(chosen):
            place = places + choices[row][choice].to(I64)
            order[0][2 * place[0]] = row.to(I32)
            order[0][2 * place[0] + 1] = choice.to(I32)
            place[0] += 1


def _activations(to: CpuLowering, x: Buffer, format: Format, depth: int) -> tuple[Buffer, int]:
    """x as the format's microkernels read it, and the bytes that `depth` of its columns take."""
    if not format.quantized:
        return x, 4 * depth
    layout = ActivationLayout.for_format(to.target, format)
    blocks = to.value.inputs[0].width // format.block

    def quantized() -> Buffer:
        result = to.rows(blocks * layout.size, "u1")
        to.chain(quantize(result, x, blocks, layout=layout))
        return result

    return to.once((to.value.inputs[0], layout), quantized), depth // format.block * layout.size


@lower.register
def _lower_matmul(op: ops.MatMul, to: CpuLowering, x: Buffer) -> Buffer:
    weight = to.weights[op.weight]
    result = to.rows()
    x, _ = _activations(to, x, op.weight.format, op.weight.shape[-1])
    call = _matmul_tile(
        result, x, to.count, GemmWeight.of(to, weight), shape=tile_of(to.target, op.weight.format.quantized)
    )
    to.schedule.parallel_for(to.count, call, weight.panel_count, _GRAIN, weight.panels)
    return result


@lower.register
def _lower_expert_matmul(op: ops.ExpertMatMul, to: CpuLowering, x: Buffer, choices: Buffer) -> Buffer:
    weight = to.weights[op.weight]
    result = to.rows()
    depth = op.weight.shape[-1]
    chosen = to.value.inputs[1].width

    def sort() -> tuple[Buffer, Buffer, Count]:
        batches = buffer(1, weight.experts, _EXPERT_BATCH)
        order = buffer(1, 2 * chosen * to.step.capacity, "i4")
        active = np.zeros(1, np.int64)
        scratch = buffer(0, weight.experts, "i8")
        to.schedule.parallel_for(
            ONCE, _sort_by_expert(batches, order, active, scratch, choices, to.count, weight.experts, chosen)
        )
        return batches, order, active

    batches, order, active = to.once(to.value.inputs[1], sort)
    x, part_bytes = _activations(to, x, op.weight.format, depth)
    part_bytes *= to.value.inputs[0].width > depth
    shape = tile_of(to.target, op.weight.format.quantized)
    call = _expert_matmul_tile(result, x, part_bytes, batches, order, GemmWeight.of(to, weight), shape=shape)
    to.schedule.parallel_for(active, call, weight.panel_count)
    return result


@kernel
def _embed(
    target: Target,
    row: Value,
    out: Matrix,
    tokens: Records,
    panels: Matrix,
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
            target, format, panels[entry // height] + b * (format.size * height), height, entry % height, 1
        )
        for g in range(format.block // format.group):
            group = format.describe(block, g)
            place = out[row] + (b * format.block + g * format.group)
            for i, word in enumerate(group.codes):
                if format.quantized:
                    word = (word.view(U8).to(I32) - format.zero).to(F32) * group.scale
                place[4 * i] = word - group.offset if format.offsets else word


@lower.register
def _lower_embed(op: ops.Embed, to: CpuLowering) -> Buffer:
    weight = to.weights[op.table]
    panels = weight.panels
    height = weight.height
    if panels is None:
        panels = op.table.data.reshape(weight.rows, -1)
        height = 1
    arguments = to.step.tokens, panels, weight.rows, weight.blocks
    return to.each_row(_embed, *arguments, field=op.field, format=op.table.format, height=height)
