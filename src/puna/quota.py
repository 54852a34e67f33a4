"""What the request that a thread works for may use.

Decoding an image and tokenizing lie many calls below the server that shares out memory, so they find the request's
quota in a context variable, which `asyncio.to_thread` passes on. Outside a server there are no limits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Semaphore


class Quota:
    turns: Semaphore | None = None  # for a thread of its own to work, if the request is of a kind that is much work

    def charge(self, size: int) -> None:
        """Take more bytes, or give some back. Taking may wait, and fails if memory is short or the caller has left."""

    def check_tokens(self, count: int) -> None:
        """Raise `ContextError` if a prompt that has reached this length is not worth tokenizing to its end."""


current = ContextVar("quota", default=Quota())  # noqa: B039


@contextmanager
def borrowed(size: int) -> Iterator[None]:
    """Memory for the length of a block."""
    quota = current.get()
    quota.charge(size)
    try:
        yield
    finally:
        quota.charge(-size)
