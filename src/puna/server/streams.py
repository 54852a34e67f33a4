"""Sends a stream's frames. The model never waits for a client, so what a client has not read is held, up to a limit."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Send

from puna.server.errors import BusyError, expected
from puna.server.memory import Lease
from puna.server.messages import Json
from puna.server.wire_formats import WireFormat

Frames = AsyncGenerator[Json, None]

MAX_UNREAD = 4 << 20
PATIENCE = 10  # the seconds for which a client may be that far behind
_LEASE_STEP = 1 << 18
_PARTS_JOINED = 4


def list_response(opening: bytes, parts: list[bytes], closing: bytes) -> Response:
    """JSON from the parts of a list, which may be too long to be joined in one go."""
    pieces = [opening, *[piece for part in parts for piece in (b",", part)][1:], closing]
    if len(parts) <= _PARTS_JOINED:
        return Response(b"".join(pieces), media_type="application/json")

    async def chunks() -> AsyncIterator[bytes]:
        for piece in pieces:
            yield piece
            await asyncio.sleep(0)

    headers = {"Content-Length": str(sum(map(len, pieces)))}
    return StreamingResponse(chunks(), headers=headers, media_type="application/json")


class Stream(StreamingResponse):
    """`release` is called when the last frame is made, however far the client has read."""

    def __init__(self, frames: Frames, wire: WireFormat, release: Callable[[], Awaitable[None]], lease: Lease) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for proxies
        super().__init__(self._chunks(), headers=headers, media_type=wire.media_type)
        self._frames = frames
        self._wire = wire
        self._release = release
        self._lease = lease
        self._leased = 0
        self._unread = bytearray()
        self._ended = False
        self._grown = asyncio.Event()
        self._taken = asyncio.Event()

    async def stream_response(self, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._fill())
            await super().stream_response(send)

    async def _fill(self) -> None:
        try:
            async for frame in self._frames:
                self._unread += self._framed(frame)
                self._grown.set()
                if (size := len(self._unread) // _LEASE_STEP * _LEASE_STEP) != self._leased:
                    await self._lease.hold("unread", 2 * size)  # as much again may be on its way
                    self._leased = size
                if len(self._unread) > MAX_UNREAD:
                    await self._wait_for_client()
            end = self._wire.end
        except Exception as fault:
            end = self._framed(self._wire.error(expected(fault)))
        await self._release()
        self._lease.release(keep=2 * self._leased)
        self._unread += end
        self._ended = True
        self._grown.set()

    def _framed(self, frame: Json) -> bytes:
        return self._wire.frame(frame, msgspec.json.encode(frame))

    async def _wait_for_client(self) -> None:
        self._taken.clear()
        try:
            await asyncio.wait_for(self._taken.wait(), PATIENCE)
        except TimeoutError as error:
            raise BusyError(f"the client fell {MAX_UNREAD >> 20} MiB behind; read the stream as it comes") from error

    async def _chunks(self) -> AsyncIterator[bytes]:
        """Frames that are ready together are written together, since a write costs more than making a frame."""
        while self._unread or not self._ended:
            await self._grown.wait()
            chunk = bytes(self._unread)
            self._unread.clear()
            self._grown.clear()
            self._taken.set()
            yield chunk
