"""Schedule kernel calls into phases, place their buffers, and write the command table."""

from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu.calls import Count, Library, NativeCall, Storage
from puna.backends.cpu.thread_pool import DISPATCH, PHASE, ThreadPool
from puna.backends.shared.calls import Buffer, Call, storages_in
from puna.graph.arena import Lifetime, plan
from puna.system import Reserved

ONCE: Count = np.ones(1, np.int64)
_LINE = 64


@dataclass(eq=False)
class Dispatch:
    """A parallel loop of ceil(count / 2**grain) * times tiles, each of which runs all the calls in order."""

    phase: int
    count: Count
    grain: int
    times: int
    weights: NDArray[np.uint8] | None = None  # what its tiles read, for prefetching
    calls: list[Call] = field(default_factory=list)

    @property
    def tiles(self) -> int:
        """The number of tiles in the running step, which is known once the earlier phases are done."""
        return -(-int(self.count[0]) >> self.grain) * self.times


class PhaseSchedule:
    """Puts each call in the earliest phase that its inputs allow."""

    def __init__(self) -> None:
        self.dispatches: list[Dispatch] = []
        self.users: dict[Storage, list[Dispatch]] = defaultdict(list)  # the writer is first
        self._chains: dict[tuple[int, int], Dispatch] = {}

    def each_row(self, count: Count, call: Call) -> None:
        """Schedule a call for each row. Its row must need only the same row of what other such calls write.

        Such calls are fused into a chain: one thread runs them back to back on a row, with no barrier between them.
        """
        writers = self._writers(call)
        phase = max(
            (dispatch.phase + (dispatch is not self._chains.get((dispatch.phase, id(count)))) for dispatch in writers),
            default=0,
        )
        if (phase, id(count)) not in self._chains:
            self.dispatches.append(Dispatch(phase, count, 0, 1))
            self._chains[phase, id(count)] = self.dispatches[-1]
        self._add(self._chains[phase, id(count)], call)

    def parallel_for(
        self, count: Count, call: Call, times: int = 1, grain: int = 0, weights: NDArray[np.uint8] | None = None
    ) -> None:
        """A call for each of ceil(count / 2**grain) * times tiles."""
        self.dispatches.append(
            Dispatch(
                max((dispatch.phase + 1 for dispatch in self._writers(call)), default=0), count, grain, times, weights
            )
        )
        self._add(self.dispatches[-1], call)

    def is_private(self, storage: Storage) -> bool:
        """Whether only one chain uses a buffer, in which case one row for each thread is enough."""
        users = self.users[storage]
        return not storage.rows or (
            len(set(users)) == 1 and users[0] is self._chains.get((users[0].phase, id(users[0].count)))
        )

    def _writers(self, call: Call) -> list[Dispatch]:
        return [self.users[storage][0] for storage in storages_in(call.arguments) if storage in self.users]

    def _add(self, dispatch: Dispatch, call: Call) -> None:
        dispatch.calls.append(call)
        for storage in storages_in(call.arguments):
            self.users[storage].append(dispatch)


