"""A model's worker process, as the server sees it."""

import asyncio
import sys
from contextlib import suppress
from typing import Self

from puna.errors import PunaError, ResourceError
from puna.rpc.byte_stream import AsyncConnection
from puna.server.errors import InternalError
from puna.server.pool.watchdog import ProcessTree


class WorkerProcess:
    """`client` makes calls over its pipes. `ended` is done once it is gone and every open call has had its error."""

    def __init__(self, child: asyncio.subprocess.Process) -> None:
        assert child.stdin and child.stdout
        self._child = child
        self._connection = AsyncConnection(child.stdout, child.stdin)
        self._cause: PunaError | None = None
        self.client = self._connection.client
        self.killed = False
        self.tree = ProcessTree(child.pid)
        self.ended = asyncio.create_task(self._run())

    @classmethod
    async def start(cls) -> Self:
        command = [sys.executable, "-P", "-m", "puna.server.worker.main"]
        pipe = asyncio.subprocess.PIPE
        try:
            # In a session of its own, so that Ctrl-C lets its requests finish.
            return cls(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, start_new_session=True))
        except OSError as error:
            raise ResourceError(f"cannot start a process for the model: {error.strerror or error}") from error

    def kill(self, cause: PunaError | None = None) -> None:
        """Its open calls fail with `cause`."""
        if not self.killed:  # a second kill would take the dead process's status from asyncio, which then complains
            self.killed = True
            self._cause = cause
            with suppress(ProcessLookupError):
                self._child.kill()

    async def _run(self) -> None:
        await self._connection.listen()
        status = await self._child.wait()
        message = f"the model's process ended with status {status}; send the request again"
        self.client.close(self._cause or InternalError(message))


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
