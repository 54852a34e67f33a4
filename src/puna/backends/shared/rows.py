"""Row kernels, written once for the CPU and the GPU: elementwise formulas, RMSNorm and LayerNorm, softmax, top-k, RoPE,
the Hadamard transform and copies.

A row of the result needs only that row of the inputs, so a back end fuses consecutive ones. Each kernel is followed by
its lowering. `Simd` and `Lowering` hide all that differs between back ends.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from puna.backends.shared.calls import Buffer, Matrix, columnwise, kernel
from puna.backends.shared.lowering import Lowering
from puna.backends.shared.simd import LaneGroup, Simd
from puna.graph import ops
from puna.graph.kv_encoding import hadamard_matrix
from puna.graph.value import Columns, Constant, Elementwise, Formula, evaluate
from puna.kernels import maths
from puna.kernels.ir import F32, I32
from puna.kernels.language import fma, interleave, loop, maximum, minimum, select, sqrt, when, zeros
from puna.kernels.values import Index, Pointer, Records, Value, Var, constant, to_index

F = TypeVar("F", bound=Callable[..., Any])

LOWERINGS: list[Callable[..., Any]] = []  # each back end registers all of these

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "max": lambda a, b: maximum(b, a),
    "min": lambda a, b: minimum(b, a),
    **{name: getattr(maths, name) for name in ("exp", "sigmoid", "softplus", "tanh", "erf")},
}


def _lowering(function: F) -> F:
    LOWERINGS.append(function)
    return function


def _copy(group: LaneGroup, result: Pointer, source: Pointer, width: int) -> None:
    for at, lanes in group.vectors(width):
        result[at] = source.load(at, lanes)


@_lowering
def _lower_constant(op: Constant, to: Lowering) -> Any:
    return to.broadcast(op.row)


@columnwise
def _elementwise(
    simd: Simd, row: Value, out: Matrix, inputs: list[Matrix], *, formula: Formula, widths: tuple[int, ...]
) -> None:
    rows = [x[row] for x in inputs]
    result = out[row]
    for at, lanes in simd.vectors(max(widths)):
        values = [x[0].repeat(lanes) if width == 1 else x.load(at, lanes) for x, width in zip(rows, widths)]
        result[at] = evaluate(formula, values, _FUNCTIONS)


@_lowering
def _lower_elementwise(op: Elementwise, to: Lowering, *inputs: Buffer) -> Buffer:
    widths = tuple(x.width for x in to.value.inputs)
    return to.each_row(_elementwise, to.bindable(inputs, others=2), formula=op.formula, widths=widths)


@kernel
def _columns(simd: Simd, row: Value, out: Matrix, x: Matrix, starts: Pointer, count: Index, *, length: int) -> None:
    """Copies `count` ranges of consecutive columns, all of one length."""
    for i, group in simd.split(count, 1, length):
        _copy(group, out[row] + i * length, x[row] + starts[i], length)


@_lowering
def _lower_columns(op: Columns, to: Lowering, x: Buffer) -> Buffer:
    breaks = np.flatnonzero(np.diff(op.indices) != 1) + 1
    if not breaks.size:
        return x + int(op.indices[0])
    length = int(np.gcd.reduce([*breaks, op.indices.size]))
    starts = op.indices[::length].copy()
    return to.each_row(_columns, x, to.table(starts), starts.size, length=length)


@kernel
def concat(simd: Simd, row: Value, out: Matrix, parts: list[Matrix], *, widths: tuple[int, ...]) -> None:
    """With one part, this is a plain copy."""
    for i, part in enumerate(parts):
        _copy(simd, out[row] + sum(widths[:i]), part[row], widths[i])


@_lowering
def _lower_concat(op: ops.Concat, to: Lowering, *parts: Buffer) -> Buffer:
    return to.each_row(concat, to.bindable(parts, others=2), widths=tuple(part.width for part in to.value.inputs))


@kernel
def _norm(simd: Simd, row: Value, out: Matrix, x: Matrix, width: Index, *, op: ops.Norm) -> None:
    """RMSNorm of each group of columns, or LayerNorm if it is centred. The weight and bias are a separate formula."""
    for start, group in simd.split(width, op.group, op.group):
        numbers = x[row] + start
        result = out[row] + start
        mean = group.sum(op.group, numbers.load) / op.group if op.centred else 0.0

        def square(at: Index, lanes: int) -> Value:
            deviation = numbers.load(at, lanes) - mean
            return deviation * deviation

        factor = 1.0 / sqrt(group.sum(op.group, square) / op.group + op.epsilon)
        for at, lanes in group.vectors(op.group):
            result[at] = (numbers.load(at, lanes) - mean) * factor


@_lowering
def _lower_norm(op: ops.Norm, to: Lowering, x: Buffer) -> Buffer:
    return to.each_row(_norm, x, to.value.width, op=op)


@kernel
def _softmax(simd: Simd, row: Value, out: Matrix, x: Matrix, *, width: int) -> None:
    largest = simd.fold(maximum, -np.inf, width, lambda at, lanes: x[row].load(at, lanes))
    for at, lanes in simd.vectors(width):
        out[row][at] = maths.exp(x[row].load(at, lanes) - largest)
    denominator = simd.sum(width, out[row].load)
    for at, lanes in simd.vectors(width):
        out[row][at] = out[row].load(at, lanes) / denominator


@_lowering
def _lower_softmax(op: ops.Softmax, to: Lowering, x: Buffer) -> Buffer:
    return to.each_row(_softmax, x, width=to.value.width)


@kernel
def _top_k(simd: Simd, row: Value, out: Matrix, x: Matrix, count: Index, *, width: int) -> None:
    def keys(at: Index, lanes: int) -> Value:
        """Integers in the same order as the floats, so that `count` different columns are found even among NaNs."""
        bits = x[row].cast(I32).load(at, lanes)
        return bits ^ bits >> 31 & 0x7FFFFFFF

    for rank, column in simd.top_k(width, count, keys):
        out[row][rank] = column.to(F32)


@_lowering
def _lower_top_k(op: ops.TopK, to: Lowering, x: Buffer) -> Buffer:
    result = to.rows()
    width = to.value.inputs[0].width
    to.chain(_top_k(result, x, to.value.width, width=width), to.top_k_work(width))
    return result


@kernel
def _gather(simd: Simd, row: Value, out: Matrix, x: Matrix, numbers: Matrix, count: Index, *, width: int) -> None:
    for i, group in simd.split(count, 1, width):
        _copy(group, out[row] + i * width, x[row] + to_index(numbers[row][i]) * width, width)


@_lowering
def _lower_gather(op: ops.Gather, to: Lowering, x: Buffer, numbers: Buffer) -> Buffer:
    count = to.value.inputs[1].width
    return to.each_row(_gather, x, numbers, count, width=to.value.width // count)


@kernel
def _weighted_sum(
    simd: Simd, row: Value, out: Matrix, parts: Matrix, weights: Matrix, count: Index, *, width: int
) -> None:
    for at, lanes in simd.vectors(width, unroll=4):
        result = Var(zeros(F32 * lanes))
        for i in loop(count):
            result.set(fma(parts[row].load(i * width + at, lanes), weights[row][i], result))
        out[row][at] = result


@_lowering
def _lower_weighted_sum(op: ops.WeightedSum, to: Lowering, parts: Buffer, weights: Buffer) -> Buffer:
    return to.each_row(_weighted_sum, parts, weights, to.value.inputs[1].width, width=to.value.width)


@kernel
def _rope_angles(
    simd: Simd,
    row: Value,
    out: Matrix,
    tokens: Records,
    frequencies: Pointer,
    axes: Pointer | None,
    *,
    pairs: int,
    magnitude: float,
) -> None:
    """With M-RoPE, `axes` says which frequencies also turn with an image token's height or width."""
    for at, lanes in simd.vectors(pairs):
        position = tokens[row].position.repeat(lanes)
        if axes is not None:
            for axis, offset in enumerate([tokens[row].mrope_height, tokens[row].mrope_width], 1):
                position += select(axes.load(at, lanes) == axis, offset.repeat(lanes), 0)
        cosine, sine = maths.cosine_and_sine(frequencies.load(at, lanes) * position.to(F32))
        out[row][at] = cosine * magnitude
        out[row][at + pairs] = sine * magnitude


