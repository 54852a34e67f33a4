"""Operations that work on one row at a time, with a team for each row."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.backends.gpu.calls import Buffer, Matrix, columnwise, kernel
from puna.backends.gpu.descriptor import Descriptor
from puna.backends.gpu.lowering import Lowering, Transfer, lower
from puna.backends.gpu.team import Team, dealt, power_of_two
from puna.backends.shared.formulas import FUNCTIONS
from puna.errors import UnsupportedError
from puna.graph import ops
from puna.graph.value import Columns, Constant, Elementwise, Formula, evaluate
from puna.kernels import maths
from puna.kernels.ir import F32, I32, U32
from puna.kernels.language import fma, loop, maximum, minimum, select, sqrt, when, zeros
from puna.kernels.threads import constants
from puna.kernels.values import Value, Var

_MOST_RANKED = 4096


@lower.register
def _constant(op: Constant, to: Lowering) -> Buffer:
    return to.constant(op.row)


@columnwise
def _map(team: Team, row: Value, out: Matrix, inputs: list[Matrix], formula: Formula, widths: list[int]) -> None:
    for at in team.columns(max(widths)):
        out[row][at] = evaluate(
            formula, [x[row][at if width > 1 else 0] for x, width in zip(inputs, widths)], FUNCTIONS
        )


@lower.register
def _lower_map(op: Elementwise, to: Lowering, *inputs: Buffer) -> Buffer:
    return to.each_row(_map, in_few_blocks(to, inputs, others=2), op.formula, [x.width for x in to.value.inputs])


@kernel
def _gather(team: Team, row: Value, out: Matrix, x: Matrix, indices: Matrix, width: int) -> None:
    for at in team.each(width):
        out[row][at] = x[row][indices[0][at]]


@lower.register
def _columns(op: Columns, to: Lowering, x: Buffer) -> Buffer:
    if (np.diff(op.indices) == 1).all():
        return x + int(op.indices[0])
    return to.each_row(_gather, x, to.constant(op.indices), to.value.width)


@kernel
def _copy(team: Team, row: Value, out: Matrix, x: Matrix, width: int) -> None:
    for at in team.each(width):
        out[row][at] = x[row][at]


def _side_by_side(to: Lowering, parts: Sequence[Buffer], widths: list[int]) -> list[Buffer]:
    """Copies of some buffers, in one block."""
    out = to.rows(sum(widths))
    copies = [out + sum(widths[:i]) for i in range(len(parts))]
    for copy, part, width in zip(copies, parts, widths):
        to.chain(_copy(copy, part, width))
    return copies


def in_few_blocks(to: Lowering, inputs: Sequence[Buffer], others: int) -> list[Buffer]:
    """The value's inputs, for a kernel that has some other arrays. Any that are too many are copied to one."""
    room = to.traits.arrays - others
    widths = [x.width for x in to.value.inputs]
    if len({x.block for x in inputs}) <= room:
        return list(inputs)
    return [*inputs[: room - 1], *_side_by_side(to, inputs[room - 1 :], widths[room - 1 :])]


@lower.register
def _join(op: ops.Concat, to: Lowering, *parts: Buffer) -> Buffer:
    return _side_by_side(to, parts, [part.width for part in to.value.inputs])[0]


