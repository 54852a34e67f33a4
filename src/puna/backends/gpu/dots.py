"""The product for a few rows, which is bound by memory: each thread streams some spans of one row of the weights."""

from collections.abc import Sequence

from puna.backends.gpu.activations import Activations
from puna.backends.gpu.packing import RUN, STRIPE, Chunk, Span
from puna.backends.gpu.team import Team, dealt, tree
from puna.kernels.ir import F32, I32
from puna.kernels.language import fma, zeros
from puna.kernels.threads import QUAD, Words, barrier, dot_bytes, shared
from puna.kernels.values import Index, Value, Var
from puna.quant.format import Format, Group

THREADS = 256
_HANDS = THREADS // STRIPE  # among which the spans of a row are dealt


def stripe_product(
    team: Team, chunk: Chunk, expert: Index, stripe: Value, x: Activations, inputs: Sequence[Words]
) -> Value:
    """Thread 16 * t + r gets the sum of row r for token t, which has the same bits whatever the other tokens."""
    totals = [Var(zeros(F32)) for _ in inputs]
    row = stripe * STRIPE + team.thread % STRIPE
    for number in dealt(chunk.packing.spans, team.thread // STRIPE, _HANDS):
        span = chunk.span(expert, row, number)
        if x.form == "floats":
            _add_floats(span, [part.cast(F32) + number * RUN for part in inputs], totals)
        else:
            _add_codes(span, chunk, x, inputs, number * (chunk.packing.span // RUN), totals)
    sums = shared(F32, len(inputs) * THREADS)
    for t, total in enumerate(totals):
        sums[t * THREADS + team.thread] = total
    barrier()
    own = sums + team.thread // STRIPE % len(inputs) * THREADS + team.thread % STRIPE
    return tree(Value.__add__, [own[hand * STRIPE] for hand in range(_HANDS)])


def _add_floats(span: Span, inputs: list[Words], totals: list[Var]) -> None:
    weights = [group.codes[0] for group in span.groups(0)]
    for part, total in zip(inputs, totals):
        for weight, number in zip(weights, (number for at in range(0, RUN, QUAD) for number in part.quad(at))):
            total.set(fma(weight, number, total))


def _add_codes(
    span: Span, chunk: Chunk, x: Activations, inputs: Sequence[Words], first: Value, totals: list[Var]
) -> None:
    for pair in range(0, chunk.packing.span // RUN, 2):  # one load brings the terms of two runs
        terms = [x.terms(part).quad((first + pair) * 2) for part in inputs]
        for i in range(2):
            groups = span.groups(pair + i)
            at = (first + pair + i) * (RUN // 4)
            for part, four, total in zip(inputs, terms, totals):
                dot = _run_dot(chunk.packing.format, groups, part.quad(at) + part.quad(at + QUAD), four[2 * i + 1])
                total.set(fma(dot, four[2 * i].view(F32), total))


def _run_dot(format: Format, groups: list[Group], codes: list[Value], both_sums: Value) -> Value:
    sums = [both_sums.view(I32) << 16 >> 16, both_sums.view(I32) >> 16]
    shift = 128 if format.top > 127 else 0  # the dot product is of signed bytes
    result = zeros(F32)
    remaining = iter(codes)
    for group, total in zip(groups, sums if len(groups) == 2 else [sums[0] + sums[1]]):
        dot = total * (shift - format.zero)
        for word in group.codes:
            dot = dot_bytes(word ^ 0x80808080 if shift else word, next(remaining), dot)
        result = fma(dot.to(F32), group.scale, result)
        if format.offsets:
            result = fma(total.to(F32), -group.offset, result)
    return result