def _stride(row_bytes: int) -> int:
    """An odd number of cache lines, so that the same column of many rows does not crowd one cache set."""
    return (-(-row_bytes // _LINE) | 1) * _LINE


class Arena:
    """The address of every buffer: the shared ones first, then a part for each thread."""

    def __init__(self, schedule: PhaseSchedule, threads: int, result: Storage | None) -> None:
        shared = {}
        private = {}
        for storage, users in schedule.users.items():
            last = len(schedule.dispatches) if storage is result else max(dispatch.phase for dispatch in users)
            if storage is not result and schedule.is_private(storage):
                private[storage] = Lifetime(_stride(storage.row_bytes), users[0].phase, last)
            else:
                shared[storage] = Lifetime(_stride(storage.row_bytes) * storage.rows, users[0].phase, last)
        self._shared, self._shared_size = plan(shared)
        self._private, self._private_size = plan(private)
        self.size = self._shared_size + threads * self._private_size

    def place(self, address: int) -> None:
        for storage, offset in self._shared.items():
            storage.address = address + offset
            storage.row_stride = _stride(storage.row_bytes)
        for storage, offset in self._private.items():
            storage.address = address + self._shared_size + offset
            storage.thread_stride = self._private_size


class CpuProgram:
    def __init__(
        self,
        schedule: PhaseSchedule,
        library: Library,
        pool: ThreadPool,
        result: Buffer | None = None,
        width: int = 0,
        reserve: Callable[[int], Reserved] = Reserved,
    ) -> None:
        self._pool = pool
        self.schedule = schedule  # it keeps every argument alive
        arena = Arena(schedule, pool.threads, result.storage if result else None)
        self.memory = reserve(arena.size).bytes
        arena.place(self.memory.ctypes.data)
        self._write_table(sorted(schedule.dispatches, key=lambda dispatch: dispatch.phase), library)
        self._result: NDArray[np.float32] = np.zeros((0, 0), np.float32)
        if result:
            place = result.storage
            offset = place.address + 4 * result.offset - self.memory.ctypes.data
            self._result = np.ndarray((place.rows, width), np.float32, self.memory, offset, (place.row_stride, 4))

    def _write_table(self, dispatches: list[Dispatch], library: Library) -> None:
        calls = [NativeCall(call) for dispatch in dispatches for call in dispatch.calls]
        words = [call.words(library) for call in calls]
        self._words = np.array([word for some in words for word in some], np.int64)
        self._calls = np.empty((len(calls), 2), np.int64)
        self._calls[:, 0] = [library.address(call.routine) for call in calls]
        self._calls[:, 1] = _starts(self._words, [len(some) for some in words])
        starts = _starts(self._calls, [len(dispatch.calls) for dispatch in dispatches])
        rows = [(j.count.ctypes.data, j.grain, j.times, start, len(j.calls)) for j, start in zip(dispatches, starts)]
        self._dispatches = np.array(rows, DISPATCH)
        sizes = np.bincount([dispatch.phase for dispatch in dispatches]).tolist()
        self._phases = np.zeros(len(sizes), PHASE)
        self._phases["dispatches"] = _starts(self._dispatches, sizes)
        self._phases["count"] = sizes
        upcoming = (0, 0)
        spans = _weight_spans(dispatches)
        for phase in reversed(range(len(sizes))):
            self._phases[["weights", "weight_bytes"]][phase] = upcoming
            upcoming = spans.get(phase, upcoming)
        self._table = self._phases.ctypes.data, len(self._phases)

    def run(self) -> NDArray[np.float32]:
        self._pool.run(*self._table)
        return self._result

    def slices(self, parts: int) -> Generator[None, None, NDArray[np.float32]]:
        """Tiles of a phase are independent and threads keep no state between them, so pausing changes no result."""
        for phase, dispatches in groupby(
            sorted(self.schedule.dispatches, key=lambda dispatch: dispatch.phase), lambda dispatch: dispatch.phase
        ):
            tiles = sum(dispatch.tiles for dispatch in dispatches)
            table = self._phases[phase : phase + 1].copy()
            for first, end in pairwise(sorted({tiles * part // parts for part in range(parts + 1)})):
                table["first"] = first
                table["last"] = tiles - end
                self._pool.run(table.ctypes.data, 1)
                yield
        return self._result


def _weight_spans(dispatches: list[Dispatch]) -> dict[int, tuple[int, int]]:
    """The address and size of the weights of each phase that has some. They were laid out in the order of their use."""
    spans: dict[int, tuple[int, int]] = {}
    for dispatch in dispatches:
        if dispatch.weights is not None:
            address, size = spans.get(dispatch.phase, (dispatch.weights.ctypes.data, 0))
            spans[dispatch.phase] = address, size + dispatch.weights.size
    return spans


def _starts(array: NDArray[np.generic], lengths: list[int]) -> list[int]:
    """The address of each of some consecutive parts of an array."""
    return [array.ctypes.data + int(start) * array.strides[0] for start in np.cumsum([0, *lengths[:-1]])]
