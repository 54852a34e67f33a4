"""What each call may use in a model's process: memory, which the server grants, and threads."""

import asyncio
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from puna import quota
from puna.api.history_truncation import far_too_long
from puna.errors import RequestError
from puna.server import heap

T = TypeVar("T")

_FREE_BYTES = 1 << 20  # that a call has without asking
_SLACK_BYTES = 4 << 20  # that it may have been granted and not use
_LARGE_BYTES = 1 << 18
_COPIES = 16  # the bytes that a call may take for each byte of its message
_LANE_THREADS = 2
_LIGHT_THREADS = 256  # a slow template holds one, and each is started only when all the others are busy
_LEAST_COUNTED = 1 << 18  # tokens of a prompt that are always counted, which takes about a second

_turns = defaultdict[Hashable, threading.Semaphore](lambda: threading.Semaphore(_LANE_THREADS))  # by lane


class CallQuota(quota.Quota):
    """`ask` tells the server how much the call wants in all. The server then grants that, or cancels the call.

    A negative size says that the call now holds only so much.
    """

    def __init__(self, ask: Callable[[int], None], size: int, kind: type, images: bool) -> None:
        self.large = size > _LARGE_BYTES
        self.lane = (kind, self.large, images) if self.large or images else None
        self.turns = _turns[self.lane] if self.lane else None
        self._ask = ask
        self._changed = threading.Condition()
        self._needs_trimming = _COPIES * size > heap.WORTH_TRIMMING
        self._used = 0
        self._granted = self._asked = _FREE_BYTES
        self._cancelled = False
        self._context = sys.maxsize

    def charge(self, size: int) -> None:
        with self._changed:
            self._used += size
            if size < 0:
                self._return_unused()
                return
            while self._used > self._granted and not self._cancelled:
                if self._asked == self._granted:
                    self._asked = self._used + _FREE_BYTES
                    self._ask(self._asked)
                self._changed.wait()
            if self._cancelled:
                raise RequestError("the request was cancelled")

    def _return_unused(self) -> None:
        if self._asked == self._granted > self._used + _SLACK_BYTES:
            self._granted = self._asked = self._used + _FREE_BYTES
            self._ask(-self._asked)

    async def acharge(self, size: int) -> None:
        """`charge` for the event loop, which must not wait."""
        with self._changed:
            if self._used + size <= self._granted:
                self._used += size
                return
        await asyncio.to_thread(self.charge, size)

    def grant(self, size: int) -> None:
        with self._changed:
            self._granted = size
            self._needs_trimming |= size > heap.WORTH_TRIMMING
            self._changed.notify_all()

    def close(self) -> None:
        """Work on a thread cannot be interrupted, so it ends at its next charge."""
        if self._needs_trimming:
            heap.trim_soon()
        with self._changed:
            self._cancelled = True
            self._changed.notify_all()

    def limit_prompts(self, context: int) -> None:
        self._context = context

    def check_tokens(self, count: int) -> None:
        if count > max(_LEAST_COUNTED, 2 * self._context):
            raise far_too_long(count, self._context)


def current_quota() -> CallQuota:
    """That of the call which is being answered."""
    found = quota.current.get()
    assert isinstance(found, CallQuota)
    return found


class PartitionedExecutor(ThreadPoolExecutor):
    """The threads behind `asyncio.to_thread`. Each kind of large call, or call with images, has a lane of its own.

    A lane has few threads, since each that runs Python makes the engine's thread wait for the interpreter's lock.
    """

    def __init__(self) -> None:
        super().__init__(_LIGHT_THREADS, "puna work")
        self._lanes = defaultdict[Hashable, ThreadPoolExecutor](lambda: ThreadPoolExecutor(_LANE_THREADS, "puna work"))

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        if lane := current_quota().lane:
            return self._lanes[lane].submit(function, *arguments, **keywords)
        return super().submit(function, *arguments, **keywords)