@_lowering
def _lower_rope_angles(op: ops.RopeAngles, to: Lowering) -> Buffer:
    arguments = to.records("tokens"), to.table(op.frequencies), None if op.axes is None else to.table(op.axes)
    return to.each_row(_rope_angles, *arguments, pairs=op.frequencies.size, magnitude=op.magnitude)


@kernel
def _position_lookup(
    simd: Simd, row: Value, out: Matrix, tokens: Records, table: Pointer, last: Index, period: Index, offset: Index
) -> None:
    for at, _ in simd.vectors(1):
        out[row][at] = table[minimum((to_index(tokens[row].position) + offset) // period, last)]


@_lowering
def _lower_position_lookup(op: ops.PositionLookup, to: Lowering) -> Buffer:
    last = len(op.table) - 1
    return to.each_row(_position_lookup, to.records("tokens"), to.table(op.table), last, op.period, op.offset)


def _load_pairs(numbers: Pointer, at: Index, lanes: int) -> list[Value]:
    """The first and the second members of some interleaved pairs."""
    if lanes == 1:
        return [numbers[2 * at], numbers[2 * at + 1]]
    both = numbers.load(2 * at, 2 * lanes)
    return [both.pick(range(first, 2 * lanes, 2)) for first in (0, 1)]


def _store_pairs(numbers: Pointer, at: Index, a: Value, b: Value) -> None:
    if a.type.lanes == 1:
        numbers[2 * at] = a
        numbers[2 * at + 1] = b
    else:
        numbers[2 * at] = interleave(a, b)


@kernel
def _apply_rope(
    simd: Simd, row: Value, out: Matrix, x: Matrix, angles: Matrix, width: Index, *, op: ops.ApplyRope, pairs: int
) -> None:
    """Rotates adjacent pairs of each head, as in GPT-J, or pairs with one member in each half, as in GPT-NeoX."""
    rotations = angles[row]
    for start, group in simd.split(width, op.head_width, pairs):
        head = x[row] + start
        result = out[row] + start
        for at, lanes in group.vectors(pairs):
            cosine = rotations.load(at, lanes)
            sine = rotations.load(at + pairs, lanes)
            if op.interleaved:
                a, b = _load_pairs(head, at, lanes)
                _store_pairs(result, at, a * cosine - b * sine, a * sine + b * cosine)
            else:
                a = head.load(at, lanes)
                b = head.load(at + pairs, lanes)
                result[at] = a * cosine - b * sine
                result[at + pairs] = a * sine + b * cosine
        _copy(group, result + 2 * pairs, head + 2 * pairs, op.head_width - 2 * pairs)


@_lowering
def _lower_apply_rope(op: ops.ApplyRope, to: Lowering, x: Buffer, angles: Buffer) -> Buffer:
    return to.each_row(_apply_rope, x, angles, to.value.width, op=op, pairs=to.value.inputs[1].width // 2)


def _butterflies(x: Value) -> Value:
    """The Walsh-Hadamard transform of a vector's lanes, without its scale."""
    lanes = range(x.type.lanes)
    for distance in (1 << stage for stage in range(len(lanes).bit_length() - 1)):
        signs = constant(x.type, [-1 if lane & distance else 1 for lane in lanes])
        x = fma(x, signs, x.pick([lane ^ distance for lane in lanes]))
    return x


@kernel
def _hadamard(simd: Simd, row: Value, out: Matrix, x: Matrix, matrix: Pointer, width: Index, *, size: int) -> None:
    """The matrix is a Kronecker product: whole vectors are combined by its entries, and then the lanes of each."""
    for start, group in simd.split(width, size, size):
        for at, lanes in group.vectors(size, unroll=4):
            combined = Var(zeros(F32 * lanes))
            for other in loop(0, size, lanes):
                combined.set(fma(x[row].load(start + other, lanes), matrix[other * size + at], combined))
            out[row][start + at] = _butterflies(combined.get())


@_lowering
def _lower_hadamard(op: ops.Hadamard, to: Lowering, x: Buffer) -> Buffer:
    matrix = to.once(op, lambda: to.table(hadamard_matrix(op.size).ravel()))
    return to.each_row(_hadamard, x, matrix, to.value.width, size=op.size)


@kernel
def _select_outputs(simd: Simd, row: Value, out: Matrix, x: Matrix, outputs: Records, *, width: int) -> None:
    _copy(simd, out[row], x[outputs[row].token], width)


@_lowering
def _lower_select_outputs(op: ops.SelectOutputs, to: Lowering, x: Buffer) -> Buffer:
    return to.each_row(_select_outputs, x, to.records("outputs"), width=to.value.width)


@columnwise
def _input_embeddings(
    simd: Simd, row: Value, out: Matrix, embeddings: Matrix, others: Matrix | None, tokens: Records, *, width: int
) -> None:
    with when(tokens[row].has_embeddings != 0):
        _copy(simd, out[row], embeddings[row], width)
    with when(tokens[row].has_embeddings == 0):
        for at, lanes in simd.vectors(width):
            out[row][at] = zeros(F32 * lanes) if others is None else others[row].load(at, lanes)


@_lowering
def _lower_input_embeddings(op: ops.InputEmbeddings, to: Lowering, others: Buffer | None = None) -> Buffer:
    embeddings = to.input_embeddings(op.first)
    return to.each_row(_input_embeddings, embeddings, others, to.records("tokens"), width=to.value.width)


@_lowering
def _lower_graph_input(op: ops.GraphInput, to: Lowering) -> Buffer:
    return to.read_rows(getattr(to.step, op.array)[:, op.column : op.column + to.value.width])


@_lowering
def _lower_graph_output(op: ops.GraphOutput, to: Lowering, x: Buffer) -> None:
    to.write_rows(x, to.step.states[:, op.column : op.column + to.value.inputs[0].width])
