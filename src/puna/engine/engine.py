"""The thread that owns all of a model's mutable state."""

import queue
import secrets
import threading
from collections.abc import Callable
from contextvars import copy_context
from itertools import repeat
from typing import NoReturn, Protocol

from puna.engine.diffusion import Denoising
from puna.engine.file_watch import FileWatch
from puna.engine.jobs import Encoding, Generation, Job, Reading, RequestHandle, Restoring, Saving, Scoring
from puna.engine.messages import (
    Activity,
    Encode,
    Event,
    Generate,
    Read,
    Request,
    ResizeCache,
    Restore,
    Save,
    Score,
    TokenizedPrompt,
)
from puna.engine.sampler import Tables
from puna.engine.scheduler import Scheduler
from puna.errors import RequestError, UnsupportedError
from puna.nn import Task
from puna.text import Tokenizer
from puna.text.grammar.pool import shared_pool
from puna.text.guide import Guide, Guides

_JOBS_A_STEP = 128


def refuse_closed() -> NoReturn:
    raise RequestError("the model is closed; load it again")


class EngineClient(Protocol):
    """An engine, or several that act as one."""

    @property
    def fingerprint(self) -> Callable[[], str]: ...

    def submit(self, request: Request, emit: Callable[[Event], None]) -> RequestHandle: ...

    def close(self) -> None: ...


class Engine:
    """Any thread may submit. Events are emitted from the engine's thread, and must be taken without blocking."""

    def __init__(
        self, scheduler: Scheduler, tokenizer: Tokenizer, fingerprint: Callable[[], str], files: FileWatch, mapped: bool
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
        used = scheduler.store.used_bytes / max(1, scheduler.store.full_budget)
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
                jobs = self._jobs(request, handle, guides)
                if any(
                    job.placeholders or job.values for job in jobs
                ):  # their programs are made from the files on demand
                    self._files.check()
                self._scheduler.add(handle, jobs)
                received += len(jobs)
            except Exception as error:
                handle.emit(error)
        return True

    def _jobs(self, request: Request, handle: RequestHandle, guides: list[Guide]) -> list[Job]:
        runner = self._scheduler.runner
        match request:
            case Generate(options=options):
                seed = secrets.randbits(64) if options.seed is None else options.seed
                choices = range(options.n) if request.written is None else request.written
                tables = Tables.of(options, self._tokenizer)
                if runner.model.diffusion:
                    if guides:
                        raise RequestError("a diffusion model cannot be held to a grammar; leave out what asks for one")
                    return [Denoising(handle, request, tables, seed, i, self._tokenizer, runner) for i in choices]
                return [
                    Generation(
                        handle, request, tables, seed, i, self._tokenizer, runner.context, guides[i] if guides else None
                    )
                    for i in choices
                ]
            case Score(text) if runner.model.diffusion:
                return [Encoding(handle, 0, TokenizedPrompt([], text.tokens), None, "none")]
            case Score():
                return [Scoring(handle, request)]
            case Read(text) if text.tokens and not runner.model.decoder:
                raise UnsupportedError("hidden states cannot be read from a model in stages; load it without them")
            case Read(text, numbers):
                assert runner.model.unfused
                job = Reading(handle, Score(text)) if text.tokens else Encoding(handle, 0, text, None, "none")
                job.values = runner.model.unfused.numbered(numbers)
                return [job]
            case Encode(texts, pooling, segments, placeholders):
                return [
                    Encoding(handle, i, TokenizedPrompt([], ids, placeholders=own), kinds, pooling)
                    for i, (ids, kinds, own) in enumerate(
                        zip(texts, segments or repeat(None), placeholders or repeat(()))
                    )
                ]
            case ResizeCache(share):
                self._scheduler.resize_cache(share)
                return []
            case Save(text):
                return [Saving(handle, text)]
            case Restore():
                return [Restoring(handle, request)]
