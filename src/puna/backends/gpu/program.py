"""A lowered graph: its launches, recorded once for each size of step, and what is copied before and after them."""

from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from puna.backends.gpu.descriptor import PARTIALS, bucket
from puna.backends.gpu.device import Block, Launch
from puna.backends.gpu.lowering import GpuLowering, Transfer
from puna.backends.gpu.schedule import PlannedLaunch
from puna.graph.step import MAX_RUNS
from puna.graph.value import RowKind


class GpuProgram:
    def __init__(self, to: GpuLowering, result: NDArray[np.float32]) -> None:
        self._to = to
        self._heap = to.heap
        self._step = to.step
        self._result = result
        self._aliases = to.schedule.aliases({transfer.block for transfer in (*to.uploads, *to.downloads)})
        self._memory: dict[Block, Block] = {}
        self._planned: dict[tuple[int, int], list[PlannedLaunch]] = {}
        self._recorded: dict[tuple[int, int], Callable[[], None]] = {}
        self._moves = 0
        self._allocate(bucket(PARTIALS, to.step.capacity), bucket(MAX_RUNS, to.step.capacity))

    def run(self) -> NDArray[np.float32]:
        to = self._to
        device = self._heap.device
        step = self._step
        counts = {RowKind.TOKENS: int(step.token_count[0]), RowKind.OUTPUTS: int(step.output_count[0])}
        to.state.grow(step)
        to.uploader.upload()
        start = self.recorded(*(bucket(count, step.capacity) for count in counts.values()))

        def live(transfers: list[Transfer]) -> list[tuple[object, NDArray[np.float32]]]:
            return [
                (self._handle(t.block), t.array[: counts[t.rows]]) for t in transfers if counts[t.rows] and t.needed()
            ]

        for handle, rows in live(to.uploads):
            device.write(handle, 0, np.ascontiguousarray(rows))
        start()
        for handle, rows in live(to.downloads):
            packed = np.ascontiguousarray(rows)
            device.read(handle, 0, packed)
            rows[:] = packed
        return self._result

    def recorded(self, tokens: int, outputs: int) -> Callable[[], None]:
        """The launches for buckets of these sizes. They are recorded again whenever a block has grown."""
        if (sizes := (tokens, outputs)) not in self._planned:
            self._allocate(tokens, outputs)
            self._planned[sizes] = list(self._to.schedule.launches({RowKind.TOKENS: tokens, RowKind.OUTPUTS: outputs}))
        if self._moves != self._heap.moves:
            self._recorded = {}
            self._moves = self._heap.moves
        if sizes not in self._recorded:
            launches = [
                Launch(kernel, [*map(self._handle, blocks)], grid) for kernel, blocks, grid in self._planned[sizes]
            ]
            self._recorded[sizes] = self._heap.device.record(launches)
        return self._recorded[sizes]

    def _handle(self, block: Block) -> object:
        return (self._memory[self._aliases[block]] if block in self._aliases else block).handle

    def _allocate(self, tokens: int, outputs: int) -> None:
        taken: Counter[tuple[RowKind | None, int]] = Counter()
        for owner in dict.fromkeys(self._aliases.values()):
            taken[kind := (owner.rows, owner.size)] += 1
            size = owner.size * {RowKind.TOKENS: tokens, RowKind.OUTPUTS: outputs, None: 1}[owner.rows]
            self._memory[owner] = self._heap.scratch((kind, taken[kind]), size)
