"""The client's side of every transport: call ids, open calls, cancellation, and the death of the worker."""

import asyncio
import queue
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import aclosing
from copy import copy
from itertools import count
from typing import Any, TypeVar

from puna.rpc.protocol import Cancel, ClientMessage, End, Grant, Open, Output, Reserve, Shrink, WorkerMessage

T = TypeVar("T")
Listener = Callable[[WorkerMessage], None]
HoldMemory = Callable[[int], Awaitable[None]]  # returns once the call may hold so many bytes, or raises

_TURN_SECONDS = 0.01  # for which one caller may take results that have piled up, before others get the event loop


class RpcClient:
    """A transport supplies `send`, passes on the worker's messages to `receive`, and calls `close` when it is gone.

    Results stay as the transport gave them until their caller, who knows their type, takes them through `decode`.
    """

    def __init__(
        self, send: Callable[[ClientMessage], None], decode: Callable[[Any, Any], Any] = lambda value, kind: value
    ) -> None:
        self._send = send
        self._decode = decode
        self._ids = count()
        self._listeners: dict[int, Listener] = {}
        self._lock = threading.Lock()  # so that no call opens while the client closes, and then waits for ever
        self._close_error: Exception | None = None

    @property
    def has_calls(self) -> bool:
        return bool(self._listeners)

    def open(self, request: object, listener: Listener) -> int:
        """Start a call and return its id. `listener` gets its messages, in the thread that receives them."""
        with self._lock:
            if self._close_error:
                raise copy(self._close_error)
            call_id = next(self._ids)
            self._listeners[call_id] = listener
        try:
            self._send(Open(call_id, request))
        except BaseException:
            self._listeners.pop(call_id, None)
            raise
        return call_id

    def cancel(self, call_id: int) -> None:
        """Does nothing to a call that has ended."""
        if self._listeners.pop(call_id, None):
            self._send(Cancel(call_id))

    def receive(self, message: WorkerMessage) -> None:
        """Messages that were on their way when their call was cancelled are dropped."""
        find = self._listeners.pop if isinstance(message, End) else self._listeners.get
        if listener := find(message.call_id, None):
            listener(message)

    def close(self, error: Exception) -> None:
        """Fail the open calls, and all later ones. Each gets a copy of the error, so that they share no traceback."""
        with self._lock:
            self._close_error = self._close_error or error
        for call_id in list(self._listeners):
            self.receive(End(call_id, copy(self._close_error)))

    def iterate(self, request: object, kind: type[T]) -> Generator[T, None, None]:
        """The results, blocking. Closing the generator cancels the call. It is granted all the memory that it wants."""
        inbox = queue.SimpleQueue[WorkerMessage]()
        call_id = self.open(request, inbox.put)
        try:
            while not _has_ended(message := inbox.get()):
                if isinstance(message, Output):
                    yield self._decode(message.value, kind)
                self._grant(message)
        finally:
            self.cancel(call_id)

    async def stream(self, request: object, kind: type[T], hold: HoldMemory | None = None) -> AsyncGenerator[T, None]:
        """`iterate` for the event loop on which messages are received. The call's memory comes from `hold`."""
        inbox = asyncio.Queue[WorkerMessage]()
        call_id = self.open(request, inbox.put_nowait)
        try:
            turn_ends = 0.0
            while not _has_ended(message := await inbox.get()):
                if isinstance(message, Output):
                    yield self._decode(message.value, kind)
                elif hold and isinstance(message, Reserve | Shrink):
                    await hold(message.size)
                self._grant(message)
                if not inbox.empty() and time.perf_counter() > turn_ends:  # `get` would let no other task run
                    await asyncio.sleep(0)
                    turn_ends = time.perf_counter() + _TURN_SECONDS
        finally:
            self.cancel(call_id)

    async def ask(self, request: object, kind: type[T], hold: HoldMemory | None = None) -> T:
        """`stream` for a call that has exactly one result."""
        async with aclosing(self.stream(request, kind, hold)) as results:
            (only,) = [each async for each in results]
        return only

    def _grant(self, message: WorkerMessage) -> None:
        if isinstance(message, Reserve):
            self._send(Grant(message.call_id, message.size))


def _has_ended(message: WorkerMessage) -> bool:
    """Raises the error with which the call ended, if any."""
    if isinstance(message, End) and message.error:
        raise message.error
    return isinstance(message, End)
