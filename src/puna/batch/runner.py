"""Answers requests with the server's own application, which is called directly and listens nowhere."""

import asyncio
import math
from collections.abc import AsyncIterator, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, as_completed, wait
from contextlib import asynccontextmanager
from urllib.parse import unquote

import httpx2

from puna.batch import results
from puna.batch.requests import Request
from puna.batch.results import Result
from puna.rpc.worker import start_loop
from puna.server.app import application
from puna.server.catalog import Catalog
from puna.server.errors import log
from puna.server.guards import Guards
from puna.server.messages import Json
from puna.server.pool.loaded_model import LoadPreferences
from puna.server.pool.model_pool import ModelPool
from puna.server.request_context import Server
from puna.store import StoredModel

MAX_IN_FLIGHT = 128  # requests for each replica: twice what one step holds, so that a full step always waits
_TRIES_ALONE = 2  # the process may also end for a reason of its own, such as a lack of memory


class _OneModel(Catalog):
    def __init__(self, model: StoredModel) -> None:
        super().__init__([])
        self._model = model

    def find(self, name: str) -> StoredModel:
        return self._model


class _ReadWriteLock:
    """Many requests may hold it together, or one alone."""

    def __init__(self) -> None:
        self._alone = asyncio.Lock()  # it is fair, and the others only pass through it
        self._together = 0
        self._idle = asyncio.Event()

    @asynccontextmanager
    async def together(self) -> AsyncIterator[None]:
        async with self._alone:
            self._together += 1
        try:
            yield
        finally:
            self._together -= 1
            self._idle.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._alone:
            while self._together:
                self._idle.clear()
                await self._idle.wait()
            yield


class BatchRunner:
    """Threads may share it. `settings` are keywords of `puna.load`."""

    def __init__(self, model: StoredModel, settings: Json) -> None:
        self._model = model
        self._max_in_flight = MAX_IN_FLIGHT * settings.get("replicas", 1)
        self._pool = ModelPool(settings, {}, math.inf)
        self._unused = set[str]()
        server = Server(_OneModel(model), self._pool, Guards(), max_requests=2 * self._max_in_flight)
        transport = httpx2.ASGITransport(application(server))
        self._client = httpx2.AsyncClient(transport=transport, base_url="http://localhost", trust_env=False)
        self._lock = _ReadWriteLock()
        self._loop = start_loop("puna batch")

    def answers(self, requests: Iterable[Request]) -> Generator[Result, None, None]:
        """In the order in which they finish. Closing the generator cancels the rest."""
        running: set[Future[Result]] = set()
        try:
            for request in requests:
                running.add(asyncio.run_coroutine_threadsafe(self._answer(request), self._loop))
                if len(running) >= self._max_in_flight:
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in done)
            yield from (future.result() for future in as_completed(running))
        finally:
            for future in running:
                future.cancel()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._pool.close(), self._loop).result()

    async def _answer(self, request: Request) -> Result:
        """One request can kill the worker and so fail all the others, so each that fails is tried again alone."""
        async with self._lock.together():
            response = await self._post(request)
        for _ in range(_TRIES_ALONE):
            if results.is_transient(response.status_code):
                async with self._lock.alone():
                    response = await self._post(request)
        named = response.headers.get_list("Puna-Unused-Fields", split_commas=True)
        unused = [*request.unused, *(f"body.{unquote(name)}" for name in named)]
        for name in set(unused) - self._unused:
            self._unused.add(name)
            log.warning("the field %s has no effect", name)
        return results.answer(request, response.status_code, response.content, unused)

    async def _post(self, request: Request) -> httpx2.Response:
        """A model that cannot be loaded ends the job."""
        async with self._pool.use(self._model, LoadPreferences()):
            return await self._client.post(request.url, content=request.body)
