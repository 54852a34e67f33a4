"""Recurrent layers. A run goes token by token, with its state in registers."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

from puna.backends.gpu.descriptor import Descriptor
from puna.backends.gpu.lowering import GpuLowering, lower
from puna.backends.gpu.workgroup import Workgroup, power_of_two, tree_reduce
from puna.backends.shared.calls import Buffer, Matrix, kernel
from puna.backends.shared.recurrent import ConvColumns, rows_of
from puna.graph.recurrent import CausalConv, LinearRecurrence
from puna.graph.step import MAX_RUNS, NONE
from puna.graph.storage import slot_span
from puna.kernels.ir import F32
from puna.kernels.language import fma, minimum, return_if, select, when, zeros
from puna.kernels.maths import exp
from puna.kernels.threads import workgroup_id
from puna.kernels.values import Pointer, Value, Var

_THREADS = 128
_MAX_DIMS = 32  # of a state's column, in one thread


def _initial(slots: Matrix, slot: Value, cells: list[Value]) -> list[Var]:
    """Load some elements of the state that a run starts from."""
    state = [Var(zeros(F32)) for _ in cells]
    with when(slot != NONE):
        for number, cell in zip(state, cells):
            number.set(slots[slot][cell])
    return state


@kernel
def _causal_conv(
    workgroup: Workgroup, out: Matrix, x: Matrix, taps: Matrix, slots: Matrix, step: Descriptor, length: int, width: int
) -> None:
    at = workgroup_id(1) * workgroup.threads + workgroup.thread
    return_if((workgroup_id(0) >= step.header.runs) | (at >= width))
    run = step.run(workgroup_id(0))
    earlier = _initial(slots, run.slot, [at + i * width for i in range(length - 1)])
    ConvColumns(taps, width, at, 1, earlier).run(out, x, run, step.token, slots.__getitem__)


@lower.register
def _lower_causal_conv(op: CausalConv, to: GpuLowering, x: Buffer) -> Buffer:
    out = to.rows()
    length, width = op.taps.shape
    slots = to.state.slots(slot_span(to.value))
    call = _causal_conv(out, x, to.constant(op.taps), slots, to.descriptor, length, width)
    to.schedule.add_launch(to.kind, call, _THREADS, lambda size: (min(size, MAX_RUNS), -(-width // _THREADS), 1))
    return out


class _Heads(NamedTuple):
    """A workgroup holds some `columns` of one head's state matrix, each split among `threads_per_column` threads."""

    key_width: int
    value_width: int
    decay_width: int
    sharing: int
    delta: bool
    rates: Any

    @property
    def threads_per_column(self) -> int:
        return power_of_two(-(-self.key_width // _MAX_DIMS))

    @property
    def columns(self) -> int:
        return min(power_of_two(self.value_width), _THREADS // self.threads_per_column)


@kernel
def _linear_recurrence(
    workgroup: Workgroup, out: Matrix, inputs: list[Matrix], slots: Matrix, step: Descriptor, heads: _Heads
) -> None:
    return_if(workgroup_id(0) >= step.header.runs)
    queries, keys, values, decays, strengths, *erasing = inputs
    run = step.run(workgroup_id(0))
    head = workgroup_id(1)
    key_width, value_width, decay_width, *_ = heads
    first_line = workgroup.thread // heads.columns
    column = workgroup_id(2) * heads.columns + workgroup.thread % heads.columns
    valid = column < value_width
    column = minimum(column, value_width - 1)
    wanted = [first_line + first for first in range(0, key_width, heads.threads_per_column)]
    # Only a thread's last dim can be past the end. It repeats another, and counts for nothing.
    dims = [*wanted[:-1], minimum(wanted[-1], key_width - 1)]
    whole = wanted[-1] < key_width
    cells = [(head * key_width + dim) * value_width + column for dim in dims]
    state = _initial(slots, select(valid, run.slot, NONE), cells)

    def weighted(weights: Pointer) -> Value:
        terms = [number * weights[dim] for number, dim in zip(state, dims)]
        return workgroup.total(
            tree_reduce(Value.__add__, [*terms[:-1], select(whole, terms[-1], 0.0)]),
            heads.threads_per_column,
            heads.columns,
        )

    def change(function: Callable[[Value, Value, Value], Value]) -> None:
        for number, dim, cell in zip(state, dims, cells):
            number.set(function(number, dim, cell))

    for row in rows_of(run):
        query, key, *pair = (x[row] + head // heads.sharing * key_width for x in (queries, keys, *erasing))
        recalled = weighted(pair[0]) if pair else None
        decay = decays[row] + head * decay_width
        if heads.rates:
            change(lambda number, dim, cell: number * exp(decay[column] * heads.rates[0][cell]))
        else:
            change(lambda number, dim, cell: number * decay[dim if decay_width > 1 else 0])
        update = values[row][head * value_width + column]
        update = (update - weighted(key) if heads.delta else update) * strengths[row][head]
        change(lambda number, dim, cell: fma(update, key[dim], number))
        if recalled is not None:
            change(lambda number, dim, cell: fma(recalled, pair[1][dim], number))
        result = weighted(query)
        save = step.token(row).save
        with when(valid & (first_line == 0)):
            out[row][head * value_width + column] = result
        with when(valid & (save != NONE)):
            for number, cell in zip(state, cells):
                with when(whole) if cell is cells[-1] else nullcontext():
                    slots[save][cell] = number


@lower.register
def _lower_linear_recurrence(op: LinearRecurrence, to: GpuLowering, *inputs: Buffer) -> Buffer:
    _, keys, values, decays, count, *_ = (x.width for x in to.value.inputs)
    out = to.rows()
    rates = None if op.rates is None else to.constant(op.rates.ravel())
    heads = _Heads(op.key_width, values // count, decays // count, count * op.key_width // keys, op.delta, rates)
    slots = to.state.slots(slot_span(to.value))
    call = _linear_recurrence(out, to.bindable(inputs, others=4 if rates else 3), slots, to.descriptor, heads)
    across = -(-heads.value_width // heads.columns)
    to.schedule.add_launch(
        to.kind, call, heads.threads_per_column * heads.columns, lambda size: (min(size, MAX_RUNS), count, across)
    )
    return out
