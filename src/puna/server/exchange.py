"""One request from first to last: the rights, the body, the model, the answer, and a client that leaves."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_type_hints
from urllib.parse import quote

from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from puna.errors import RequestError
from puna.server import fields
from puna.server.catalog import Catalog
from puna.server.engines.messages import CacheCall, Call, Event, Generate
from puna.server.engines.pool import Pool, Resident, Wishes
from puna.server.errors import BusyError, TooLargeError, expected
from puna.server.guards import Guards, Right
from puna.server.metrics import Metrics
from puna.server.streams import Stream
from puna.server.wire import error_response, json_response, wire_of
from puna.store import StoredModel

T = TypeVar("T")
Events = AsyncIterator[Event]
Handler = Callable[..., Awaitable[object]]

MAX_BODY = 32 << 20
MAX_CHOICES = 512  # of all the prompts of one request
_MAX_NAMES = 40
_MAX_NAME = 90


@dataclass
class Server:
    catalog: Catalog
    pool: Pool
    guards: Guards
    max_requests: int
    metrics: Metrics = field(default_factory=Metrics)
    requests: int = 0  # that have a place in the queue


class Exchange:
    """What a handler works with. Whatever it takes is given back when the response ends, or the client leaves."""

    resident: Resident  # once it uses a model

    def __init__(self, request: Request, held: AsyncExitStack) -> None:
        self.request, self.held = request, held
        self.server: Server = request.app.state.server
        self.headers: dict[str, str] = {}
        self.owner = 0  # the number of its API key
        self.cache_salt = ""
        self.unused: list[str] = []  # the names of what has no effect in the request
        self.began, self.load_seconds = time.perf_counter(), 0.0

    async def find(self, name: str) -> StoredModel:
        """llama-server's clients name no model, and get the first on the command line or the only one in memory."""
        loaded = list(self.server.pool.residents)
        if not (name := name or self.server.catalog.first or (loaded[0] if len(loaded) == 1 else "")):
            raise RequestError("the request names no model; set the field model")
        return await asyncio.to_thread(self.server.catalog.find, name)

    def admit(self) -> None:
        """Take a place in the queue."""
        if self.server.requests >= self.server.max_requests:
            raise BusyError(f"the server is busy with {self.server.max_requests} requests; try again shortly")
        self.server.requests += 1
        self.held.callback(self._leave)

    def _leave(self) -> None:
        self.server.requests -= 1

    async def use(self, name: str, wishes: Wishes | None = None) -> Resident:
        server = self.server
        self.admit()
        with server.metrics.deferred.track_inprogress():
            using = server.pool.use(await self.find(name), wishes or Wishes())
            self.resident = await self.held.enter_async_context(using)
        self.held.enter_context(server.metrics.processing.track_inprogress())
        self.load_seconds = time.perf_counter() - self.began
        return self.resident

    async def ask(self, name: str, call: Call, result: type[T], wishes: Wishes | None = None) -> T:
        return await (await self.use(name, wishes)).process.ask(self._owned(call), result)

    def _owned(self, call: Call) -> Call:
        return replace(call, owner=self.owner, cache_salt=self.cache_salt) if isinstance(call, CacheCall) else call

    async def generate(self, name: str, call: Generate, wishes: Wishes | None = None) -> Events:
        """Waits for the first event, so that a request which cannot start fails with a status of its own."""
        if len(call.prompts) * call.options.get("n", 1) > MAX_CHOICES:
            raise RequestError(f"the request asks for more than {MAX_CHOICES} choices; send fewer prompts or lower n")
        process = (await self.use(name, wishes)).process
        events = await self.held.enter_async_context(aclosing(process.stream(self._owned(call), Event)))
        first = await anext(events)
        self.unused += first.start.unused if first.start else []
        return await self.held.enter_async_context(aclosing(self._counted(first, events)))

    async def _counted(self, first: Event, rest: Events) -> AsyncGenerator[Event, None]:
        event: Event | None = first
        while event:
            if event.end:
                self.server.metrics.count(event.end)
            yield event
            event = await anext(rest, None)


def route(method: str, path: str, handler: Handler, right: Right = Right.USE) -> Route:
    """A handler takes the Exchange and, if it has a typed `body`, that. It gives JSON, Frames or a Response."""
    return Route(path, _Endpoint(path, handler, right), methods=[method], name=path)


class _Endpoint:
    def __init__(self, path: str, handler: Handler, right: Right) -> None:
        self._path, self._handler, self._right = path, handler, right
        self._body: type[fields.Fields] | None = get_type_hints(handler).get("body")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            async with AsyncExitStack() as held:
                exchange = Exchange(Request(scope, receive), held)
                try:
                    response = self._response(await self._handle(exchange), held)
                except ClientDisconnect:
                    raise
                except Exception as fault:
                    response = error_response(self._path, expected(fault))
                response.headers.update(exchange.headers | _unused_header(exchange.unused))
                exchange.server.metrics.answers.labels(self._path, response.status_code).inc()
                if isinstance(response, Stream):
                    await _while_connected(response.stream_response(send), receive)
                else:
                    await held.aclose()  # so that the client's next request finds this one gone
                    await response(scope, receive, send)

    async def _handle(self, exchange: Exchange) -> object:
        request = exchange.request
        exchange.owner = exchange.server.guards.check_right(request.headers, self._right)
        if self._body is None:
            return await self._handler(exchange)
        body, exchange.unused = fields.read(await _body(request), self._body)
        exchange.cache_salt = getattr(body, "cache_salt", "")
        return await _while_connected(self._handler(exchange, body), request.receive)

    def _response(self, answer: Any, held: AsyncExitStack) -> Response:
        if isinstance(answer, AsyncGenerator):
            return Stream(answer, wire_of(self._path), held.aclose)
        return answer if isinstance(answer, Response) else json_response(answer)


def _unused_header(names: list[str]) -> dict[str, str]:
    """Proxies refuse headers of more than a few kilobytes, so the list is cut, and then ends with dots."""
    listed = [quote(name[:_MAX_NAME], safe="")[:_MAX_NAME] for name in names[:_MAX_NAMES]]
    listed += ["..."] * (len(names) > _MAX_NAMES)
    return {"Puna-Unused-Fields": ", ".join(listed)} if names else {}


async def _body(request: Request) -> bytes:
    refusal, body = TooLargeError(f"the request is larger than {MAX_BODY >> 20} MiB; send less at once"), bytearray()
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise refusal
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY:
            raise refusal
    return bytes(body)


async def _while_connected(work: Awaitable[T], receive: Receive) -> T:
    """Cancels the work as soon as the client leaves."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task, watcher = asyncio.ensure_future(work), asyncio.create_task(watch())
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
