"""The transport for a Ray actor. Ray pickles the messages, and authenticates both ends.

An actor cannot push messages, so the client always has a poll waiting in it.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any

import ray

from puna.rpc.client import RpcClient
from puna.rpc.protocol import Cancel, ClientMessage, WorkerMessage
from puna.rpc.worker import OpenCall, RpcWorker

ACTOR_THREADS = 2  # one waits in `poll` while the other receives

_SECONDS_BETWEEN_BATCHES = 0.05  # each takes about a millisecond of processor time
_POLL_SECONDS = 0.5  # the longest that a poll waits, and so that a cancellation is held back


class ActorWorker:
    """The base of an actor's class. `start` is as for `RpcWorker`."""

    def __init__(self, start: Callable[[Any, OpenCall], None]) -> None:
        self._has_messages = threading.Event()
        self._is_urgent = threading.Event()
        self._worker = RpcWorker(start, self._has_messages.set)

    def receive(self, message: ClientMessage) -> None:
        self._worker.receive(message)

    def poll(self, cancellations: list[Cancel]) -> list[WorkerMessage]:
        """The messages since the last poll."""
        for message in cancellations:
            self._worker.receive(message)
        self._is_urgent.wait(_SECONDS_BETWEEN_BATCHES)
        self._is_urgent.clear()
        self._has_messages.wait(_POLL_SECONDS)
        self._has_messages.clear()
        return self._worker.take_batch()

    def flush(self) -> None:
        """Send the batch without waiting for more."""
        self._is_urgent.set()


class ActorConnection:
    """A client that threads may share. Its owner calls `poll` again and again."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.client = RpcClient(self._send)
        self._cancellations = queue.SimpleQueue[Cancel]()
        self._unconfirmed = queue.SimpleQueue[Any]()  # Ray's references to the other messages that were sent

    def poll(self) -> None:
        """Receive one batch. Raises Ray's error if the actor has been lost."""
        cancellations = _drained(self._cancellations)
        # The actor's threads keep no order, so a cancellation goes only once its call is known to have opened.
        ray.get(_drained(self._unconfirmed))
        for message in ray.get(self.actor.poll.remote(cancellations)):
            self.client.receive(message)

    def close(self, error: Exception) -> None:
        """End the actor, and fail the open calls."""
        ray.kill(self.actor)
        self.client.close(error)

    def _send(self, message: ClientMessage) -> None:
        if isinstance(message, Cancel):
            self._cancellations.put(message)
        else:
            self._unconfirmed.put(self.actor.receive.remote(message))


def _drained(items: queue.SimpleQueue[Any]) -> list[Any]:
    return [items.get() for _ in range(items.qsize())]
