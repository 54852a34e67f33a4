"""The server's side of a model's process."""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from copy import copy
from itertools import count
from typing import Self, TypeVar

import msgspec

from puna.errors import PunaError, RequestError, ResourceError
from puna.server.errors import InternalError
from puna.server.memory import Lease
from puna.server.messages import LENGTH, Failure, Granted, WorkerCall, decode_result, encode
from puna.server.pool.watchdog import ProcessTree

T = TypeVar("T")

_NO_MORE = msgspec.Raw(msgspec.msgpack.encode(None))
_TURN_SECONDS = 0.01  # for which one caller may take results that have piled up, before others get the event loop


class WorkerProcess:
    """`ended` is done once the process is gone and every open call has had its error."""

    def __init__(self, child: asyncio.subprocess.Process) -> None:
        assert child.stdin and child.stdout
        self._child = child
        self._input = child.stdin
        self._output = child.stdout
        self._numbers = count()
        self.killed = False
        self._cause: PunaError | None = None
        self.tree = ProcessTree(child.pid)
        self._inboxes: dict[int, asyncio.Queue[msgspec.Raw | PunaError | int]] = {}
        self.ended = asyncio.create_task(self._listen())

    @classmethod
    async def start(cls) -> Self:
        command = [sys.executable, "-P", "-m", "puna.server.worker.main"]
        pipe = asyncio.subprocess.PIPE
        try:
            # In a session of its own, so that Ctrl-C lets its requests finish.
            return cls(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, start_new_session=True))
        except OSError as error:
            raise ResourceError(f"cannot start a process for the model: {error.strerror or error}") from error

    @property
    def has_calls(self) -> bool:
        return bool(self._inboxes)

    def kill(self, cause: PunaError | None = None) -> None:
        """Its open calls fail with `cause`."""
        if not self.killed:  # a second kill would take the dead process's status from asyncio, which then complains
            self.killed = True
            self._cause = cause
            with suppress(ProcessLookupError):
                self._child.kill()

    async def ask(self, call: WorkerCall, result: type[T], lease: Lease | None = None) -> T:
        async with aclosing(self.stream(call, result, lease)) as results:
            (only,) = [each async for each in results]
        return only

    async def stream(self, call: WorkerCall, result: type[T], lease: Lease | None = None) -> AsyncGenerator[T, None]:
        """Closing the generator cancels the call. The memory that it asks for comes from `lease`."""
        if self.ended.done():
            raise self._death()
        number = next(self._numbers)
        try:
            self._input.write(encode(number, call))
        except (OverflowError, RecursionError) as error:
            raise RequestError("the request has an integer of more than 64 bits, or nests too deeply") from error
        inbox = self._inboxes[number] = asyncio.Queue()
        try:
            turn_ends = 0.0
            while (item := await inbox.get()) != _NO_MORE:
                if isinstance(item, PunaError):
                    raise item
                if isinstance(item, int):
                    await self._grant(number, item, lease)
                else:
                    yield msgspec.msgpack.decode(item, type=result)
                if not inbox.empty() and time.perf_counter() > turn_ends:  # `get` would let no other task run
                    await asyncio.sleep(0)
                    turn_ends = time.perf_counter() + _TURN_SECONDS
        finally:
            if self._inboxes.pop(number, None):
                self._tell(number, None)

    async def _grant(self, number: int, size: int, lease: Lease | None) -> None:
        """A negative size is one to which the call has shrunk, and needs no answer."""
        if lease:
            await lease.hold("work", abs(size))
        if size > 0:
            self._tell(number, Granted(size=size))

    def _tell(self, number: int, message: WorkerCall | None) -> None:
        if not self._input.is_closing():
            self._input.write(encode(number, message))

    async def _listen(self) -> None:
        with suppress(asyncio.IncompleteReadError):
            while True:
                (length,) = LENGTH.unpack(await self._output.readexactly(LENGTH.size))
                number, body, note = decode_result(await self._output.readexactly(length))
                take = self._inboxes.pop if body == _NO_MORE and not isinstance(note, int) else self._inboxes.get
                if inbox := take(number, None):
                    inbox.put_nowait(note.error() if isinstance(note, Failure) else note or body)
        self._input.close()
        await self._child.wait()
        for inbox in self._inboxes.values():
            inbox.put_nowait(self._death())

    def _death(self) -> PunaError:
        message = f"the model's process ended with status {self._child.returncode}; send the request again"
        return copy(self._cause) if self._cause else InternalError(message)


class PrewarmedWorker:
    """A process that is started ahead of need, since importing takes as long as loading a small model."""

    def __init__(self) -> None:
        self._starting: asyncio.Task[WorkerProcess | None] | None = None

    def start(self) -> None:
        self._starting = self._starting or asyncio.create_task(self._attempt())

    async def take(self) -> WorkerProcess | None:
        starting = self._starting
        self._starting = None
        process = await starting if starting else None
        return process if process and not process.ended.done() else None

    async def _attempt(self) -> WorkerProcess | None:
        with suppress(ResourceError):  # the request that needs one will meet this again, and report it
            return await WorkerProcess.start()
        return None
