"""GEMV on a GPU, for steps of a few tokens, which are bound by memory bandwidth.

A workgroup takes one panel of 16 rows. Each thread streams some spans of one row and multiplies them by the
activations, with dp4a if the weights are quantized. The threads of a row then add their sums in shared memory.
"""

from collections.abc import Sequence

from puna.backends.gpu.activations import Activations
from puna.backends.gpu.packing import PANEL, SUBBLOCK, Chunk, Span
from puna.backends.gpu.workgroup import Workgroup, strided_loop, tree_reduce
from puna.kernels.ir import F32, I32
from puna.kernels.language import fma, zeros
from puna.kernels.threads import QUAD, Words, barrier, dp4a, shared
from puna.kernels.values import Index, Value, Var
from puna.quant.format import Format, Group

THREADS = 256
_THREADS_PER_ROW = THREADS // PANEL  # the spans of a row are strided over these


def gemv(
    workgroup: Workgroup, chunk: Chunk, expert: Index, panel: Value, x: Activations, inputs: Sequence[Words]
) -> Value:
    """Thread 16 * t + r gets the sum of row r for token t, which has the same bits whatever the other tokens."""
    totals = [Var(zeros(F32)) for _ in inputs]
    row = panel * PANEL + workgroup.thread % PANEL
    for number in strided_loop(chunk.packing.spans, workgroup.thread // PANEL, _THREADS_PER_ROW):
        span = chunk.span(expert, row, number)
        if x.form == "floats":
            _add_floats(span, [part.cast(F32) + number * SUBBLOCK for part in inputs], totals)
        else:
            _add_codes(span, chunk, x, inputs, number * (chunk.packing.span // SUBBLOCK), totals)
    sums = shared(F32, len(inputs) * THREADS)
    for t, total in enumerate(totals):
        sums[t * THREADS + workgroup.thread] = total
    barrier()
    own = sums + workgroup.thread // PANEL % len(inputs) * THREADS + workgroup.thread % PANEL
    return tree_reduce(Value.__add__, [own[i * PANEL] for i in range(_THREADS_PER_ROW)])


def _add_floats(span: Span, inputs: list[Words], totals: list[Var]) -> None:
    weights = [group.codes[0] for group in span.groups(0)]
    for part, total in zip(inputs, totals):
        for weight, number in zip(weights, (number for at in range(0, SUBBLOCK, QUAD) for number in part.quad(at))):
            total.set(fma(weight, number, total))


def _add_codes(
    span: Span, chunk: Chunk, x: Activations, inputs: Sequence[Words], first: Value, totals: list[Var]
) -> None:
    for pair in range(0, chunk.packing.span // SUBBLOCK, 2):  # one load brings the terms of two subblocks
        terms = [x.terms(part).quad((first + pair) * 2) for part in inputs]
        for i in range(2):
            groups = span.groups(pair + i)
            at = (first + pair + i) * (SUBBLOCK // 4)
            for part, four, total in zip(inputs, terms, totals):
                dot = _subblock_dot(chunk.packing.format, groups, part.quad(at) + part.quad(at + QUAD), four[2 * i + 1])
                total.set(fma(dot, four[2 * i].view(F32), total))


def _subblock_dot(format: Format, groups: list[Group], codes: list[Value], both_sums: Value) -> Value:
    sums = [both_sums.view(I32) << 16 >> 16, both_sums.view(I32) >> 16]
    shift = 128 if format.max_code > 127 else 0  # dp4a takes signed bytes
    result = zeros(F32)
    remaining = iter(codes)
    for group, total in zip(groups, sums if len(groups) == 2 else [sums[0] + sums[1]]):
        dot = total * (shift - format.zero)
        for word in group.codes:
            dot = dp4a(word ^ 0x80808080 if shift else word, next(remaining), dot)
        result = fma(dot.to(F32), group.scale, result)
        if format.offsets:
            result = fma(total.to(F32), -group.offset, result)
    return result
