"""Lets an asynchronous caller wait for grammar workers without blocking others, and cancel their work."""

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
    """Like `asyncio.to_thread`, but in a new thread, since slow grammars could occupy all of that small pool."""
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
    """Yields a function that says whether the work was cancelled, by the caller or by Ctrl-C."""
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
