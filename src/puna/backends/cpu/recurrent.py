"""Recurrent layers. Runs of every length go token by token, so the bits do not depend on how a sequence is cut."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from puna.backends.cpu.calls import buffer
from puna.backends.cpu.lowering import CpuLowering, lower
from puna.backends.cpu.target import Target
from puna.backends.shared.calls import Buffer, Matrix, kernel
from puna.backends.shared.recurrent import ConvColumns, rows_of
from puna.graph.recurrent import CausalConv, LinearRecurrence
from puna.graph.step import NONE
from puna.kernels.ir import F32
from puna.kernels.language import fma, loop, maximum, select, when, zeros
from puna.kernels.maths import exp
from puna.kernels.values import Index, Pointer, Records, Value, Var

_CHANNELS = 256  # of a convolution, in one tile


def _pieces(target: Target, width: int) -> tuple[int, int]:
    """A width that fits a few registers and divides `width`, and how many times it does."""
    piece = next(
        n for n in range(4 * target.lanes, 0, -1) if width % n == 0 and (n < target.lanes or n % target.lanes == 0)
    )
    return piece, width // piece


def _saved(slots: Matrix, slot: Value, offset: Value) -> Pointer:
    """The layer's part of a state slot. For NONE it is some address that is safe to read."""
    return slots[maximum(slot, 0)] + offset


@kernel
def _causal_conv(
    target: Target,
    tile: Value,
    out: Matrix,
    x: Matrix,
    taps: Matrix,
    tokens: Records,
    runs: Records,
    slots: Matrix,
    offset: Value,
    *,
    length: int,
    width: int,
) -> None:
    lanes, pieces = _pieces(target, width)
    together = _CHANNELS // lanes
    tiles = -(-pieces // together)
    run = runs[tile // tiles]
    for piece in loop(tile % tiles * together, (tile % tiles + 1) * together):
        with when(piece < pieces):
            at = piece * lanes
            before = _saved(slots, run.slot, offset) + at
            earlier = [Var(select(run.slot == NONE, 0.0, before.load(i * width, lanes))) for i in range(length - 1)]
            columns = ConvColumns(taps, width, at, lanes, earlier)
            columns.run(out, x, run, tokens.__getitem__, lambda slot: _saved(slots, slot, offset))


def _state(to: CpuLowering, offset: int) -> tuple[Any, ...]:
    return to.step.tokens, to.step.runs, to.memory.state_slots, offset


@lower.register
def _lower_causal_conv(op: CausalConv, to: CpuLowering, x: Buffer) -> Buffer:
    result = to.rows()
    length, width = op.taps.shape
    lanes, pieces = _pieces(to.target, width)
    convolve = _causal_conv(result, x, op.taps, *_state(to, op.slot_offset), length=length, width=width)
    to.schedule.parallel_for(to.step.run_count, convolve, -(-pieces // (_CHANNELS // lanes)))
    return result


@kernel
def _linear_recurrence(
    target: Target,
    tile: Value,
    out: Matrix,
    scratch: Matrix,
    inputs: list[Matrix],
    rates: Matrix | None,
    tokens: Records,
    runs: Records,
    slots: Matrix,
    offset: Value,
    heads: Value,
    sharing: Value,
    *,
    key_width: int,
    value_width: int,
    delta: bool,
    decay_width: int,
) -> None:
    """One head of one run. The state moves from slot to slot, through scratch where a token does not save it."""
    queries, keys, values, decays, strengths, *erasing = inputs
    run = runs[tile // heads]
    head = tile % heads
    size = key_width * value_width
    lanes, _ = _pieces(target, value_width)
    with when(run.slot == NONE):
        for at in loop(0, size, lanes):
            scratch[0][at] = zeros(F32 * lanes)

    def place(slot: Value) -> Value:
        return select(slot == NONE, scratch[0].address, _saved(slots, slot, offset + head * size).address)

    state = Var(place(run.slot))
    for row in rows_of(run):
        old = Pointer(state.op, F32)
        new = Pointer(place(tokens[row].save).op, F32)
        query, key, *pair = (x[row] + head // sharing * key_width for x in (queries, keys, *erasing))
        strength = strengths[row][head]
        for at in loop(0, value_width, lanes):
            strip = _Strip(old + at, key_width, value_width, lanes)
            decay = strip.decay(decays[row] + head * decay_width, decay_width, at, rates[head] if rates else None)
            update = values[row].load(head * value_width + at, lanes)
            if delta and decay_width == 1:  # one factor for all rows can wait until they are summed
                update = update - strip.weighted(key.__getitem__) * decay(0)
            elif delta:
                update = update - strip.weighted(lambda i: key[i] * decay(i))
            recalled = strip.weighted(pair[0].__getitem__) if pair else None
            update = update * strength
            result = _SplitSum(lanes)
            for i, half in result.terms(key_width):
                updated = fma(update, key[i], strip[i] * decay(i))
                if recalled is not None:
                    updated = fma(recalled, pair[1][i], updated)
                new[i * value_width + at] = updated
                half.set(fma(updated, query[i], half))
            out[row][head * value_width + at] = result.total()
        state.set(new.address)


@dataclass
class _Strip:
    """As many columns of a head's state matrix as fit in a few registers. It has a row for each dim of a key."""

    start: Pointer
    dims: int
    stride: int
    lanes: int

    def __getitem__(self, dim: Index) -> Value:
        return self.start.load(dim * self.stride, self.lanes)

    def weighted(self, weight: Callable[[Index], Value]) -> Value:
        """The sum of the rows, each times its weight."""
        result = _SplitSum(self.lanes)
        for i, half in result.terms(self.dims):
            half.set(fma(self[i], weight(i), half))
        return result.total()

    def decay(self, decays: Pointer, count: int, column: Value, rates: Pointer | None) -> Callable[[Index], Value]:
        """The factor of each row, given the head's `count` decays and the strip's first column."""
        if rates:
            steps = decays.load(column, self.lanes)
            own = replace(self, start=rates + column)
            return lambda dim: exp(steps * own[dim])
        if count > 1:
            return decays.__getitem__
        only = decays[0]
        return lambda dim: only


class _SplitSum:
    """A sum kept as its even and its odd terms, so that additions do not wait for one another."""

    def __init__(self, lanes: int) -> None:
        self.halves = [Var(zeros(F32 * lanes)) for _ in range(2)]

    def terms(self, count: int) -> Iterator[tuple[Index, Var]]:
        for i in loop(0, count - 1, 2):
            yield i, self.halves[0]
            yield i + 1, self.halves[1]
        if count % 2:
            yield count - 1, self.halves[0]

    def total(self) -> Value:
        return self.halves[0] + self.halves[1]


@lower.register
def _lower_linear_recurrence(op: LinearRecurrence, to: CpuLowering, *inputs: Buffer) -> Buffer:
    _, keys, values, decays, heads, *_ = (x.width for x in to.value.inputs)
    result = to.rows()
    scratch = buffer(0, op.key_width * values // heads)
    rates = None if op.rates is None else np.ascontiguousarray(op.rates).reshape(heads, -1)
    arguments = result, scratch, list(inputs), rates, *_state(to, op.slot_offset), heads, heads * op.key_width // keys
    sizes = {"key_width": op.key_width, "value_width": values // heads, "decay_width": decays // heads}
    to.schedule.parallel_for(to.step.run_count, _linear_recurrence(*arguments, delta=op.delta, **sizes), heads)
    return result
