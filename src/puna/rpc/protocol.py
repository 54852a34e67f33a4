"""The messages between a client and a worker. Each names the call that it belongs to."""

from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")


class _Message(msgspec.Struct, array_like=True, tag=True):
    call_id: int


class Open(_Message, Generic[T]):
    """Starts a call. A transport that encodes requests fills in their `size` in bytes."""

    request: T
    size: int = 0


class Cancel(_Message):
    """Stops a call. The worker sends nothing more for it, not even `End`."""


class Grant(_Message):
    """Answers `Reserve`. A client that cannot grant the memory cancels the call instead."""

    size: int


class Output(_Message, Generic[T]):
    """One of a call's results."""

    value: T


class Reserve(_Message):
    """Asks that the call may hold so many bytes of memory in all."""

    size: int


class Shrink(_Message):
    """Says that the call now holds only so many bytes."""

    size: int


class End(_Message):
    """The last message of a call."""

    error: Exception | None = None


ClientMessage = Open[Any] | Cancel | Grant
WorkerMessage = Output[Any] | Reserve | Shrink | End
