"""Work that is too long for one step, such as encoding an image, done in slices between steps."""

import queue
import threading
import time
from collections.abc import Callable, Generator, Hashable
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from puna.backends import Backend, Concurrent, Pausable, Program

T = TypeVar("T")
# It yields None where it can be paused, and a future while it waits for another thread.
Slices = Generator[Future[Any] | None, None, T]

# A slice of attention among this many rows is short. Longer inputs have each phase of their program cut in parts.
_ROWS_IN_A_SLICE = 1024
_TURN_SECONDS = 0.08


class Need(NamedTuple):
    """A task that a job waits for. Jobs with the same `subject` share it, and a `resource` does one at a time."""

    resource: Hashable
    subject: Hashable
    start: Callable[[], Slices[None]]


@dataclass(eq=False)
class _Task:
    subject: Hashable
    slices: Slices[None]
    awaited: Future[Any] | None = None

    @property
    def blocked(self) -> bool:
        return self.awaited is not None and not self.awaited.done()


class Tasks(Generic[T]):
    """The tasks that some jobs wait for. They take turns, and one that nobody waits for any more is dropped."""

    def __init__(self, wake: threading.Event) -> None:
        """`wake` is set when a task that waited for another thread can go on."""
        self._wake = wake
        self._needs: dict[T, Need] = {}
        self._begun: dict[Hashable, _Task] = {}  # by resource
        self._seconds = _TURN_SECONDS

    @property
    def active(self) -> bool:
        return bool(self._needs)

    def holds(self, resource: Hashable) -> bool:
        return resource in self._begun

    def keep_pace(self, step_seconds: float) -> None:
        """A turn is as long as a step, so that tasks get their share of a slow model's time too."""
        self._seconds = max(_TURN_SECONDS, step_seconds)

    def update(self, needs: dict[T, Need]) -> None:
        """`needs` are in the order in which their jobs should be served."""
        self._needs = needs
        wanted = {need[:2] for need in needs.values()}
        for resource, task in list(self._begun.items()):
            if (resource, task.subject) not in wanted:
                self._begun.pop(resource).slices.close()

    def advance(self) -> tuple[list[T], Exception | None] | None:
        """Give the first task that can run a turn. Returns the jobs that wait for it, and the error that ended it."""
        for need in self._needs.values():
            if need.resource not in self._begun:
                self._begun[need.resource] = _Task(need.subject, need.start())
            task = self._begun[need.resource]
            if task.subject == need.subject and not task.blocked:
                jobs = [job for job, other in self._needs.items() if other[:2] == need[:2]]
                try:
                    self._give_turn(need.resource)
                except Exception as error:
                    del self._begun[need.resource]
                    return jobs, error
                return jobs, None
        return None

    def _give_turn(self, resource: Hashable) -> None:
        task = self._begun[resource]
        wake = self._wake
        end = time.perf_counter() + self._seconds
        for awaited in task.slices:
            task.awaited = awaited
            if awaited is not None:
                awaited.add_done_callback(lambda _: wake.set())
                return
            if time.perf_counter() >= end:
                return
        del self._begun[resource]


def run_in_slices(program: Program, rows: int) -> Slices[NDArray[np.float32]]:
    """The same bits as `program.run()`. Until it ends, nothing may change the program's step."""
    if not isinstance(program, Pausable):
        return program.run()
    return (yield from program.slices(max(1, rows**2 // _ROWS_IN_A_SLICE**2)))


def awaiting(future: Future[T]) -> Slices[T]:
    while not future.done():
        yield future
    return future.result()


def compiling(backend: Backend, make: Callable[[], T]) -> Future[T]:
    """Compile a program in another thread, if the back end allows that."""
    future = Future[T]()
    if isinstance(backend, Concurrent):
        # It is no daemon, since a process that exits while LLVM is at work can crash.
        threading.Thread(target=_fulfil, args=(future, make), name="puna compiler", daemon=False).start()
    else:
        _fulfil(future, make)
    return future


def _fulfil(future: Future[T], make: Callable[[], T]) -> None:
    try:
        future.set_result(make())
    except Exception as error:
        future.set_exception(error)


def in_thread(function: Callable[[Callable[..., Any]], T], serve: Callable[..., Slices[Any]]) -> Slices[T]:
    """Run `function(call)` in another thread. Whenever it uses `call`, this one runs `serve` with those arguments."""
    replies = queue.SimpleQueue[Any]()
    result = Future[T]()
    asked = Future[Any]()  # the arguments of its next call, or None when it has ended

    def call(*arguments: Any, **keywords: Any) -> Any:
        asked.set_result((arguments, keywords))
        if (reply := replies.get()) is CancelledError:
            raise CancelledError
        return reply

    def work() -> None:
        _fulfil(result, lambda: function(call))
        if not asked.done():
            asked.set_result(None)

    threading.Thread(target=work, name="puna task", daemon=True).start()
    try:
        while given := (yield from awaiting(asked)):
            reply = yield from serve(*given[0], **given[1])
            asked = Future()
            replies.put(reply)
        return result.result()
    finally:
        replies.put(CancelledError)
