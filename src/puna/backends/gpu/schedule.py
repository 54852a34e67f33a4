"""Gather kernel calls into few launches, and give their temporary buffers memory."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from puna.backends.gpu.calls import Call, Matrix, blocks_in, replaced
from puna.backends.gpu.descriptor import Descriptor
from puna.backends.gpu.device import MOST_ARRAYS, Block, Device, Grid, Launch
from puna.backends.gpu.team import SLICE, Team, power_of_two
from puna.graph.value import Rows
from puna.kernels.form import Op
from puna.kernels.language import return_if
from puna.kernels.threads import barrier, team_number, trace_kernel

_SLICE_THREADS, _FEWEST_THREADS = 128, 32


@dataclass(eq=False)
class Temporary(Block):
    """Its size is that of one row, unless `rows` is None."""

    rows: Rows | None = None


@dataclass(eq=False)
class Stage:
    """One launch. A chain has no grid of its own: a team runs all its calls on a row, one after another."""

    rows: Rows
    grid: Callable[[int], Grid] | None = None
    threads: int = 0
    calls: list[tuple[Call, int]] = field(default_factory=list)  # in a chain, each with the width of its work
    blocks: dict[Block, None] = field(default_factory=dict)


class Schedule:
    def __init__(self, device: Device, step: Descriptor) -> None:
        self.stages: list[Stage] = []
        self._device, self._step = device, step
        self._written: dict[Block, int] = {}  # by which stage, last

    def each_row(self, rows: Rows, call: Call, width: int) -> None:
        """Join the earliest chain that the call's inputs allow."""
        blocks = {*blocks_in(call.arguments), self._step.words.block}
        for number in range(max(self._written.get(block, 0) for block in blocks), len(self.stages)):
            stage = self.stages[number]
            if stage.grid is None and stage.rows is rows and len(stage.blocks.keys() | blocks) <= MOST_ARRAYS:
                break
        else:
            number = len(self.stages)
            self.stages.append(Stage(rows))
        self._add(number, call, width)

    def spread(self, rows: Rows, call: Call, threads: int, grid: Callable[[int], Grid]) -> None:
        """A launch of its own, whose grid depends on the bucket of the number of rows."""
        self.stages.append(Stage(rows, grid, threads))
        self._add(len(self.stages) - 1, call, 0)

    def _add(self, number: int, call: Call, width: int) -> None:
        self.stages[number].calls.append((call, width))
        self.stages[number].blocks.update(dict.fromkeys(blocks_in(call.arguments)))
        for block in blocks_in(call.arguments[0]):
            self._written[block] = max(number, self._written.get(block, 0))

    def homes(self, lasting: set[Block]) -> dict[Block, Temporary]:
        """The temporary whose memory each one uses. Those that are `lasting` are needed before or after the stages."""
        last = {block: number for number, stage in enumerate(self.stages) for block in stage.blocks}
        homes: dict[Block, Temporary] = {block: block for block in lasting if isinstance(block, Temporary)}
        free: dict[Rows | None, list[Temporary]] = defaultdict(list)
        for number, stage in enumerate(self.stages):
            temporaries = [block for block in stage.blocks if isinstance(block, Temporary) and block not in lasting]
            for block in (block for block in temporaries if block not in homes):
                fitting = [home for home in free[block.rows] if block.size <= home.size <= 4 * block.size]
                homes[block] = min(fitting, key=lambda home: home.size, default=block)
                free[block.rows] = [home for home in free[block.rows] if home is not homes[block]]
            for block in (block for block in temporaries if last[block] == number):
                free[block.rows].append(homes[block])
        return homes

    def launch(self, stage: Stage, size: int, handle: Callable[[Block], object]) -> Launch | None:
        """For a bucket of the stage's rows, if it has anything to do."""
        calls, widths = [call for call, _ in stage.calls if size in call.sizes], {width for _, width in stage.calls}
        if not calls:
            return None
        if stage.grid:
            threads, grid, sliced = stage.threads, stage.grid(size), False
        elif sliced := len(widths) == 1 and all(call.columnwise for call in calls):
            threads, grid = _SLICE_THREADS, (size, -(-max(widths) // SLICE), 1)
        else:  # sums depend on the number of threads, so that must not depend on the size
            threads = min(self._device.traits.threads, max(_FEWEST_THREADS, power_of_two(max(widths) // 4)))
            grid = size, 1, 1
        arguments = [call.arguments for call in calls], None if stage.grid else self._step
        numbers = {block: i for i, block in enumerate(dict.fromkeys(blocks_in(arguments)))}

        def body(arrays: list[Op]) -> None:
            received, step = replaced(arguments, lambda buffer: Matrix(arrays[numbers[buffer.block]], buffer))
            team = Team(threads, sliced)
            if step is None:
                calls[0].function(team, *received[0])
                return
            return_if((row := team_number(0)) >= step.row_count(stage.rows))
            unseen: set[Block] = set()  # what has been written since the last barrier
            for call, some in zip(calls, received):
                if not unseen.isdisjoint(blocks_in(call.arguments[1:])):
                    barrier(storage=True)
                    unseen.clear()
                call.function(team, row, *some)
                unseen.update(blocks_in(call.arguments[0]))

        names = [f"{call.function.__module__}.{call.function.__name__}" for call in calls]
        fixed = replaced(arguments, lambda b: (numbers[b.block], b.stride, b.offset, b.element))
        key = repr((names, fixed, stage.rows.name, threads, sliced))
        loaded = self._device.load(key, lambda: trace_kernel(body, len(numbers), threads))
        return Launch(loaded, [handle(block) for block in numbers], grid)
