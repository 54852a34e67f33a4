"""Fuse kernel calls into few launches, and reuse the memory of their temporary buffers."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from puna.backends.gpu.descriptor import Descriptor
from puna.backends.gpu.device import Block, Device, Grid
from puna.backends.gpu.workgroup import SLICE, Workgroup, power_of_two
from puna.backends.shared.calls import Buffer, Call, Matrix, storages_in, tree_map
from puna.graph.value import RowKind
from puna.kernels.ir import Op
from puna.kernels.language import return_if
from puna.kernels.threads import Words, barrier, trace_kernel, workgroup_id
from puna.kernels.values import Pointer, element_of

_SLICE_THREADS = 128
_MIN_THREADS = 32


@dataclass(eq=False)
class Temporary(Block):
    """A block that gets its memory when the program runs. Its size is that of one row, unless `rows` is None."""

    rows: RowKind | None = None


class TableBuffer(Buffer):
    """A buffer of one row, which reaches a kernel as a pointer to that row."""


def _receive(array: Op, buffer: Buffer) -> Matrix | Pointer:
    start = Words(array, element_of(buffer.dtype), buffer.offset)
    return start if isinstance(buffer, TableBuffer) else Matrix(start, buffer.storage.stride, buffer.dtype)


def _map_buffers(argument: Any, change: Callable[[Buffer], Any]) -> Any:
    return tree_map(argument, lambda leaf: change(leaf) if isinstance(leaf, Buffer) else leaf)


@dataclass(eq=False)
class LaunchGroup:
    """Either one call with its own grid, or a chain of row kernels that a workgroup runs on a row in order."""

    rows: RowKind
    grid: Callable[[int], Grid] | None = None
    threads: int = 0
    calls: list[tuple[Call, int]] = field(default_factory=list)  # in a chain, each with the width of its work
    blocks: dict[Block, None] = field(default_factory=dict)


class PlannedLaunch(NamedTuple):
    """A launch whose blocks may still move."""

    kernel: Any
    blocks: list[Block]
    grid: Grid


class LaunchSchedule:
    def __init__(self, device: Device, step: Descriptor) -> None:
        self.groups: list[LaunchGroup] = []
        self._device = device
        self._step = step
        self._written: dict[Block, int] = {}  # the last group that writes each

    def each_row(self, rows: RowKind, call: Call, width: int) -> None:
        """Join the earliest chain that the call's inputs allow."""
        ready = max((self._written.get(block, 0) for block in storages_in(call.arguments)), default=0)
        for number in range(ready, len(self.groups)):
            if self.groups[number].grid is None and self.groups[number].rows is rows:
                break
        else:
            number = len(self.groups)
            self.groups.append(LaunchGroup(rows))
        self._add(number, call, width)

    def add_launch(self, rows: RowKind, call: Call, threads: int, grid: Callable[[int], Grid]) -> None:
        """A launch of its own, whose grid depends on the bucket of the number of rows."""
        self.groups.append(LaunchGroup(rows, grid, threads))
        self._add(len(self.groups) - 1, call, 0)

    def _add(self, number: int, call: Call, width: int) -> None:
        self.groups[number].calls.append((call, width))
        self.groups[number].blocks.update(dict.fromkeys(storages_in(call.arguments)))
        for block in storages_in(call.arguments[0]):
            self._written[block] = max(number, self._written.get(block, 0))

    def aliases(self, lasting: set[Block]) -> dict[Block, Temporary]:
        """Map each temporary to the one whose memory it uses. Those in `lasting` are transferred, so never shared."""
        last = {block: number for number, group in enumerate(self.groups) for block in group.blocks}
        aliases: dict[Block, Temporary] = {block: block for block in lasting if isinstance(block, Temporary)}
        free: dict[RowKind | None, list[Temporary]] = defaultdict(list)
        for number, group in enumerate(self.groups):
            temporaries = [block for block in group.blocks if isinstance(block, Temporary) and block not in lasting]
            for block in (block for block in temporaries if block not in aliases):
                fitting = [owner for owner in free[block.rows] if block.size <= owner.size <= 4 * block.size]
                aliases[block] = min(fitting, key=lambda owner: owner.size, default=block)
                free[block.rows] = [owner for owner in free[block.rows] if owner is not aliases[block]]
            for block in (block for block in temporaries if last[block] == number):
                free[block.rows].append(aliases[block])
        return aliases

    def launches(self, counts: dict[RowKind, int]) -> Iterator[PlannedLaunch]:
        """The launches for a step of these sizes. A chain is cut where it would bind more arrays than a kernel may."""
        for group in self.groups:
            calls: list[Call] = []
            for call in (call for call, _ in group.calls if counts[group.rows] in call.sizes):
                arguments = self._step, [each.arguments for each in (*calls, call)]
                if calls and len(set(storages_in(arguments))) > self._device.traits.arrays:
                    yield self._launch(group, calls, counts[group.rows])
                    calls = []
                calls.append(call)
            if calls:
                yield self._launch(group, calls, counts[group.rows])

    def _launch(self, group: LaunchGroup, calls: list[Call], size: int) -> PlannedLaunch:
        widths = {width for _, width in group.calls}
        if group.grid:
            threads = group.threads
            grid = group.grid(size)
            sliced = False
        elif sliced := len(widths) == 1 and all(call.columnwise for call in calls):
            threads = _SLICE_THREADS
            grid = (size, -(-max(widths) // SLICE), 1)
        else:  # sums depend on the number of threads, so that must not depend on the size
            threads = min(self._device.traits.threads, max(_MIN_THREADS, power_of_two(max(widths) // 4)))
            grid = size, 1, 1
        arguments = [call.arguments for call in calls], None if group.grid else self._step
        numbers = {block: i for i, block in enumerate(dict.fromkeys(storages_in(arguments)))}

        def body(arrays: list[Op]) -> None:
            received, step = _map_buffers(arguments, lambda buffer: _receive(arrays[numbers[buffer.storage]], buffer))
            workgroup = Workgroup(threads, sliced)
            if step is None:
                calls[0].function(workgroup, *received[0], **calls[0].constants)
                return
            return_if((row := workgroup_id(0)) >= step.row_count(group.rows))
            unseen: set[Block] = set()  # what has been written since the last barrier
            for call, some in zip(calls, received):
                if not unseen.isdisjoint(storages_in(call.arguments[1:])):
                    barrier(storage=True)
                    unseen.clear()
                call.function(workgroup, row, *some, **call.constants)
                unseen.update(storages_in(call.arguments[0]))

        names = [f"{call.function.__module__}.{call.function.__name__}" for call in calls]
        layouts = _map_buffers(arguments, lambda b: (numbers[b.storage], b.storage.stride, b.offset, b.dtype.str))
        key = repr((names, layouts, [call.constants for call in calls], group.rows.name, threads, sliced))
        loaded = self._device.load(key, lambda: trace_kernel(body, len(numbers), threads))
        return PlannedLaunch(loaded, list(numbers), grid)
