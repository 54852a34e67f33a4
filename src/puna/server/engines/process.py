"""The server's side of a model's process."""

import asyncio
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from itertools import count
from typing import Self, TypeVar

import msgspec

from puna.errors import PunaError, RequestError, ResourceError
from puna.server.engines.messages import LENGTH, Call, decode_result, encode
from puna.server.errors import EngineError

T = TypeVar("T")

_NO_MORE = msgspec.Raw(msgspec.msgpack.encode(None))


class Process:
    """`ended` is done once the process is gone and every open call has had its error."""

    def __init__(self, child: asyncio.subprocess.Process) -> None:
        assert child.stdin and child.stdout
        self._child, self._input, self._output = child, child.stdin, child.stdout
        self._numbers, self._killed = count(), False
        self._inboxes: dict[int, asyncio.Queue[msgspec.Raw | PunaError]] = {}
        self.ended = asyncio.create_task(self._listen())

    @classmethod
    async def start(cls) -> Self:
        command, pipe = [sys.executable, "-P", "-m", "puna.server.engines.child"], asyncio.subprocess.PIPE
        try:
            # In a session of its own, so that Ctrl-C lets its requests finish.
            return cls(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, start_new_session=True))
        except OSError as error:
            raise ResourceError(f"cannot start a process for the model: {error.strerror or error}") from error

    def kill(self) -> None:
        if not self._killed:  # a second kill would take the dead process's status from asyncio, which then complains
            self._killed = True
            with suppress(ProcessLookupError):
                self._child.kill()

    async def ask(self, call: Call, result: type[T]) -> T:
        async with aclosing(self.stream(call, result)) as results:
            (only,) = [each async for each in results]
        return only

    async def stream(self, call: Call, result: type[T]) -> AsyncGenerator[T, None]:
        """Closing the generator cancels the call."""
        if self.ended.done():
            raise self._death()
        number = next(self._numbers)
        try:
            self._input.write(encode(number, call))
        except (OverflowError, RecursionError) as error:
            raise RequestError("the request has an integer of more than 64 bits, or nests too deeply") from error
        inbox = self._inboxes[number] = asyncio.Queue()
        try:
            while (item := await inbox.get()) != _NO_MORE:
                if isinstance(item, PunaError):
                    raise item
                yield msgspec.msgpack.decode(item, type=result)
        finally:
            if self._inboxes.pop(number, None) and not self._input.is_closing():
                self._input.write(encode(number, None))

    async def _listen(self) -> None:
        with suppress(asyncio.IncompleteReadError):
            while True:
                (length,) = LENGTH.unpack(await self._output.readexactly(LENGTH.size))
                number, body, failure = decode_result(await self._output.readexactly(length))
                take = self._inboxes.pop if body == _NO_MORE else self._inboxes.get
                if inbox := take(number, None):
                    inbox.put_nowait(failure.error() if failure else body)
        self._input.close()
        await self._child.wait()
        for inbox in self._inboxes.values():
            inbox.put_nowait(self._death())

    def _death(self) -> EngineError:
        return EngineError(f"the model's process ended with status {self._child.returncode}; send the request again")


class Spare:
    """A process that is started ahead of need, since importing takes as long as loading a small model."""

    def __init__(self) -> None:
        self._starting: asyncio.Task[Process | None] | None = None

    def start(self) -> None:
        self._starting = self._starting or asyncio.create_task(self._attempt())

    async def take(self) -> Process | None:
        starting, self._starting = self._starting, None
        process = await starting if starting else None
        return process if process and not process.ended.done() else None

    async def _attempt(self) -> Process | None:
        with suppress(ResourceError):  # the request that needs one will meet this again, and report it
            return await Process.start()
        return None
