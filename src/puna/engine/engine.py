"""The thread that owns all of a model's mutable state."""

import queue
import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import NoReturn, Protocol

from puna.engine.file_watch import FileWatch
from puna.engine.jobs import RequestHandle
from puna.engine.jobs.dispatch import make_jobs
from puna.engine.messages import Activity, Event, Generate, Request, ResizeCache
from puna.engine.scheduler import Scheduler
from puna.errors import RequestError
from puna.nn import Task
from puna.text import Tokenizer
from puna.text.grammar.pool import shared_pool
from puna.text.guide import Guide, Guides

_JOBS_A_STEP = 128

Fingerprint = Callable[[bool], str]  # see `PreparedModel.fingerprint`


def refuse_closed(*_: object) -> NoReturn:
    raise RequestError("the model is closed; load it again")


class EngineClient(Protocol):
    """An engine, or several that act as one."""

    @property
    def fingerprint(self) -> Fingerprint: ...

    def submit(self, request: Request, emit: Callable[[Event], None]) -> RequestHandle: ...

    def close(self) -> None: ...


class Engine:
    """Any thread may submit. Events are emitted from the engine's thread, and must be taken without blocking."""

    def __init__(
        self, scheduler: Scheduler, tokenizer: Tokenizer, fingerprint: Fingerprint, files: FileWatch, mapped: bool
    ) -> None:
        """With `mapped`, every step reads the model's files."""
        self._files = files
        self._mapped = mapped
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self.fingerprint = fingerprint
        self._guides = Guides(tokenizer, scheduler.wake.set)
        self._release_workers = shared_pool().hold() if scheduler.runner.model.task is Task.GENERATE else None
        self._inbox: queue.SimpleQueue[tuple[Request, RequestHandle, list[Guide]] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        self._steps = 0
        self._wake = scheduler.wake
        self._thread = threading.Thread(target=self._serve, name="puna engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, emit: Callable[[Event], None]) -> RequestHandle:
        handle = RequestHandle(emit, request.adapter_scales, request.cache_salt, request.group)
        if isinstance(request, Generate) and (request.guidance.grammar or request.guidance.budget):
            work = self._guide, request, handle
            threading.Thread(target=copy_context().run, args=work, name="puna grammar", daemon=True).start()
        else:
            self._enqueue(request, handle, [])
        return handle

    def _guide(self, request: Generate, handle: RequestHandle) -> None:
        """Compiling a grammar must hold up neither the steps of other requests nor the caller's event loop."""
        try:
            guides = self._guides.make(request.guidance, request.options.n, lambda: handle.cancelled or self._closed)
            for choice, tokens in (request.written or {}).items():
                guides[choice].replay(tokens)
            self._enqueue(request, handle, guides)
        except Exception as error:
            handle.emit(error)

    def _enqueue(self, request: Request, handle: RequestHandle, guides: list[Guide]) -> None:
        with self._lock:
            if self._closed:
                refuse_closed()
            self._inbox.put((request, handle, guides))
            self._wake.set()

    def activity(self) -> Activity:
        """It does not wait for the engine's thread, so it also tells when that is stuck."""
        scheduler = self._scheduler
        used = scheduler.kv_cache.used_bytes / max(1, scheduler.kv_cache.full_budget)
        return Activity(not (scheduler.idle and self._inbox.empty()), self._steps, used, scheduler.cache_needs())

    def close(self) -> None:
        """Requests that have not finished end with an error."""
        with self._lock:
            self._closed = True
            self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        if self._release_workers:
            self._release_workers()

    def _serve(self) -> None:
        while self._receive():
            self._steps += 1
            try:
                if self._mapped:
                    self._files.check()
                self._scheduler.step()
            except Exception as error:  # its callers must not wait for ever
                self._scheduler.fail_all(error)
        self._scheduler.fail_all(RequestError("the model was closed before this request finished"))
        del self._scheduler  # it holds the weights and the cache, and the fingerprint holds the file
        self.fingerprint = refuse_closed

    def _receive(self) -> bool:
        """Take in a step's worth of requests, waiting for one if there is nothing to do. False once closed."""
        received = 0
        while self._scheduler.idle or (received < _JOBS_A_STEP and not self._inbox.empty()):
            if (message := self._inbox.get()) is None:
                return False
            request, handle, guides = message
            try:
                received += self._add(request, handle, guides)
            except Exception as error:
                handle.emit(error)
        return True

    def _add(self, request: Request, handle: RequestHandle, guides: list[Guide]) -> int:
        """Returns how many jobs it has."""
        jobs = []
        if isinstance(request, ResizeCache):
            self._scheduler.resize_cache(request.share)
        else:
            jobs = make_jobs(request, handle, self._scheduler.runner, self._tokenizer, guides)
        if any(job.placeholders or job.values for job in jobs):  # their programs are compiled from the files on demand
            self._files.check()
        self._scheduler.add(handle, jobs)
        return len(jobs)
