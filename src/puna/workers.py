"""Child processes for work on untrusted input, where the time and memory that it takes can be limited."""

import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from puna import forks
from puna.errors import ResourceError

MAX_WORKERS = 4
# Nothing waits behind a job that has taken this long. An ordinary one takes about a millisecond.
SLOW_SECONDS = 0.25
# A process that is stopped cannot keep its own deadlines, of which there is one to prepare and one for the job. It is
# killed after this many times a deadline.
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
        """`task` completes "the process that". Each job has the `seconds`, and each worker the bytes of `memory`."""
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


class _Worker:
    def __init__(self, script: Path, task: str, seconds: float, settings: bytes) -> None:
        self._seconds = seconds
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C in the terminal is not meant for it
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same for Windows
            )
        except OSError as error:
            raise ResourceError(f"cannot start the process that {task}: {error.strerror or error}") from error
        self._input = cast(IO[bytes], self._process.stdin)
        self._output = cast(IO[bytes], self._process.stdout)
        self.end = forks.finalize(self, _end, self._process, self._input, self._output)
        self._send(settings)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        """Any thread may call this. The one that is asking then gets no answer."""
        self._process.kill()

    def ask(self, job: bytes) -> bytes:
        """The first line that the process writes, or nothing if it was ended first."""
        watchdog = threading.Timer(PATIENCE * self._seconds, self.kill)
        watchdog.daemon = True
        reply = b""
        try:
            watchdog.start()
            self._send(job)
            reply = self._output.readline()
        finally:
            watchdog.cancel()
            # Also after an interrupt, or the next job would get this one's answer.
            if not reply.endswith(b"}\n"):
                self.end()
        return reply if reply.endswith(b"\n") else b""

    def _send(self, line: bytes) -> None:
        with suppress(OSError):  # the process has ended, which its output shows too
            self._input.write(line)
            self._input.flush()


def _end(process: "subprocess.Popen[bytes]", *pipes: IO[bytes]) -> None:
    process.kill()
    process.wait()
    for pipe in pipes:
        with suppress(OSError):
            pipe.close()


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps(message, ensure_ascii=False).encode(errors="surrogatepass") + b"\n"
