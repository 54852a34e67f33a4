"""A model's process. It takes calls on its standard input, and lives as long as that is open."""

import asyncio
import gc
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import BinaryIO

from puna.server.engines.messages import LENGTH, AnyCall, Failure, decode_call, encode
from puna.server.engines.service import Service
from puna.server.errors import expected

_NEEDED_TO_LOAD = ("puna.api", "puna.backends.cpu", "puna.chat.format", "psutil", "tokenizers")
_MAX_THREADS = 256  # each is started only when all the others are busy


class Child:
    def __init__(self, output: BinaryIO) -> None:
        self._output, self._service = output, Service()
        self._loop = asyncio.new_event_loop()
        # A slow template holds its request's thread, and asyncio's own pool has only a few more threads than cores.
        self._loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._unsent: list[bytes] = []

    def serve(self, calls: BinaryIO) -> None:
        threading.Thread(target=self._loop.run_forever, name="puna calls", daemon=True).start()
        while header := calls.read(LENGTH.size):
            number, call, _ = decode_call(calls.read(*LENGTH.unpack(header)))
            self._loop.call_soon_threadsafe(self._receive, number, call)

    def _receive(self, number: int, call: AnyCall | None) -> None:
        if call is not None:
            self._tasks[number] = self._loop.create_task(self._answer(number, call))
            self._tasks[number].add_done_callback(lambda _: self._tasks.pop(number))
        elif number in self._tasks:
            self._tasks[number].cancel()

    async def _answer(self, number: int, call: AnyCall) -> None:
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


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("puna").setLevel(logging.INFO)  # which says what a model runs on
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints must not reach the pipe
    gc.disable()
    for module in _NEEDED_TO_LOAD:  # while it is a spare
        import_module(module)
    gc.freeze()
    gc.enable()
    Child(results).serve(sys.stdin.buffer)
    os._exit(0)  # the server has gone, so nobody waits for the work in hand
