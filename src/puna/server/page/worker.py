"""The child process that renders Markdown. It runs as a script, and each job is a `Tail`."""

import os
import sys

import msgspec

from puna.server.page.markdown.streaming import render
from puna.server.page.tail import MAX_ANSWER, TOO_LARGE, Tail
from puna.worker_loop import serve

_NICENESS = 10  # low enough to yield to a model, and high enough to get some time while one fills every core


def _lower_priority() -> None:
    if sys.platform == "win32":
        import psutil

        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        os.nice(_NICENESS)


def _answer(job: bytes) -> bytes:
    try:
        answer = msgspec.json.encode(render(msgspec.json.decode(job, type=Tail)))
    except MemoryError:
        return TOO_LARGE
    return answer if len(answer) <= MAX_ANSWER else TOO_LARGE


if __name__ == "__main__":
    _lower_priority()
    serve(lambda settings: _answer)
