"""Guards against use after a fork, which copies objects but not their threads, and may leave their locks held."""

import os
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from puna.errors import RequestError

T = TypeVar("T")


class Unforked(Generic[T]):
    """A value that only the process which made it may use."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._process = os.getpid()

    @property
    def value(self) -> T:
        if os.getpid() != self._process:
            raise RequestError("a model cannot be used after a fork; load it in the process that uses it")
        return self._value


def finalize(owner: object, function: Callable[..., object], *arguments: object) -> Callable[[], None]:
    """As `weakref.finalize`, but it does nothing in a forked process."""
    process = os.getpid()

    def run() -> None:
        if os.getpid() == process:
            function(*arguments)

    return weakref.finalize(owner, run)
