"""The worker's side of every transport: open calls, cancellation, errors, and the batching of results."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from puna.rpc.protocol import Cancel, ClientMessage, End, Grant, Open, Output, Reserve, Shrink, WorkerMessage


class OpenCall:
    """A call as its handler sees it. Any thread may use it, and it sends nothing once it has ended or been cancelled.

    The handler sets `on_cancel`, and `on_grant` if it reserves memory.
    """

    def __init__(self, call_id: int, request_size: int, post: Callable[[WorkerMessage], None]) -> None:
        self._id = call_id
        self._post = post
        self.request_size = request_size
        self.on_cancel: Callable[[], object] = lambda: None
        self.on_grant: Callable[[int], object] = lambda size: None

    def send(self, result: object) -> None:
        self._post(Output(self._id, result))

    def reserve(self, size: int) -> None:
        self._post(Reserve(self._id, size))

    def shrink(self, size: int) -> None:
        self._post(Shrink(self._id, size))

    def end(self, error: Exception | None = None) -> None:
        self._post(End(self._id, error))


AsyncHandler = Callable[[Any, OpenCall], Awaitable[None]]
Encoder = Callable[[WorkerMessage], Any]


def _unchanged(message: WorkerMessage) -> WorkerMessage:
    return message


class RpcWorker:
    """`start` begins a call without waiting for it. Messages gather in a batch until the transport takes them.

    `wake` is called at the first message of each batch. Messages are encoded as they are sent, so a result that cannot
    be encoded raises in its own handler.
    """

    def __init__(
        self, start: Callable[[Any, OpenCall], None], wake: Callable[[], None], encode: Encoder = _unchanged
    ) -> None:
        self._start = start
        self._wake = wake
        self._encode = encode
        self._calls: dict[int, OpenCall] = {}
        self._batch: list[Any] = []
        self._lock = threading.Lock()

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def receive(self, message: ClientMessage) -> None:
        """A call may have ended while a message for it was on its way."""
        match message:
            case Open():
                self._open(message)
            case Cancel(call_id) if call := self._calls.pop(call_id, None):
                call.on_cancel()
            case Grant(call_id, size) if call := self._calls.get(call_id):
                call.on_grant(size)

    def take_batch(self) -> list[Any]:
        with self._lock:
            batch = self._batch
            self._batch = []
        return batch

    def cancel_all(self) -> None:
        for call_id in list(self._calls):
            self.receive(Cancel(call_id))

    def _open(self, message: Open[Any]) -> None:
        call = self._calls[message.call_id] = OpenCall(message.call_id, message.size, self._post)
        try:
            self._start(message.request, call)
        except Exception as error:
            call.end(error)

    def _post(self, message: WorkerMessage) -> None:
        find = self._calls.pop if isinstance(message, End) else self._calls.get
        if not find(message.call_id, None):
            return
        encoded = self._encode(message)
        with self._lock:
            self._batch.append(encoded)
            is_first = len(self._batch) == 1
        if is_first:
            self._wake()


class AsyncWorker:
    """Runs each call as a task on `loop`. `deliver` gets the messages of each turn of the loop as one batch.

    Any thread may call its methods.
    """

    def __init__(
        self,
        handler: AsyncHandler,
        loop: asyncio.AbstractEventLoop,
        deliver: Callable[[list[Any]], None],
        encode: Encoder = _unchanged,
    ) -> None:
        self._handler = handler
        self._loop = loop
        self._loop_thread: int | None = None
        self._deliver = deliver
        self._worker = RpcWorker(self._start, self._wake, encode)
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds them only weakly

    def receive(self, message: ClientMessage) -> None:
        self._loop.call_soon_threadsafe(self._worker.receive, message)

    def cancel_all(self) -> None:
        self._loop.call_soon_threadsafe(self._worker.cancel_all)

    def _start(self, request: object, call: OpenCall) -> None:
        self._loop_thread = threading.get_ident()
        task = self._loop.create_task(self._run(request, call))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        call.on_cancel = task.cancel

    async def _run(self, request: object, call: OpenCall) -> None:
        try:
            await self._handler(request, call)
        except Exception as error:
            call.end(error)
        else:
            call.end()

    def _wake(self) -> None:
        """The thread-safe form costs a system call, which the loop's own thread can do without."""
        schedule = (
            self._loop.call_soon if threading.get_ident() == self._loop_thread else self._loop.call_soon_threadsafe
        )
        schedule(lambda: self._deliver(self._worker.take_batch()))


def start_loop(name: str) -> asyncio.AbstractEventLoop:
    """A new event loop, which runs on a thread of that name until the process ends."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop
