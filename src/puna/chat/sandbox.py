"""Renders a template in a child process, since Jinja's own sandbox limits neither time nor memory."""

import json
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from puna import forks
from puna.errors import ModelFileError, RequestError, ResourceError

MAX_SECONDS = 10.0
MAX_MEMORY = 1 << 30
# A template may write this many characters of its own, and this many for each that it is given.
MAX_OWN_TEXT = 1 << 20
MAX_GROWTH = 8

_REMEDY = "give the model another chat template"


class Sandbox:
    """Starts its process at once without waiting for it, and again whenever it has ended. Threads take turns."""

    def __init__(self, source: str) -> None:
        self._settings = _line({"source": source, "seconds": MAX_SECONDS, "memory": MAX_MEMORY})
        self._lock = threading.Lock()
        self._child = _Child(self._settings)

    def render(self, variables: dict[str, Any], stand_ins: str, size: int) -> str:
        """The template's text, for variables of `size` characters. JSON encoding leaves the stand-ins as they are."""
        job = _line({"variables": variables, "stand_ins": stand_ins, "max_length": MAX_OWN_TEXT + MAX_GROWTH * size})
        with self._lock:
            if self._child.process.poll() is not None:
                self._child.end()
                self._child = _Child(self._settings)
            reply = self._child.ask(job)
        if not reply:
            raise ModelFileError(f"the chat template crashed or ran for more than {MAX_SECONDS:g} seconds; {_REMEDY}")
        answer: dict[str, str] = json.loads(reply)
        if answer.get("failure") == "request":
            raise RequestError(f"the chat template {answer['message']}")
        if "failure" in answer:
            raise ModelFileError(f"the chat template {answer['message']}; {_REMEDY}")
        return answer["text"]

    def close(self) -> None:
        with self._lock:
            self._child.end()


class _Child:
    def __init__(self, settings: bytes) -> None:
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C in the terminal is not meant for it
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same for Windows
            )
        except OSError as error:
            raise ResourceError(f"cannot start a process for the chat template: {error.strerror or error}") from error
        self._input, self._output = cast(IO[bytes], self.process.stdin), cast(IO[bytes], self.process.stdout)
        self.end = forks.finalize(self, _end, self.process, self._input, self._output)
        self._send(settings)

    def ask(self, job: bytes) -> bytes:
        """The answer to a job, or nothing if the process ended first."""
        reply = b""
        try:
            self._send(job)
            reply = self._output.readline()
        finally:
            # Also after an interrupt, or the next job would get this one's answer.
            if not reply.endswith(b"\n"):
                reply = b""
                self.end()
        return reply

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
