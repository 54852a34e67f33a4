"""Lets an asynchronous caller wait for grammar workers without holding up others, and stop them by leaving."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from typing import TypeVar

from puna import quota

T = TypeVar("T")

_left: ContextVar[threading.Event | None] = ContextVar("left", default=None)


async def in_own_thread(function: Callable[[], T]) -> T:
    """As `asyncio.to_thread`, whose few threads could all be waiting for slow grammars."""
    import asyncio

    left = threading.Event()
    future = Future[T]()

    def run() -> None:
        _left.set(left)
        with quota.current.get().turns or nullcontext():
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), name="puna grammar caller", daemon=True).start()
    try:
        return await asyncio.wrap_future(future)
    finally:
        left.set()


@contextmanager
def waiting_for_worker() -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether the work is no longer wanted. That is so after Ctrl-C, too."""
    left = _left.get()
    over = threading.Event()
    turns = quota.current.get().turns if left else None
    if turns:
        turns.release()
    try:
        yield lambda: over.is_set() or bool(left and left.is_set())
    finally:
        over.set()
        if turns:
            turns.acquire()
