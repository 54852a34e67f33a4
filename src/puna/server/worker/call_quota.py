"""What each call may use in a model's process: memory, which the server grants, and threads."""

import asyncio
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from puna import quota
from puna.api.history_truncation import far_too_long
from puna.errors import RequestError
from puna.rpc.worker import OpenCall
from puna.server import heap

T = TypeVar("T")

_FREE_BYTES = 1 << 20  # that a call has without asking
_SLACK_BYTES = 4 << 20  # that it may have been granted and not use
_LARGE_BYTES = 1 << 18
_COPIES = 16  # the bytes that a call may take for each byte of its message
_PARTITION_THREADS = 2
_LIGHT_THREADS = 256  # a slow template holds one, and each is started only when all the others are busy
_LEAST_COUNTED = 1 << 18  # tokens of a prompt that are always counted, which takes about a second

_turns = defaultdict[Hashable, threading.Semaphore](lambda: threading.Semaphore(_PARTITION_THREADS))  # by partition


class CallQuota(quota.Quota):
    """Memory beyond a little is reserved from the call's client, which grants it or cancels the call."""

    def __init__(self, call: OpenCall, kind: type, has_images: bool) -> None:
        self.large = call.request_size > _LARGE_BYTES
        self.partition = (kind, self.large, has_images) if self.large or has_images else None
        self.turns = _turns[self.partition] if self.partition else None
        self._call = call
        call.on_grant = self._grant
        self._changed = threading.Condition()
        self._needs_trimming = _COPIES * call.request_size > heap.WORTH_TRIMMING
        self._used = 0
        self._granted = _FREE_BYTES
        self._asked = _FREE_BYTES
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
                    self._call.reserve(self._asked)
                self._changed.wait()
            if self._cancelled:
                raise RequestError("the request was cancelled")

    def _return_unused(self) -> None:
        if self._asked == self._granted > self._used + _SLACK_BYTES:
            self._asked = self._used + _FREE_BYTES
            self._granted = self._asked
            self._call.shrink(self._asked)

    async def acharge(self, size: int) -> None:
        """`charge` for the event loop, which must not wait."""
        with self._changed:
            if self._used + size <= self._granted:
                self._used += size
                return
        await asyncio.to_thread(self.charge, size)

    def _grant(self, size: int) -> None:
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
    """The quota of the call that is being answered."""
    found = quota.current.get()
    assert isinstance(found, CallQuota)
    return found


class PartitionedExecutor(ThreadPoolExecutor):
    """The threads behind `asyncio.to_thread`. Each kind of large call, or call with images, has its own partition.

    A partition has few threads, since each that runs Python makes the engine's thread wait for the GIL.
    """

    def __init__(self) -> None:
        super().__init__(_LIGHT_THREADS, "puna work")
        self._partitions = defaultdict[Hashable, ThreadPoolExecutor](
            partial(ThreadPoolExecutor, _PARTITION_THREADS, "puna work")
        )

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        if partition := current_quota().partition:
            return self._partitions[partition].submit(function, *arguments, **keywords)
        return super().submit(function, *arguments, **keywords)
