"""The child's side of `puna.workers`.

Each message is a line of JSON. The first holds the settings and the limits, and each later one is a job. The process
ends when its input does, as when its parent dies.
"""

import faulthandler
import json
import sys
from collections.abc import Callable
from typing import Any

from puna.processes import deadline, limit_own_memory

Answerer = Callable[[bytes], bytes]  # from a job's JSON to a JSON object on one line


def serve(prepare: Callable[[dict[str, Any]], Answerer]) -> None:
    """`prepare` gets the settings, and runs under the same limits as a job."""
    faulthandler.enable(sys.stdout)
    settings = json.loads(sys.stdin.buffer.readline())
    limit_own_memory(settings["memory"])
    with deadline(settings["seconds"]):
        answer = prepare(settings)
    for line in sys.stdin.buffer:
        with deadline(settings["seconds"]):
            reply = answer(line)
        sys.stdout.buffer.write(reply)
        sys.stdout.buffer.write(b"\n")
        sys.stdout.buffer.flush()
