"""Child processes for work on untrusted input, which may crash or run away: both the parent's side and the child's."""

import faulthandler
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

from puna import forks
from puna.errors import ResourceError

_SIGKILL = 9  # the signal module lacks it on Windows


class ChildProcess:
    """A Python subprocess that is driven through its standard input and output. `end` kills and reaps it."""

    def __init__(self, arguments: list[str], task: str) -> None:
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                # Its own process group shields it from Ctrl-C. With a new session instead, Linux would ignore its
                # priority.
                process_group=0,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same for Windows
            )
        except OSError as error:
            raise ResourceError(f"cannot start the process that {task}: {error.strerror or error}") from error
        self._input = cast(IO[bytes], self._process.stdin)
        self.output = cast(IO[bytes], self._process.stdout)
        self.end = forks.finalize(self, _end, self._process, self._input, self.output)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def was_killed(self) -> bool:
        """Whether it has ended by SIGKILL, as when the system is short of memory, and so not by its own fault."""
        return self._process.poll() == -_SIGKILL

    def kill(self) -> None:
        """Kill the process, from any thread. A thread that is reading its output then gets end-of-file."""
        self._process.kill()

    def send(self, data: bytes) -> None:
        with suppress(OSError, ValueError):  # the process has ended, which its output shows too
            self._input.write(data)
            self._input.flush()


def _end(process: "subprocess.Popen[bytes]", *pipes: IO[bytes]) -> None:
    process.kill()
    process.wait()
    for pipe in pipes:
        with suppress(OSError):
            pipe.close()


def limit_own_memory(size: int) -> None:
    if sys.platform == "linux":  # other systems lack this limit or do not enforce it
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # native code aborts when it cannot allocate
        present = resource.getrlimit(resource.RLIMIT_AS)[0]
        if not 0 < present < size:
            resource.setrlimit(resource.RLIMIT_AS, (size, size))


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """End this process if the block takes too long, with a report on its standard output.

    The watchdog needs no GIL, so it also ends one huge operation.
    """
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.stdout)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
