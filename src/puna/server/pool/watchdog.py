"""Tells a hung process from a slow one, and measures what a process and its workers use.

Time is counted in checks, about one a second, and not by a clock. So the hours of a suspended laptop count as one.
"""

import math
import sys
from collections import Counter, deque
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from puna.server.messages import ModelInfo, WorkerStatus

if TYPE_CHECKING:
    import psutil

HUNG_CHECKS = 20

_LEAST_WORK = 0.1  # the seconds of work in so many checks that show a process to be alive
_READ_BYTES_A_SECOND = 10 << 20  # reading this much from a disk, as when swapping, counts as a second of work
_STEP_CHECKS = 120  # that any step may take, and one more for each `_STEP_BYTES` of the model
_STEP_BYTES = 1 << 20
_CHECKS_BETWEEN_SCANS = 4  # finding a process's children means reading every process's entry


class ProcessStats(NamedTuple):
    work: float = 0  # in seconds
    private: int = 0  # bytes
    shared: int = 0  # bytes of files, which other processes may have too


class Watchdog:
    """A process is hung if it finishes no step and does no work, or if one step takes hundreds of times too long."""

    def __init__(self) -> None:
        self._stalled = 0  # checks since the last sign of progress
        self._steps = -1
        self._overhead = 0.0
        self._work = deque[float](maxlen=HUNG_CHECKS + 1)
        self._longest = math.inf  # loading may take any time
        self._may_sleep = False
        self.idle_checks = 0  # how long it has been without progress and without work

    def set_limits(self, info: ModelInfo) -> None:
        self._longest = _STEP_CHECKS + (info.size + info.on_gpus) // _STEP_BYTES
        self._may_sleep = info.mapped or info.on_gpus > 0  # its steps wait for a disk or a GPU

    def check(self, status: WorkerStatus | None, work: float) -> None:
        """`status` is the answer that has come since the last check, if any, and `work` all that it has ever done."""
        self._stalled += 1
        if status:
            if not status.busy or status.steps != self._steps:
                self._stalled = 0
                self._work.clear()
            self._steps = status.steps
            self._overhead = status.overhead
        self._work.append(work - self._overhead)
        works = max(self._work) - min(self._work) >= _LEAST_WORK or (status and self._may_sleep)
        self.idle_checks = 0 if works else len(self._work) - 1

    @property
    def hung(self) -> bool:
        return self.idle_checks >= HUNG_CHECKS or self._stalled > self._longest


class ProcessTree:
    """A process and, unless it is `alone`, the template and grammar workers that it has started."""

    def __init__(self, pid: int, alone: bool = False) -> None:
        self._pid = pid
        self._alone = alone
        self._members: list[psutil.Process] = []
        self._samples = 0
        self._stopped = Counter[int]()

    def sample(self) -> ProcessStats:
        """This reads from the system, so it belongs on a thread."""
        import psutil

        if self._samples % _CHECKS_BETWEEN_SCANS == 0:
            with suppress(psutil.Error):
                root = psutil.Process(self._pid)
                self._members = [root] if self._alone else [root, *root.children(recursive=True)]
        self._samples += 1
        samples = [ProcessStats()]
        for process in self._members:
            with suppress(psutil.Error), process.oneshot():
                samples.append(_sample(process))
                self._end_if_stopped(process)
        work, private, shared = zip(*samples)
        return ProcessStats(sum(work), sum(private), max(shared))

    def _end_if_stopped(self, process: "psutil.Process") -> None:
        """A stopped worker cannot keep its own deadline. The model's process starts another."""
        stopped = process.pid != self._pid and process.status() == "stopped"
        self._stopped[process.pid] = self._stopped[process.pid] + 1 if stopped else 0
        if self._stopped[process.pid] >= HUNG_CHECKS:
            process.kill()


def _sample(process: "psutil.Process") -> ProcessStats:
    times = process.cpu_times()
    memory = process.memory_info()
    work = times.user + times.system
    shared = 0
    if sys.platform == "linux":
        shared = memory.shared
        with suppress(AttributeError):  # the kernel was built without these counters
            work += process.io_counters().read_bytes / _READ_BYTES_A_SECOND
    return ProcessStats(work, memory.rss - shared, shared)
