"""The Ray actor that holds one copy of a model, whole or through stages. Prompts reach it as tokens."""

import queue
import threading
from functools import partial

from ray.exceptions import RayError

from puna.cluster.nodes import Placement
from puna.cluster.pipeline import Pipeline
from puna.cluster.stage_split import Preparing, check_context
from puna.engine.engine import Engine
from puna.engine.jobs import RequestHandle
from puna.engine.loading import load_scheduler, start
from puna.engine.messages import Event, Request
from puna.results import Piece
from puna.text import Tokenizer

_SECONDS_BETWEEN_DELIVERIES = 0.05  # each takes about a millisecond of processor time
_SECONDS_OF_SILENCE = 0.5  # after which it asks what has been cancelled


class Replica:
    """`take` is always being called, and waits in one thread while another takes requests."""

    _engine: Engine  # once loaded

    def __init__(self) -> None:
        self._pipeline: Pipeline | None = None
        self._handles: dict[int, RequestHandle] = {}
        self._events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
        self._urgent = threading.Event()
        self._lock = threading.Lock()

    def load(self, preparing: Preparing, seats: list[Placement]) -> None:
        preparing = partial(preparing, threads=seats[0].threads, memory=sum(seat.memory for seat in seats))
        prepared = preparing()
        if len(seats) > 1:
            self._pipeline = Pipeline(preparing, seats, prepared.settings.speculate)
        else:
            check_context(prepared.plan)
        scheduler = self._pipeline.scheduler if self._pipeline else load_scheduler(prepared)
        self._engine = start(prepared, scheduler, Tokenizer(prepared.file.metadata))

    def submit(self, number: int, request: Request) -> None:
        with self._lock:  # so that its last event finds its ticket
            self._handles[number] = self._engine.submit(request, partial(self._emit, number))

    def take(self, cancelled: list[int]) -> list[tuple[int, Event]]:
        """The events since the last call. Raises Ray's error if a stage has been lost."""
        for handle in self._pop(cancelled):
            handle.cancelled = True
        self._urgent.wait(_SECONDS_BETWEEN_DELIVERIES)
        self._urgent.clear()
        try:
            events = [self._events.get(timeout=_SECONDS_OF_SILENCE)]
        except queue.Empty:
            if self._pipeline and not self._handles:
                self._pipeline.check()
            return []
        events += [self._events.get() for _ in range(self._events.qsize())]
        for _, event in events:
            if isinstance(event, RayError):
                raise event
        self._pop([number for number, event in events if event is None or isinstance(event, Exception)])
        return events

    def _emit(self, number: int, event: Event) -> None:
        self._events.put((number, event))
        if not isinstance(event, Piece) or event.prompt:
            self._urgent.set()

    def _pop(self, numbers: list[int]) -> list[RequestHandle]:
        with self._lock:
            return [self._handles.pop(number) for number in numbers if number in self._handles]