@kernel
def _norm(team: Team, row: Value, out: Matrix, x: Matrix, width: int, op: ops.Norm) -> None:
    """Small groups are done side by side. Threads past the last group repeat it, to keep to the barriers."""
    groups = width // op.group
    hands = min(power_of_two(op.group), max(team.threads // power_of_two(groups), min(team.threads, 32)))

    def own(start: Value) -> Iterator[Value]:
        return (start + at for at in dealt(op.group, team.thread % hands, hands))

    def mean(start: Value, term: Callable[[Value], Value]) -> Value:
        total = Var(zeros(F32))
        for at in own(start):
            total += term(x[row][at])
        return team.total(total, hands) / op.group

    for first in loop(0, groups, team.threads // hands):
        start = minimum(group := first + team.thread // hands, groups - 1) * op.group
        centre = mean(start, lambda number: number) if op.centred else 0.0
        factor = 1.0 / sqrt(mean(start, lambda number: (number - centre) * (number - centre)) + op.epsilon)
        with when(group < groups):
            for at in own(start):
                out[row][at] = (x[row][at] - centre) * factor


@lower.register
def _lower_norm(op: ops.Norm, to: Lowering, x: Buffer) -> Buffer:
    return to.each_row(_norm, x, to.value.width, op)


@kernel
def _softmax(team: Team, row: Value, out: Matrix, x: Matrix, width: int) -> None:
    peaks = Var(x[row][0])
    masses = Var(zeros(F32))
    for at in team.each(width):
        peaks.set(maximum(peaks, x[row][at]))
    peak = team.combined(maximum, peaks)
    for at in team.each(width):
        masses += maths.exp(x[row][at] - peak)
    mass = team.total(masses)
    for at in team.each(width):
        out[row][at] = maths.exp(x[row][at] - peak) / mass


@lower.register
def _lower_softmax(op: ops.Softmax, to: Lowering, x: Buffer) -> Buffer:
    return to.each_row(_softmax, x, to.value.width)


@kernel
def _top_k(team: Team, row: Value, out: Matrix, x: Matrix, width: int, count: int) -> None:
    """Each column counts those that beat it. It compares integers, so that places are unique even among NaNs."""

    def key(column: Value) -> Value:
        bits = x[row].cast(I32)[column]
        return bits ^ bits >> 31 & 0x7FFFFFFF

    for at in team.each(width):
        own = key(at)
        place = Var(0)
        for other in loop(width):
            place += select((key(other) > own) | (key(other) == own) & (other < at), 1, 0)
        with when(place < count):
            out[row][place] = at.to(F32)


@lower.register
def _lower_top_k(op: ops.TopK, to: Lowering, x: Buffer) -> Buffer:
    out = to.rows()
    width = to.value.inputs[0].width
    if width > _MOST_RANKED:
        raise UnsupportedError(f"a GPU chooses among at most {_MOST_RANKED} experts, not {width}; use the device 'cpu'")
    to.chain(_top_k(out, x, width, to.value.width), 4 * width)
    return out


@kernel
def _take(team: Team, row: Value, out: Matrix, x: Matrix, numbers: Matrix, count: int, width: int) -> None:
    for at in team.each(count * width):
        out[row][at] = x[row][numbers[row][at // width].to(I32) * width + at % width]


@lower.register
def _lower_take(op: ops.Gather, to: Lowering, x: Buffer, numbers: Buffer) -> Buffer:
    count = to.value.inputs[1].width
    return to.each_row(_take, x, numbers, count, to.value.width // count)


@kernel
def _mix(team: Team, row: Value, out: Matrix, parts: Matrix, weights: Matrix, count: int, width: int) -> None:
    for at in team.each(width):
        mixed = Var(zeros(F32))
        for i in loop(count):
            mixed.set(fma(parts[row][i * width + at], weights[row][i], mixed))
        out[row][at] = mixed


@lower.register
def _lower_mix(op: ops.WeightedSum, to: Lowering, parts: Buffer, weights: Buffer) -> Buffer:
    return to.each_row(_mix, parts, weights, to.value.inputs[1].width, to.value.width)


@cache
def _turns() -> NDArray[np.uint32]:
    """For each exponent of a float32, the fraction of a turn in the last place of its mantissa, as two words."""
    per_radian = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410  # 2**192 / 2 pi
    fractions = [(per_radian << exponent) >> 150 + 128 & 2**64 - 1 for exponent in range(256)]
    return np.array(fractions, "<u8").view(np.uint32)


def _cosine_and_sine(angle: Value) -> tuple[Value, Value]:
    """For angles that are not negative. Whole turns overflow an integer, so large ones lose nothing."""
    bits = angle.view(U32)
    mantissa = bits & 0x7FFFFF | 0x800000
    unit = constants(_turns()) + (bits >> 23 & 255).view(I32) * 2
    turns = mantissa * unit[1] + (mantissa.to(F32) * unit[0].to(F32) * 2.0**-32).to(U32)
    return maths.from_half_angle(turns.view(I32).to(F32) * (math.pi * 2.0**-32))


@kernel
def _angles(
    team: Team, row: Value, out: Matrix, step: Descriptor, frequencies: Matrix, axes: Matrix, pairs: int, size: float
) -> None:
    token = step.token(row)
    for at in team.each(pairs):
        position = token.position + select(
            axes[0][at] == 1, token.mrope_height, select(axes[0][at] == 2, token.mrope_width, 0)
        )
        cosine, sine = _cosine_and_sine(frequencies[0][at] * position.to(F32))
        out[row][at] = cosine * size
        out[row][at + pairs] = sine * size


@lower.register
def _lower_angles(op: ops.RopeAngles, to: Lowering) -> Buffer:
    axes = np.zeros(op.frequencies.size, np.int32) if op.axes is None else op.axes
    return to.each_row(_angles, to.step, to.constant(op.frequencies), to.constant(axes), axes.size, op.magnitude)


@kernel
def _by_position(
    team: Team, row: Value, out: Matrix, step: Descriptor, table: Matrix, last: int, period: int, offset: int
) -> None:
    with when(team.thread == 0):
        out[row][0] = table[0][minimum((step.token(row).position + offset) // period, last)]


@lower.register
def _lower_by_position(op: ops.PositionLookup, to: Lowering) -> Buffer:
    return to.each_row(_by_position, to.step, to.constant(op.table), len(op.table) - 1, op.period, op.offset)


@kernel
def _rotate(
    team: Team, row: Value, out: Matrix, x: Matrix, angles: Matrix, width: int, op: ops.ApplyRope, pairs: int
) -> None:
    for at in team.each(width):
        column = at % op.head_width
        turned = Var(x[row][at])
        with when(column < 2 * pairs):
            pair, second = (column // 2, column % 2) if op.interleaved else (column % pairs, column // pairs)
            sign = 2 * second - 1
            partner = x[row][at - sign * (1 if op.interleaved else pairs)] * sign.to(F32)
            turned.set(turned * angles[row][pair] + partner * angles[row][pair + pairs])
        out[row][at] = turned


@lower.register
def _lower_rotate(op: ops.ApplyRope, to: Lowering, x: Buffer, angles: Buffer) -> Buffer:
    return to.each_row(_rotate, x, angles, to.value.width, op, to.value.inputs[1].width // 2)


@kernel
def _select(team: Team, row: Value, out: Matrix, x: Matrix, step: Descriptor, width: int) -> None:
    for at in team.each(width):
        out[row][at] = x[step.output(row).token][at]


@lower.register
def _lower_select(op: ops.SelectOutputs, to: Lowering, x: Buffer) -> Buffer:
    return to.each_row(_select, x, to.step, to.value.width)


@columnwise
def _input_embeddings(
    team: Team, row: Value, out: Matrix, input_embeddings: Matrix, others: Matrix | None, step: Descriptor, width: int
) -> None:
    for at in team.columns(width):
        out[row][at] = select(
            step.token(row).has_embeddings != 0, input_embeddings[row][at], others[row][at] if others else 0.0
        )


@lower.register
def _lower_supplied(op: ops.InputEmbeddings, to: Lowering, others: Buffer | None = None) -> Buffer:
    host = to.host

    def upload() -> Buffer:
        return to.uploaded(
            host.input_embeddings, lambda: bool(host.tokens["has_embeddings"][: host.token_count[0]].any())
        )

    return to.each_row(
        _input_embeddings, to.once(ops.InputEmbeddings, upload) + op.first, others, to.step, to.value.width
    )


@lower.register
def _given(op: ops.GraphInput, to: Lowering) -> Buffer:
    return to.uploaded(getattr(to.host, op.array)[:, op.column : op.column + to.value.width])


@lower.register
def _keep(op: ops.GraphOutput, to: Lowering, x: Buffer) -> None:
    download(to, x, to.host.states[:, op.column : op.column + to.value.inputs[0].width])


def download(to: Lowering, x: Buffer, array: NDArray[Any], needed: Callable[[], bool] = lambda: True) -> None:
    """Copy rows to an array at the end of each step."""
    if x.stride == array.shape[1]:
        to.downloads.append(Transfer(x.block, array, to.kind, needed))
    else:
        to.chain(_copy(to.downloaded(array, needed), x, array.shape[1]), array.shape[1])
