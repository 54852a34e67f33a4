"""The life of one HTTP request: authorization, its body, its model, its response, and a client that disconnects."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, get_type_hints
from urllib.parse import quote

from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from puna.errors import RequestError
from puna.server import bodies, fields
from puna.server.admission import AdmissionControl, ClientState
from puna.server.catalog import Catalog
from puna.server.errors import BusyError, expected
from puna.server.guards import Guards, Right
from puna.server.messages import CacheCall, Complete, ServedPiece, WorkerCall
from puna.server.metrics import Metrics
from puna.server.pool.loaded_model import LoadedModel, LoadPreferences
from puna.server.pool.model_pool import ModelPool
from puna.server.streams import Stream
from puna.server.wire_formats import error_response, json_response, wire_format_of
from puna.store import StoredModel

T = TypeVar("T")
Pieces = AsyncIterator[ServedPiece]
Handler = Callable[..., Awaitable[object]]

MAX_CHOICES = 512  # of all the prompts of one request
_MAX_NAMES = 40
_MAX_NAME = 90
_WRITE_BYTES = 1 << 18  # that go to a socket at once
# The size of a request's lease tells how much work it is. Light requests are handled on the event loop. Medium and
# heavy ones have only one thread each, since every thread that runs Python makes the loop wait for the GIL.
_LIGHT_BYTES = 1 << 20
_HEAVY_BYTES = 32 << 20
_THREADS = [ThreadPoolExecutor(1, "puna work") for _ in range(2)]


@dataclass
class Server:
    catalog: Catalog
    pool: ModelPool
    guards: Guards
    max_requests: int
    metrics: Metrics = field(default_factory=Metrics)

    def __post_init__(self) -> None:
        self.admission = AdmissionControl(self.max_requests)


class RequestContext:
    """What a handler works with. All that it acquires is released when the response ends or the client leaves."""

    loaded: LoadedModel  # once it uses a model

    def __init__(self, request: Request, held: AsyncExitStack) -> None:
        self.request = request
        self.held = held
        self.server: Server = request.app.state.server
        self.client = ClientState(self.server.admission, self.server.pool.budget)
        held.callback(self.client.leave)
        self.headers: dict[str, str] = {}
        self.owner = 0  # the number of its API key
        self.cache_salt = ""
        self.unused: list[str] = []  # the names of what has no effect in the request
        self.began = time.perf_counter()
        self.load_seconds = 0.0

    async def find(self, name: str) -> StoredModel:
        """llama-server's clients name no model, and get the first on the command line or the only one in memory."""
        names = list({name for name, _ in self.server.pool.models})
        if not (name := name or self.server.catalog.first or (names[0] if len(names) == 1 else "")):
            raise RequestError("the request names no model; set the field model")
        return await asyncio.to_thread(self.server.catalog.find, name)

    async def work(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a function whose time grows with the request or the reply, so that it does not block the event loop."""
        if (size := self.client.lease.size) <= _LIGHT_BYTES:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(_THREADS[size > _HEAVY_BYTES], function, *arguments)

    async def use(self, name: str, preferences: LoadPreferences | None = None) -> LoadedModel:
        """Admit the request, and keep its model loaded until it ends."""
        server = self.server
        self.client.admit()
        with server.metrics.deferred.track_inprogress():
            using = server.pool.use(await self.find(name), preferences or LoadPreferences())
            self.loaded = await self.held.enter_async_context(using)
        self.unused += self.loaded.info.left_out
        self.held.enter_context(server.metrics.processing.track_inprogress())
        self.load_seconds = time.perf_counter() - self.began
        return self.loaded

    async def ask(self, name: str, call: WorkerCall, result: type[T], preferences: LoadPreferences | None = None) -> T:
        worker = (await self.use(name, preferences)).process.client
        return await worker.ask(self._owned(call), result, self._hold_for_worker)

    async def stream(
        self, name: str, call: WorkerCall, result: type[T], preferences: LoadPreferences | None = None
    ) -> AsyncIterator[T]:
        worker = (await self.use(name, preferences)).process.client
        results = worker.stream(self._owned(call), result, self._hold_for_worker)
        return await self.held.enter_async_context(aclosing(results))

    async def _hold_for_worker(self, size: int) -> None:
        await self.client.lease.hold("worker", size)

    def _owned(self, call: WorkerCall) -> WorkerCall:
        return replace(call, owner=self.owner, cache_salt=self.cache_salt) if isinstance(call, CacheCall) else call

    async def generate(self, name: str, call: Complete, preferences: LoadPreferences | None = None) -> Pieces:
        """Waits for the first piece, so that a request which cannot start fails with a status of its own."""
        if len(call.prompts) * call.options.get("n", 1) > MAX_CHOICES:
            raise RequestError(f"the request asks for more than {MAX_CHOICES} choices; send fewer prompts or lower n")
        pieces = await self.stream(name, call, ServedPiece, preferences)
        first = await anext(pieces)
        self.unused += first.unenforced
        return await self.held.enter_async_context(aclosing(self._counted(first, pieces)))

    async def _counted(self, first: ServedPiece, rest: Pieces) -> AsyncGenerator[ServedPiece, None]:
        piece: ServedPiece | None = first
        while piece:
            if piece.usage:
                self.server.metrics.count(piece.usage)
            yield piece
            piece = await anext(rest, None)


def route(method: str, path: str, handler: Handler, right: Right = Right.USE) -> Route:
    """A handler takes the RequestContext and, if it has a typed `body`, that. It gives JSON, Frames or a Response."""
    return Route(path, _Endpoint(path, handler, right), methods=[method], name=path)


class _Endpoint:
    def __init__(self, path: str, handler: Handler, right: Right) -> None:
        self._path = path
        self._handler = handler
        self._right = right
        self._body: type[fields.Fields] | None = get_type_hints(handler).get("body")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held = AsyncExitStack()
        ctx = RequestContext(Request(scope, receive), held)
        try:
            async with held:
                await self._answer(ctx, partial(_send, send, ctx.client))
        except* ClientDisconnect:
            pass
        finally:
            ctx.client.lease.release()

    async def _answer(self, ctx: RequestContext, send: Send) -> None:
        request = ctx.request
        try:
            response = self._response(await self._handle(ctx), ctx)
        except ClientDisconnect:
            raise
        except Exception as fault:
            response = error_response(self._path, expected(fault))
        ctx.client.uploading = False
        response.headers.update(ctx.headers | _unused_header(ctx.unused))
        ctx.server.metrics.answers.labels(self._path, response.status_code).inc()
        if isinstance(response, Stream):
            await _while_connected(response.stream_response(send), request.receive)
            return
        await ctx.held.aclose()  # so that the client's next request finds this one gone
        ctx.client.lease.release(keep=int(response.headers.get("content-length", 0)))
        await response(request.scope, request.receive, send)

    async def _handle(self, ctx: RequestContext) -> object:
        request = ctx.request
        ctx.owner = ctx.server.guards.check_right(request.headers, self._right)
        if self._body is None:
            return await self._handler(ctx)
        received = await bodies.receive(request, ctx.client)
        return await _while_connected(self._handle_body(ctx, received, self._body), request.receive)

    async def _handle_body(self, ctx: RequestContext, received: bytearray, kind: type[fields.Fields]) -> object:
        if len(received) > bodies.SMALL:
            await ctx.client.lease.hold("body", await ctx.work(bodies.parsing_cost, received))
        body, unused = await ctx.work(fields.read, received, kind)
        ctx.unused = unused[: _MAX_NAMES + 1]
        ctx.cache_salt = getattr(body, "cache_salt", "")
        received.clear()
        return await self._handler(ctx, body)

    def _response(self, answer: Any, ctx: RequestContext) -> Response:
        if isinstance(answer, AsyncGenerator):
            return Stream(answer, wire_format_of(self._path), ctx.held.aclose, ctx.client.lease)
        return answer if isinstance(answer, Response) else json_response(answer)


async def _send(send: Send, client: ClientState, message: Message) -> None:
    """A long body goes in slices. A client that holds memory and does not read may be evicted."""
    body = message.get("body", b"")
    if len(body) <= _WRITE_BYTES and not client.lease.size:
        return await send(message)
    try:
        for start in range(0, len(body) or 1, _WRITE_BYTES):
            more = start + _WRITE_BYTES < len(body)
            part = {"body": body[start : start + _WRITE_BYTES], "more_body": more or message.get("more_body", False)}
            client.restart()
            async with client.awaited():
                await send({**message, **part})
            if more:
                await asyncio.sleep(0)
    except BusyError as error:
        raise ClientDisconnect from error


def _unused_header(names: list[str]) -> dict[str, str]:
    """Proxies refuse headers of more than a few kilobytes, so the list is cut, and then ends with dots."""
    listed = [quote(name[:_MAX_NAME], safe="")[:_MAX_NAME] for name in names[:_MAX_NAMES]]
    listed += ["..."] * (len(names) > _MAX_NAMES)
    return {"Puna-Unused-Fields": ", ".join(listed)} if names else {}


async def _while_connected(work: Awaitable[T], receive: Receive) -> T:
    """Cancels the work as soon as the client leaves."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task = asyncio.ensure_future(work)
    watcher = asyncio.create_task(watch())
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
