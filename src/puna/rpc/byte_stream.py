"""The transport for a pipe or a socket."""

import asyncio
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

import msgspec

from puna.errors import RequestError, ResourceError
from puna.rpc.client import RpcClient
from puna.rpc.encoding import HEADER, decode_client_message, decode_value, decode_worker_message, encode
from puna.rpc.protocol import ClientMessage, Open
from puna.rpc.worker import AsyncHandler, AsyncWorker, OpenCall


class AsyncConnection:
    """A client on the event loop. Its owner runs `listen`, and then closes the client with the cause of the end."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.client = _client(self._write)

    async def listen(self) -> None:
        """Returns when the worker's end closes."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                self.client.receive(decode_worker_message(await self._reader.readexactly(size)))
        self._writer.close()

    def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)


class BlockingConnection:
    """A client that threads may share. It takes over a connected socket."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._writing = threading.Lock()
        self.client = _client(self._write)
        self._listener = threading.Thread(target=self._listen, name="puna rpc", daemon=True)
        self._listener.start()

    def close(self) -> None:
        with suppress(OSError):  # the worker's end has closed already
            self._socket.shutdown(socket.SHUT_RDWR)
        self._listener.join()
        self._socket.close()

    def _listen(self) -> None:
        try:
            with self._socket.makefile("rb") as file:
                _read_messages(file, lambda data: self.client.receive(decode_worker_message(data)))
        finally:
            self.client.close(ResourceError("the connection to the model has closed; try again"))

    def _write(self, data: bytes) -> None:
        with self._writing, suppress(OSError):  # the listener finds the socket closed too, and fails the calls
            self._socket.sendall(data)


def serve(
    reader: BinaryIO, writer: BinaryIO, request_type: Any, handler: AsyncHandler, loop: asyncio.AbstractEventLoop
) -> None:
    """Run a client's calls on `loop`. This thread reads until the stream ends, and then cancels what is still open."""

    async def handle(request: object, call: OpenCall) -> None:
        if isinstance(request, RequestError):
            raise request
        await handler(request, call)

    def write(batch: list[bytes]) -> None:
        with suppress(OSError):  # the client has gone, which the reader finds too
            writer.write(b"".join(batch))
            writer.flush()

    worker = AsyncWorker(handle, loop, write, encode)
    try:
        _read_messages(reader, lambda data: worker.receive(_decoded(data, request_type)))
    finally:
        worker.cancel_all()


def _decoded(data: bytes, request_type: Any) -> ClientMessage:
    """A request that cannot be decoded is replaced by the error, so that only its own call fails."""
    message: ClientMessage = decode_client_message(data)
    if not isinstance(message, Open):
        return message
    try:
        request = decode_value(message.request, request_type)
    except (msgspec.DecodeError, RecursionError) as error:
        request = RequestError(f"the worker cannot read the request: {error}")
    return Open(message.call_id, request, len(message.request))


def _client(write: Callable[[bytes], None]) -> RpcClient:
    def send(message: ClientMessage) -> None:
        try:
            data = encode(message)
        except (OverflowError, RecursionError) as error:
            raise RequestError("the request has an integer of more than 64 bits, or nests too deeply") from error
        write(data)

    return RpcClient(send, decode_value)


def _read_messages(file: BinaryIO, receive: Callable[[bytes], None]) -> None:
    """Until the stream ends, even in the middle of a message. No message is held while the next is awaited."""
    with suppress(EOFError, ConnectionError):
        while True:
            (size,) = HEADER.unpack(_read_exactly(file, HEADER.size))
            receive(_read_exactly(file, size))


def _read_exactly(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise EOFError
    return data
