"""A model's process. It takes calls on its standard input, and lives as long as that is open."""

import asyncio
import gc
import logging
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import BinaryIO

from puna import quota
from puna.server.errors import expected
from puna.server.messages import LENGTH, AnyCall, Failure, Granted, decode_call, encode
from puna.server.worker.call_quota import CallQuota, PartitionedExecutor
from puna.server.worker.service import ModelService, brings_images

_NEEDED_TO_LOAD = ("puna.api", "puna.backends.cpu", "puna.chat.format", "psutil", "tokenizers")
_PIPE_BYTES = 1 << 20


class Child:
    def __init__(self, output: BinaryIO) -> None:
        self._output = output
        self._service = ModelService()
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(PartitionedExecutor())
        self._open: dict[int, tuple[asyncio.Task[None], CallQuota]] = {}
        self._unsent: list[bytes] = []

    def serve(self, calls: BinaryIO) -> None:
        threading.Thread(target=self._loop.run_forever, name="puna calls", daemon=True).start()
        while header := calls.read(LENGTH.size):
            (size,) = LENGTH.unpack(header)
            self._loop.call_soon_threadsafe(self._receive, *decode_call(calls.read(size))[:2], size)

    def _receive(self, number: int, call: AnyCall | None, size: int) -> None:
        if call is not None and not isinstance(call, Granted):
            self._begin(number, call, size)
        elif number in self._open:
            task, own = self._open[number]
            if call:
                own.grant(call.size)
            else:
                task.cancel()

    def _begin(self, number: int, call: AnyCall, size: int) -> None:
        own = CallQuota(partial(self._ask_for_memory, number), size, type(call), brings_images(call))
        task = self._loop.create_task(self._answer(number, call, own))
        self._open[number] = (task, own)
        task.add_done_callback(lambda _: self._open.pop(number)[1].close())

    def _ask_for_memory(self, number: int, size: int) -> None:
        self._loop.call_soon_threadsafe(self._send, encode(number, None, size))

    async def _answer(self, number: int, call: AnyCall, own: CallQuota) -> None:
        quota.current.set(own)
        failure = None
        try:
            await self._service.answer(call, lambda result: self._send(encode(number, result)))
        except Exception as fault:
            failure = Failure.of(expected(fault))
        self._send(encode(number, None, failure))

    def _send(self, message: bytes) -> None:
        """All that one turn of the loop gives is written at once."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)

    def _flush(self) -> None:
        self._output.write(b"".join(self._unsent))
        self._output.flush()
        self._unsent.clear()


def _widen_pipes(*pipes: int) -> None:
    """Each time that a pipe fills, the thread at its end must wait for the interpreter's lock."""
    if sys.platform == "linux":
        import fcntl

        for pipe in pipes:
            with suppress(OSError):  # it is a socket, or the user's pipes are too many
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("puna").setLevel(logging.INFO)  # which says what a model runs on
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints must not reach the pipe
    _widen_pipes(sys.stdin.fileno(), results.fileno())
    gc.disable()
    for module in _NEEDED_TO_LOAD:  # while it is a spare
        import_module(module)
    gc.freeze()
    gc.enable()
    Child(results).serve(sys.stdin.buffer)
    os._exit(0)  # the server has gone, so nobody waits for the work in hand
