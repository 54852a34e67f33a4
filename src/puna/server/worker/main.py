"""A model's worker process. It takes calls on its standard input, and lives as long as that is open."""

import gc
import logging
import os
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module

from puna.rpc.byte_stream import serve
from puna.rpc.worker import OpenCall, start_loop
from puna.server.errors import expected
from puna.server.messages import AnyCall
from puna.server.worker.call_quota import PartitionedExecutor
from puna.server.worker.service import ModelService

_NEEDED_TO_LOAD = ("puna.api", "puna.backends.cpu", "puna.chat.format", "psutil", "tokenizers")
_PIPE_BYTES = 1 << 20


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("puna").setLevel(logging.INFO)  # which says what a model runs on
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints must not reach the pipe
    _widen_pipes(sys.stdin.fileno(), results.fileno())
    _prewarm()
    loop = start_loop("puna calls")
    loop.set_default_executor(PartitionedExecutor())
    serve(sys.stdin.buffer, results, AnyCall, partial(_handle, ModelService()), loop)
    os._exit(0)  # the server has gone, so nobody waits for the work in hand


def _prewarm() -> None:
    """Import what loading needs before a model is asked for."""
    gc.disable()
    for module in _NEEDED_TO_LOAD:
        import_module(module)
    gc.freeze()
    gc.enable()


async def _handle(service: ModelService, request: AnyCall, call: OpenCall) -> None:
    try:
        await service.handle(request, call)
    except Exception as fault:
        call.end(expected(fault))


def _widen_pipes(*pipes: int) -> None:
    """Each time that a pipe fills, the thread at its end must wait for the interpreter's lock."""
    if sys.platform == "linux":
        import fcntl

        for pipe in pipes:
            with suppress(OSError):  # it is a socket, or the user's pipes are too many
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


if __name__ == "__main__":
    main()
