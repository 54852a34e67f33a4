"""The resource limits of the request that the current thread is working for.

Image decoding and tokenizing run far below the server, which shares out memory, so they find the request's quota in a
context variable. `asyncio.to_thread` passes it on. Outside a server there are no limits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Semaphore


class Quota:
    turns: Semaphore | None = None  # limits how many threads work at once for expensive kinds of request

    def charge(self, size: int) -> None:
        """Charge bytes to the request, or refund them if negative.

        Charging may wait, and fails if memory is short or the client has disconnected.
        """

    def check_tokens(self, count: int) -> None:
        """Raise `ContextError` if a prompt that has reached this length is not worth tokenizing to its end."""


current = ContextVar("quota", default=Quota())  # noqa: B039


@contextmanager
def borrowed(size: int) -> Iterator[None]:
    """Charge `size` bytes for the duration of a `with` block."""
    quota = current.get()
    quota.charge(size)
    try:
        yield
    finally:
        quota.charge(-size)
