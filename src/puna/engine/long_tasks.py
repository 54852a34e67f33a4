"""Work that is too long for one step, such as encoding an image or copying a saved state.

Each task is a generator, which the scheduler advances for a time slice before each step, so that streams keep flowing.
"""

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
Resumable = Generator[Future[Any] | None, None, T]

# A slice of attention among this many rows is short. Longer inputs have each phase of their program cut in parts.
_ROWS_IN_A_SLICE = 1024
_TURN_SECONDS = 0.08


class LongTask(NamedTuple):
    """What a job waits for. Jobs that name the same `subject` share one task, and a `resource` runs one at a time."""

    resource: Hashable
    subject: Hashable
    start: Callable[[], Resumable[None]]


@dataclass(eq=False)
class _Started:
    subject: Hashable
    generator: Resumable[None]
    awaited: Future[Any] | None = None

    @property
    def blocked(self) -> bool:
        return self.awaited is not None and not self.awaited.done()


class LongTaskQueue(Generic[T]):
    """The tasks that some jobs wait for. They take turns, and one that nobody waits for any more is dropped."""

    def __init__(self, wake: threading.Event) -> None:
        """`wake` is set when a task that waited for another thread can go on."""
        self._wake = wake
        self._wanted: dict[T, LongTask] = {}
        self._started: dict[Hashable, _Started] = {}  # by resource
        self._seconds = _TURN_SECONDS

    @property
    def active(self) -> bool:
        return bool(self._wanted)

    def keep_pace(self, step_seconds: float) -> None:
        """A turn is as long as a step, so that tasks get their share of a slow model's time too."""
        self._seconds = max(_TURN_SECONDS, step_seconds)

    def update(self, wanted: dict[T, LongTask]) -> None:
        """The jobs are in the order in which they should be served."""
        self._wanted = wanted
        kept = {(task.resource, task.subject) for task in wanted.values()}
        for resource, task in list(self._started.items()):
            if (resource, task.subject) not in kept:
                self._started.pop(resource).generator.close()

    def advance(self) -> tuple[list[T], Exception | None] | None:
        """Give the first task that can run a turn. Returns the jobs that wait for it, and the error that ended it."""
        for wanted in self._wanted.values():
            if wanted.resource not in self._started:
                self._started[wanted.resource] = _Started(wanted.subject, wanted.start())
            task = self._started[wanted.resource]
            if task.subject == wanted.subject and not task.blocked:
                jobs = [job for job, other in self._wanted.items() if other[:2] == wanted[:2]]
                try:
                    self._give_turn(wanted.resource)
                except Exception as error:
                    del self._started[wanted.resource]
                    return jobs, error
                return jobs, None
        return None

    def _give_turn(self, resource: Hashable) -> None:
        task = self._started[resource]
        wake = self._wake
        end = time.perf_counter() + self._seconds
        for awaited in task.generator:
            task.awaited = awaited
            if awaited is not None:
                awaited.add_done_callback(lambda _: wake.set())
                return
            if time.perf_counter() >= end:
                return
        del self._started[resource]


def run_in_slices(program: Program, rows: int) -> Resumable[NDArray[np.float32]]:
    """The same bits as `program.run()`. Until it ends, nothing may change the program's step."""
    if not isinstance(program, Pausable):
        return program.run()
    return (yield from program.slices(max(1, rows**2 // _ROWS_IN_A_SLICE**2)))


def awaiting(future: Future[T]) -> Resumable[T]:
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


def in_thread(function: Callable[[Callable[..., Any]], T], serve: Callable[..., Resumable[Any]]) -> Resumable[T]:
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
