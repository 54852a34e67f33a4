"""Operations that work on one row at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from puna.backends.cpu.calls import Buffer, Matrix, kernel
from puna.backends.cpu.lowering import Lowering, lower
from puna.backends.cpu.target import Target
from puna.backends.shared.formulas import FUNCTIONS
from puna.graph import ops
from puna.graph.value import Columns, Constant, Elementwise, Formula, evaluate
from puna.kernels import maths
from puna.kernels.ir import F32, I32, I64
from puna.kernels.language import (
    fma,
    interleave,
    lane_numbers,
    loop,
    maximum,
    minimum,
    pad,
    reduce,
    select,
    sqrt,
    total,
    vectors,
    when,
    zeros,
)
from puna.kernels.values import Pointer, Records, Value, Var, constant


@lower.register
def _constant(op: Constant, to: Lowering) -> Any:
    return np.lib.stride_tricks.as_strided(op.row, (2, op.row.size), (0, 4))


@kernel
def _map(
    target: Target, row: Value, out: Matrix, inputs: list[Matrix], *, formula: Formula, widths: tuple[int, ...]
) -> None:
    rows = [x[row] for x in inputs]
    result = out[row]
    for at, lanes in vectors(max(widths), target.lanes):
        values = [x[0].repeat(lanes) if width == 1 else x.load(at, lanes) for x, width in zip(rows, widths)]
        result[at] = evaluate(formula, values, FUNCTIONS)


@lower.register
def _lower_map(op: Elementwise, to: Lowering, *inputs: Any) -> Buffer:
    return to.each_row(_map, list(inputs), formula=op.formula, widths=tuple(x.width for x in to.value.inputs))


def _copy(target: Target, result: Pointer, source: Pointer, width: int) -> None:
    for at, lanes in vectors(width, target.lanes):
        result[at] = source.load(at, lanes)


@kernel
def _copy_runs(
    target: Target, row: Value, out: Matrix, x: Matrix, starts: Pointer, runs: Value, *, length: int
) -> None:
    for run in loop(runs):
        _copy(target, out[row] + run * length, x[row] + starts[run], length)


@lower.register
def _columns(op: Columns, to: Lowering, x: Buffer) -> Buffer:
    breaks = np.flatnonzero(np.diff(op.indices) != 1) + 1
    if not breaks.size:
        return x + int(op.indices[0])
    length = int(np.gcd.reduce([*breaks, op.indices.size]))
    return to.each_row(_copy_runs, x, op.indices[::length].copy(), op.indices.size // length, length=length)


@kernel
def _join(target: Target, row: Value, out: Matrix, parts: list[Matrix], *, widths: tuple[int, ...]) -> None:
    for i, part in enumerate(parts):
        _copy(target, out[row] + sum(widths[:i]), part[row], widths[i])


@lower.register
def _lower_join(op: ops.Concat, to: Lowering, *parts: Buffer) -> Buffer:
    return to.each_row(_join, list(parts), widths=tuple(part.width for part in to.value.inputs))


def _sum(target: Target, width: int, term: Callable[[Any, int], Value]) -> Value:
    sums = Var(zeros(F32 * (2 * target.lanes)))
    for at, lanes in vectors(width, sums.type.lanes):
        sums += pad(term(at, lanes), sums.type.lanes)
    return total(sums)


@kernel
def _norm(target: Target, row: Value, out: Matrix, x: Matrix, width: Value, *, op: ops.Norm) -> None:
    for start in loop(0, width, op.group):
        group = x[row] + start
        result = out[row] + start
        mean = _sum(target, op.group, group.load) / op.group if op.centred else 0.0

        def square(at: Any, lanes: int) -> Value:
            deviation = group.load(at, lanes) - mean
            return deviation * deviation

        factor = 1.0 / sqrt(_sum(target, op.group, square) / op.group + op.epsilon)
        for at, lanes in vectors(op.group, target.lanes):
            result[at] = (group.load(at, lanes) - mean) * factor


@lower.register
def _lower_norm(op: ops.Norm, to: Lowering, x: Buffer) -> Buffer:
    return to.each_row(_norm, x, to.value.width, op=op)


@kernel
def _softmax(target: Target, row: Value, out: Matrix, x: Matrix, *, width: int) -> None:
    peaks = Var(constant(F32 * target.lanes, -np.inf))
    for at, lanes in vectors(width, target.lanes):
        peaks.set(maximum(peaks, pad(x[row].load(at, lanes), target.lanes, -np.inf)))
    peak = reduce(maximum, peaks)
    for at, lanes in vectors(width, target.lanes):
        out[row][at] = maths.exp(x[row].load(at, lanes) - peak)
    mass = _sum(target, width, out[row].load)
    for at, lanes in vectors(width, target.lanes):
        out[row][at] = out[row].load(at, lanes) / mass


@lower.register
def _lower_softmax(op: ops.Softmax, to: Lowering, x: Buffer) -> Buffer:
    return to.each_row(_softmax, x, width=to.value.width)


@kernel
def _top_k(target: Target, row: Value, out: Matrix, x: Matrix, count: Value, *, width: int) -> None:
    """Compares unique integer keys, so that it names `count` different columns even among NaNs."""
    bound = Var(2**63 - 1)
    for choice in loop(count):
        best = Var(constant(I64 * target.lanes, -(2**63)))
        for at, lanes in vectors(width, target.lanes):
            bits = x[row].load(at, lanes).view(I32)
            keys = (bits ^ bits >> 31 & 0x7FFFFFFF).to(I64) << 32 | 0x7FFFFFFF - (lane_numbers(I64 * lanes) + at)
            best.set(maximum(best, pad(select(keys < bound, keys, -(2**63)), target.lanes, -(2**63))))
        bound.set(reduce(maximum, best))
        out[row][choice] = (0x7FFFFFFF - bound.to(I32)).to(F32)


@lower.register
def _lower_top_k(op: ops.TopK, to: Lowering, x: Buffer) -> Buffer:
    return to.each_row(_top_k, x, to.value.width, width=to.value.inputs[0].width)


@kernel
def _take(target: Target, row: Value, out: Matrix, x: Matrix, numbers: Matrix, count: Value, *, width: int) -> None:
    for i in loop(count):
        _copy(target, out[row] + i * width, x[row] + numbers[row][i].to(I64) * width, width)


@lower.register
def _lower_take(op: ops.Gather, to: Lowering, x: Buffer, numbers: Buffer) -> Buffer:
    count = to.value.inputs[1].width
    return to.each_row(_take, x, numbers, count, width=to.value.width // count)


@kernel
def _mix(target: Target, row: Value, out: Matrix, parts: Matrix, weights: Matrix, count: Value, *, width: int) -> None:
    for at, lanes in vectors(width, 4 * target.lanes):
        mixed = Var(zeros(F32 * lanes))
        for i in loop(count):
            mixed.set(fma(parts[row].load(i * width + at, lanes), weights[row][i], mixed))
        out[row][at] = mixed


@lower.register
def _lower_mix(op: ops.WeightedSum, to: Lowering, parts: Buffer, weights: Buffer) -> Buffer:
    return to.each_row(_mix, parts, weights, to.value.inputs[1].width, width=to.value.width)


@kernel
def _angles(
    target: Target,
    row: Value,
    out: Matrix,
    tokens: Records,
    frequencies: Pointer,
    axes: Pointer | None,
    *,
    pairs: int,
    magnitude: float,
) -> None:
    for at, lanes in vectors(pairs, target.lanes):
        position = tokens[row].position.repeat(lanes)
        if axes is not None:
            for axis, offset in enumerate([tokens[row].mrope_height, tokens[row].mrope_width], 1):
                position += select(axes.load(at, lanes) == axis, offset.repeat(lanes), 0)
        cosine, sine = maths.cosine_and_sine(frequencies.load(at, lanes) * position.to(F32))
        out[row][at] = cosine * magnitude
        out[row][at + pairs] = sine * magnitude


@lower.register
def _lower_angles(op: ops.RopeAngles, to: Lowering) -> Buffer:
    return to.each_row(
        _angles, to.step.tokens, op.frequencies, op.axes, pairs=op.frequencies.size, magnitude=op.magnitude
    )


@kernel
def _by_position(
    target: Target, row: Value, out: Matrix, tokens: Records, table: Pointer, last: Value, period: Value, offset: Value
) -> None:
    out[row][0] = table[minimum((tokens[row].position.to(I64) + offset) // period, last)]


@lower.register
def _lower_by_position(op: ops.PositionLookup, to: Lowering) -> Buffer:
    return to.each_row(_by_position, to.step.tokens, op.table, len(op.table) - 1, op.period, op.offset)


@kernel
def _rotate(
    target: Target, row: Value, out: Matrix, x: Matrix, angles: Matrix, width: Value, *, op: ops.ApplyRope, pairs: int
) -> None:
    turns = angles[row]
    for start in loop(0, width, op.head_width):
        head = x[row] + start
        result = out[row] + start
        for at, lanes in vectors(pairs, target.lanes):
            cosine = turns.load(at, lanes)
            sine = turns.load(at + pairs, lanes)
            if op.interleaved:
                both = head.load(2 * at, 2 * lanes)
                a, b = (both.pick(range(first, 2 * lanes, 2)) for first in (0, 1))
                result[2 * at] = interleave(a * cosine - b * sine, a * sine + b * cosine)
            else:
                a = head.load(at, lanes)
                b = head.load(at + pairs, lanes)
                result[at] = a * cosine - b * sine
                result[at + pairs] = a * sine + b * cosine
        _copy(target, result + 2 * pairs, head + 2 * pairs, op.head_width - 2 * pairs)


@lower.register
def _lower_rotate(op: ops.ApplyRope, to: Lowering, x: Buffer, angles: Buffer) -> Buffer:
    return to.each_row(_rotate, x, angles, to.value.width, op=op, pairs=to.value.inputs[1].width // 2)


@kernel
def _select(target: Target, row: Value, out: Matrix, x: Matrix, outputs: Records, *, width: int) -> None:
    _copy(target, out[row], x[outputs[row].token], width)


@lower.register
def _lower_select(op: ops.SelectOutputs, to: Lowering, x: Buffer) -> Buffer:
    return to.each_row(_select, x, to.step.outputs, width=to.value.width)


@kernel
def _input_embeddings(
    target: Target, row: Value, out: Matrix, rows: Matrix, others: Matrix | None, tokens: Records, *, width: int
) -> None:
    with when(tokens[row].has_embeddings != 0):
        _copy(target, out[row], rows[row], width)
    with when(tokens[row].has_embeddings == 0):
        for at, lanes in vectors(width, target.lanes):
            out[row][at] = zeros(F32 * lanes) if others is None else others[row].load(at, lanes)


@lower.register
def _lower_supplied(op: ops.InputEmbeddings, to: Lowering, others: Buffer | None = None) -> Buffer:
    return to.each_row(
        _input_embeddings, to.step.input_embeddings[:, op.first :], others, to.step.tokens, width=to.value.width
    )


@lower.register
def _lower_given(op: ops.GraphInput, to: Lowering) -> Buffer:
    return to.each_row(_join, [getattr(to.step, op.array)[:, op.column :]], widths=(to.value.width,))


@lower.register
def _lower_keep(op: ops.GraphOutput, to: Lowering, x: Buffer) -> None:
    to.schedule.each_row(to.count, _join(to.step.states[:, op.column :], [x], widths=(to.value.inputs[0].width,)))
