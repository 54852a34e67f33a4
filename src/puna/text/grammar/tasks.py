"""The parent's view of a grammar worker and of the tasks that it runs. The pool's lock guards all of it."""

import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from puna import quota
from puna.errors import RequestError
from puna.processes import ChildProcess

if TYPE_CHECKING:
    import psutil

MASK_SECONDS = 0.25  # of processor time, after which a task is slow unless it has said to expect more
_LOW_PRIORITY = 10  # about a tenth of a core that the engine wants too
_numbers = count()


class BudgetError(RequestError):
    """A schema or grammar took too much time or memory, or crashed llguidance."""


class Workload:
    """The tasks of one request. They go to its `home`, the worker that has its matchers, for as long as they can.

    `answer` replies to their questions, in a thread of the pool. Equal `key`s mean the same work.
    """

    def __init__(self, key: bytes, answer: Callable[[Any], object], cancelled: Callable[[], bool]) -> None:
        self.number = next(_numbers)
        self.key = key
        self.answer = answer
        self.cancelled = cancelled
        self.home: Worker | None = None
        self.slow = False
        self.served = -1  # counts up with each task that any workload is given a worker for
        self.quota = quota.current.get()
        self.granted = 0  # the bytes that its quota has given for a worker to grow by
        self.vocabulary_bytes = 0  # that a worker needs for it, beyond the grammar's own memory


class Task:
    """A function that a worker calls with the workload's state and the arguments. `notify` says when it is done."""

    def __init__(
        self, workload: Workload, function: Any, *arguments: object, notify: Callable[[], None] | None = None
    ) -> None:
        self.workload = workload
        self.message = workload.number, function, arguments
        self.is_first = workload.home is None
        self.worker: Worker | None = None  # while it is not in the queue
        self.crashes = 0
        self.done = False
        self._outcome: Any = None
        self._notify = notify
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def finish(self, outcome: object) -> None:
        """A task that was moved may finish twice, with the same outcome."""
        if not self.done:
            self._outcome = outcome
            self.done = True
            self._unfinished.release()
            if self._notify:
                self._notify()

    def wait_briefly(self, patience: float) -> None:
        """Wait only while each task of its worker takes less than `patience` seconds."""
        while not self.done and not self.workload.slow and (home := self.workload.home):
            left = home.began + patience - time.monotonic()
            if left <= 0:
                break
            self._unfinished.acquire(timeout=left)

    def result(self) -> Any:
        """Waits for it. Only one thread may."""
        while not self.done:
            self._unfinished.acquire(timeout=1)  # Windows would otherwise not notice Ctrl-C
        if isinstance(self._outcome, Exception):
            raise type(self._outcome)(*self._outcome.args)  # a copy, whose traceback makes no cycle with this task
        return self._outcome


class Worker:
    """The first of `tasks` is running. `began` is when that started, or else when the last one ended."""

    def __init__(self, slow: bool) -> None:
        self.child = ChildProcess(["-c", "from puna.text.grammar.worker import main; main()"], "enforces grammars")
        self.slow = slow
        self.tasks: deque[Task] = deque()
        self.tenants = WeakSet[Workload]()
        self.reader: threading.Thread | None = None
        self.vocabulary_bytes = 0
        self.granted = 0  # the most that any of its workloads has been
        self.stuck = False  # whether others should stop waiting for the running task
        self._process: psutil.Process | None = None  # once it has started
        self._measured_at = 0.0
        self.restart_clock(MASK_SECONDS)

    def start(self, tasks: list[Task]) -> None:
        """It must be idle, so that it reads what it is sent."""
        self.tasks += tasks
        self.restart_clock(MASK_SECONDS)
        tenants = [workload.number for workload in self.tenants]
        self.child.send(pickle.dumps(([task.message for task in tasks], tenants)))

    def restart_clock(self, expected: float) -> None:
        self.began = time.monotonic()
        self.expected = expected
        self.worked_at = self.began  # when it was last seen to use the processor
        self._readings: list[float] = []  # the first and the latest of its processor time

    def attach(self, pid: int) -> None:
        import psutil

        with suppress(psutil.Error):
            self._process = psutil.Process(pid)
        self.restart_clock(MASK_SECONDS)
        if self.slow:
            self.lower_priority()

    def lower_priority(self) -> None:
        import psutil

        self.slow = True
        with suppress(psutil.Error):
            if self._process and sys.platform == "win32":
                self._process.nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
            elif self._process:
                self._process.nice(min(19, self._process.nice() + _LOW_PRIORITY))

    def is_due(self, seconds: float) -> bool:
        """Whether its task has run for that long, or a second has passed. Measuring more often would slow steps."""
        now = time.monotonic()
        return bool(self.tasks and now - self.began > seconds) or now - self._measured_at > 1

    def usage(self) -> tuple[float, int]:
        """The processor seconds since this was first asked about the running task, and the bytes in use."""
        import psutil

        self._measured_at = time.monotonic()
        with suppress(psutil.Error):
            if self._process:
                times = self._process.cpu_times()
                seconds = times.user + times.system
                first, latest = self._readings or [seconds, seconds]
                self._readings = [first, seconds]
                if seconds > latest:
                    self.worked_at = self._measured_at
                return seconds - first, self._process.memory_info().rss
        return 0, 0
