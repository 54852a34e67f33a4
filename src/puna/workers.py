"""A pool of child processes for work on untrusted input, with limits on time and memory."""

import json
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

from puna.errors import ResourceError
from puna.processes import ChildProcess

MAX_WORKERS = 4
# No job waits behind one that has run this long. An ordinary job takes about a millisecond.
SLOW_SECONDS = 0.25
# A stopped process cannot enforce its own deadlines (one to prepare and one for the job), so the parent kills it after
# this multiple of the deadline.
PATIENCE = 3.0


class OverrunError(Exception):
    """The worker crashed or passed its deadline."""


class WorkerPool:
    """Runs a script that calls `puna.worker_loop.serve`.

    The first worker starts at once. Threads take turns on that one for as long as they are quick. When every busy
    worker is slow, a waiting thread starts another. If the pool is full it preempts the slowest, whose job is then run
    again outside the pool, after the other preempted jobs.
    """

    def __init__(self, script: Path, task: str, seconds: float, memory: int, **settings: Any) -> None:
        """`task` completes "the process that ..." in errors.

        Each job may take `seconds`, and each worker `memory` bytes.
        """
        self._task = task
        first_line = _line(settings | {"seconds": seconds, "memory": memory})
        self._start = partial(_Worker, script, task, seconds, first_line)
        self._changed = threading.Condition()
        self._idle: _Worker | None = self._start()
        self._busy: dict[_Worker, float] = {}  # when each was taken, the earliest first
        self._rerunning = threading.Lock()

    def ask(self, job: dict[str, Any]) -> bytes:
        """The worker's answer, which is a JSON object."""
        line = _line(job)
        worker = self._take()
        try:
            reply = worker.ask(line)
        finally:
            preempted = self._give_back(worker)
        if preempted and not reply:
            reply = self._rerun(line)
        if not reply:
            raise ResourceError(f"the process that {self._task} was killed or stopped; try again")
        if not reply.startswith(b"{"):  # it is faulthandler's report
            raise OverrunError
        return reply

    def close(self) -> None:
        """End the idle worker, after any jobs that are under way."""
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)
            if self._idle:
                self._idle.end()

    def _take(self) -> "_Worker":
        with self._changed:
            while not self._idle and (delay := self._until_all_are_slow()) > 0:
                self._changed.wait(delay)
            if len(self._busy) >= MAX_WORKERS:
                slowest = next(iter(self._busy))
                del self._busy[slowest]
                slowest.kill()
            worker = self._idle if self._idle and self._idle.alive else self._start()
            self._idle = None
            self._busy[worker] = time.monotonic()
            return worker

    def _until_all_are_slow(self) -> float:
        return max(self._busy.values()) + SLOW_SECONDS - time.monotonic() if self._busy else 0

    def _give_back(self, worker: "_Worker") -> bool:
        """Keep at most one idle worker. Returns whether this one was preempted."""
        with self._changed:
            preempted = self._busy.pop(worker, None) is None
            kept = not preempted and not self._idle and worker.alive
            if kept:
                self._idle = worker
            self._changed.notify_all()
        if not kept:
            worker.end()
        return preempted

    def _rerun(self, job: bytes) -> bytes:
        with self._rerunning:
            worker = self._start()
            try:
                return worker.ask(job)
            finally:
                worker.end()


class _Worker(ChildProcess):
    def __init__(self, script: Path, task: str, seconds: float, settings: bytes) -> None:
        super().__init__([str(script)], task)
        self._seconds = seconds
        self.send(settings)

    def ask(self, job: bytes) -> bytes:
        """The first line that the process writes, or nothing if it was ended first."""
        watchdog = threading.Timer(PATIENCE * self._seconds, self.kill)
        watchdog.daemon = True
        reply = b""
        try:
            watchdog.start()
            self.send(job)
            reply = self.output.readline()
        finally:
            watchdog.cancel()
            # End the worker after an interrupt too, or the next job would get this one's answer.
            if not reply.endswith(b"}\n"):
                self.end()
        return reply if reply.endswith(b"\n") else b""


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps(message, ensure_ascii=False).encode(errors="surrogatepass") + b"\n"
