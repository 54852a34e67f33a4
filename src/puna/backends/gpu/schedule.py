"""Gather kernel calls into few launches, and give their temporary buffers memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from puna.backends.gpu.descriptor import Descriptor
from puna.backends.gpu.device import Block, Device, Grid
from puna.backends.gpu.team import SLICE, Team, power_of_two
from puna.backends.shared.calls import Buffer, Call, Matrix, storages_in, tree_map
from puna.graph.value import RowKind
from puna.kernels.ir import Op
from puna.kernels.language import return_if
from puna.kernels.threads import Words, barrier, team_number, trace_kernel
from puna.kernels.values import Pointer, element_of

_SLICE_THREADS = 128
_FEWEST_THREADS = 32


@dataclass(eq=False)
class Temporary(Block):
    """Its size is that of one row, unless `rows` is None."""

    rows: RowKind | None = None


class TableBuffer(Buffer):
    """A buffer of one row, which reaches a kernel as a pointer to that row."""


def _receive(array: Op, buffer: Buffer) -> Matrix | Pointer:
    start = Words(array, element_of(buffer.dtype), buffer.offset)
    return start if isinstance(buffer, TableBuffer) else Matrix(start, buffer.storage.stride, buffer.dtype)


def _map_buffers(argument: Any, change: Callable[[Buffer], Any]) -> Any:
    return tree_map(argument, lambda leaf: change(leaf) if isinstance(leaf, Buffer) else leaf)


@dataclass(eq=False)
class Stage:
    """A call with a grid of its own, or a chain, in which a team runs all the calls on a row, one after another."""

    rows: RowKind
    grid: Callable[[int], Grid] | None = None
    threads: int = 0
    calls: list[tuple[Call, int]] = field(default_factory=list)  # in a chain, each with the width of its work
    blocks: dict[Block, None] = field(default_factory=dict)


class Planned(NamedTuple):
    """A launch whose blocks may still move."""

    kernel: Any
    blocks: list[Block]
    grid: Grid


class Schedule:
    def __init__(self, device: Device, step: Descriptor) -> None:
        self.stages: list[Stage] = []
        self._device = device
        self._step = step
        self._written: dict[Block, int] = {}  # by which stage, last

    def each_row(self, rows: RowKind, call: Call, width: int) -> None:
        """Join the earliest chain that the call's inputs allow."""
        ready = max((self._written.get(block, 0) for block in storages_in(call.arguments)), default=0)
        for number in range(ready, len(self.stages)):
            if self.stages[number].grid is None and self.stages[number].rows is rows:
                break
        else:
            number = len(self.stages)
            self.stages.append(Stage(rows))
        self._add(number, call, width)

    def spread(self, rows: RowKind, call: Call, threads: int, grid: Callable[[int], Grid]) -> None:
        """A launch of its own, whose grid depends on the bucket of the number of rows."""
        self.stages.append(Stage(rows, grid, threads))
        self._add(len(self.stages) - 1, call, 0)

    def _add(self, number: int, call: Call, width: int) -> None:
        self.stages[number].calls.append((call, width))
        self.stages[number].blocks.update(dict.fromkeys(storages_in(call.arguments)))
        for block in storages_in(call.arguments[0]):
            self._written[block] = max(number, self._written.get(block, 0))

    def homes(self, lasting: set[Block]) -> dict[Block, Temporary]:
        """The temporary whose memory each one uses. Those that are `lasting` are needed before or after the stages."""
        last = {block: number for number, stage in enumerate(self.stages) for block in stage.blocks}
        homes: dict[Block, Temporary] = {block: block for block in lasting if isinstance(block, Temporary)}
        free: dict[RowKind | None, list[Temporary]] = defaultdict(list)
        for number, stage in enumerate(self.stages):
            temporaries = [block for block in stage.blocks if isinstance(block, Temporary) and block not in lasting]
            for block in (block for block in temporaries if block not in homes):
                fitting = [home for home in free[block.rows] if block.size <= home.size <= 4 * block.size]
                homes[block] = min(fitting, key=lambda home: home.size, default=block)
                free[block.rows] = [home for home in free[block.rows] if home is not homes[block]]
            for block in (block for block in temporaries if last[block] == number):
                free[block.rows].append(homes[block])
        return homes

    def launches(self, counts: dict[RowKind, int]) -> Iterator[Planned]:
        """For a bucket of each kind of rows. A chain is cut where it would need more arrays than a kernel may have."""
        for stage in self.stages:
            calls: list[Call] = []
            for call in (call for call, _ in stage.calls if counts[stage.rows] in call.sizes):
                arguments = self._step, [each.arguments for each in (*calls, call)]
                if calls and len(set(storages_in(arguments))) > self._device.traits.arrays:
                    yield self._launch(stage, calls, counts[stage.rows])
                    calls = []
                calls.append(call)
            if calls:
                yield self._launch(stage, calls, counts[stage.rows])

    def _launch(self, stage: Stage, calls: list[Call], size: int) -> Planned:
        widths = {width for _, width in stage.calls}
        if stage.grid:
            threads = stage.threads
            grid = stage.grid(size)
            sliced = False
        elif sliced := len(widths) == 1 and all(call.columnwise for call in calls):
            threads = _SLICE_THREADS
            grid = (size, -(-max(widths) // SLICE), 1)
        else:  # sums depend on the number of threads, so that must not depend on the size
            threads = min(self._device.traits.threads, max(_FEWEST_THREADS, power_of_two(max(widths) // 4)))
            grid = size, 1, 1
        arguments = [call.arguments for call in calls], None if stage.grid else self._step
        numbers = {block: i for i, block in enumerate(dict.fromkeys(storages_in(arguments)))}

        def body(arrays: list[Op]) -> None:
            received, step = _map_buffers(arguments, lambda buffer: _receive(arrays[numbers[buffer.storage]], buffer))
            team = Team(threads, sliced)
            if step is None:
                calls[0].function(team, *received[0], **calls[0].constants)
                return
            return_if((row := team_number(0)) >= step.row_count(stage.rows))
            unseen: set[Block] = set()  # what has been written since the last barrier
            for call, some in zip(calls, received):
                if not unseen.isdisjoint(storages_in(call.arguments[1:])):
                    barrier(storage=True)
                    unseen.clear()
                call.function(team, row, *some, **call.constants)
                unseen.update(storages_in(call.arguments[0]))

        names = [f"{call.function.__module__}.{call.function.__name__}" for call in calls]
        layouts = _map_buffers(arguments, lambda b: (numbers[b.storage], b.storage.stride, b.offset, b.dtype.str))
        key = repr((names, layouts, [call.constants for call in calls], stage.rows.name, threads, sliced))
        loaded = self._device.load(key, lambda: trace_kernel(body, len(numbers), threads))
        return Planned(loaded, list(numbers), grid)
