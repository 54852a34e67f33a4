"""The child's side of `puna.workers`.

Each message is a line of JSON. The first holds the settings and the limits, and each later one is a job. The process
ends when its input does, as when its parent dies.
"""

import faulthandler
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Answerer = Callable[[bytes], bytes]  # from a job's JSON to a JSON object on one line


def serve(prepare: Callable[[dict[str, Any]], Answerer]) -> None:
    """`prepare` gets the settings, and runs under the same limits as a job."""
    faulthandler.enable(sys.stdout)
    settings = json.loads(sys.stdin.buffer.readline())
    _limit_memory(settings["memory"])
    with _deadline(settings["seconds"]):
        answer = prepare(settings)
    for line in sys.stdin.buffer:
        with _deadline(settings["seconds"]):
            reply = answer(line)
        sys.stdout.buffer.write(reply)
        sys.stdout.buffer.write(b"\n")
        sys.stdout.buffer.flush()


def _limit_memory(size: int) -> None:
    if sys.platform == "linux":  # other systems lack this limit or do not enforce it
        import resource

        present = resource.getrlimit(resource.RLIMIT_AS)[0]
        if not 0 < present < size:
            resource.setrlimit(resource.RLIMIT_AS, (size, size))


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """End the process if the block takes too long. This watchdog needs no GIL, so it also ends one huge operation."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.stdout)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
