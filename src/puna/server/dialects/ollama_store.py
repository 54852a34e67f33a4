"""Ollama's routes for listing and managing models."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

import puna
from puna import store
from puna.errors import ModelNotFoundError, RequestError
from puna.server import bodies
from puna.server.dialects.common import stated
from puna.server.dialects.ollama import Message
from puna.server.fields import EMPTY, Fields
from puna.server.guards import Right
from puna.server.messages import Json
from puna.server.request_context import RequestContext, route
from puna.server.streams import Frames

_OLLAMA_VERSION = "0.32.15"  # the release whose API is followed
_UPLOAD_BYTES = 1 << 20
_GGUF_RUNNERS = ("", "llamacpp", "ggml")  # puna stands in for these, and not for MLX
_NEVER = datetime(2300, 1, 1, tzinfo=UTC).timestamp()


class Named(Fields):
    model: str = ""
    name: str = ""  # its older name

    @property
    def named(self) -> str:
        if not (self.model or self.name):
            raise RequestError("the request names no model; set the field model")
        return self.model or self.name


class Show(Named):
    verbose: bool = False
    system: str = ""
    options: Json = {}

    refused = {"runner": _GGUF_RUNNERS}
    hints = dict.fromkeys(["template", "all_manifests"], EMPTY)

    def applied(self, model: store.StoredModel) -> store.StoredModel:
        """As in Ollama, the model is shown as it would be with this system prompt and these options."""
        return replace(model, system=self.system or model.system, parameters=model.parameters | self.options)


class StreamedRequest(Named):
    stream: bool = True


class Transfer(StreamedRequest):
    insecure: bool = False

    refused = {"runner": _GGUF_RUNNERS}
    hints = dict.fromkeys(["username", "password"], EMPTY)  # Ollama ignores them too.


class Create(StreamedRequest):
    base: str = msgspec.field(name="from", default="")
    files: dict[str, str] = {}
    draft_files: dict[str, str] = {}
    adapters: dict[str, str] = {}
    quantize: str = ""
    quantization: str = ""  # its older name
    draft_quantize: str = ""
    template: str = ""
    system: str = ""
    license: str | list[str] = []
    parameters: Json = {}
    messages: list[Message] = []
    renderer: str = ""
    parser: str = ""
    requires: str = ""

    refused = dict.fromkeys(["remote_host", "list", "modelfile", "path"], EMPTY)
    hints = {"info": EMPTY}  # It describes a model, which puna does from its files.

    def recipe(self) -> store.Recipe:
        alike = store.Recipe.__dataclass_fields__.keys() & self.__struct_fields__
        licenses = [self.license] if isinstance(self.license, str) else self.license
        return replace(
            store.Recipe(**{name: getattr(self, name) for name in alike}),
            quantize=self.quantize or self.quantization,
            licenses=[text for text in licenses if text],
            messages=[message.plain() for message in self.messages],
        )


class Copy(Fields):
    source: str
    destination: str


def _listed(model: store.StoredModel) -> Json:
    return {
        "name": model.name,
        "model": model.name,
        "size": model.size,
        "digest": model.digest,
        "details": model.details,
    }


async def version(ctx: RequestContext) -> Json:
    """Clients choose features by Ollama's version."""
    return {"version": _OLLAMA_VERSION, "puna": puna.__version__}


async def tags(ctx: RequestContext) -> Json:
    return {"models": await asyncio.to_thread(lambda: list(map(_tag, ctx.server.catalog.models())))}


def _tag(model: store.StoredModel) -> Json:
    summary = store.summary(model)
    sizes = stated(context_length=summary.context_length or None, embedding_length=summary.embedding_length or None)
    more = {"modified_at": model.modified, "details": vars(model.details) | sizes, "capabilities": summary.capabilities}
    return _listed(model) | more


async def ps(ctx: RequestContext) -> Json:
    ready = [loaded for loaded in ctx.server.pool.models.values() if loaded.is_ready]
    models = [
        _listed(loaded.model)
        | {
            "size": loaded.info.size + loaded.info.on_gpus,
            "size_vram": loaded.info.on_gpus,
            "context_length": loaded.info.context,
            "expires_at": datetime.fromtimestamp(min(loaded.expires_at, _NEVER), UTC),
        }
        for loaded in ready
    ]
    return {"models": models}


async def show(ctx: RequestContext, body: Show) -> Json:
    model = body.applied(await ctx.find(body.named))
    return (await asyncio.to_thread(store.show, model, verbose=body.verbose)).plain()


async def pull(ctx: RequestContext, body: Transfer) -> Json | Frames:
    return await _run(ctx, body, partial(store.pull, body.named, insecure=body.insecure))


async def push(ctx: RequestContext, body: Transfer) -> Json | Frames:
    return await _run(ctx, body, partial(store.push, body.named, insecure=body.insecure))


async def create(ctx: RequestContext, body: Create) -> Json | Frames:
    return await _run(ctx, body, partial(store.create, body.named, await ctx.work(body.recipe)))


async def _run(ctx: RequestContext, body: StreamedRequest, job: Callable[..., object]) -> Json | Frames:
    """Runs a long job of the store on a thread of its own, until it ends or the client leaves."""
    loop = asyncio.get_running_loop()
    cancel = threading.Event()
    inbox: asyncio.Queue[store.ProgressEvent | Exception | None] = asyncio.Queue()

    def report(item: store.ProgressEvent | Exception | None) -> None:
        with suppress(RuntimeError):  # the server has stopped
            loop.call_soon_threadsafe(inbox.put_nowait, item)

    def work() -> None:
        try:
            job(progress=report, cancel=cancel)
            report(None)
        except Exception as error:
            report(error)

    async def lines(item: store.ProgressEvent | Exception | None) -> Frames:
        while item is not None:
            if isinstance(item, Exception):
                raise item
            sizes = {"total": item.total, "completed": item.completed} if item.total else {}
            yield stated(status=item.status, digest=item.digest or None, **sizes)
            item = await inbox.get()

    ctx.client.admit()
    ctx.held.callback(cancel.set)
    threading.Thread(target=work, name="puna store", daemon=True).start()
    if isinstance(first := await inbox.get(), Exception):
        raise first
    return lines(first) if body.stream else [line async for line in lines(first)][-1]


async def copy(ctx: RequestContext, body: Copy) -> Response:
    await asyncio.to_thread(store.copy, body.source, body.destination)
    return Response()


async def delete(ctx: RequestContext, body: Named) -> Response:
    model = await ctx.find(body.named)
    await asyncio.to_thread(store.delete, body.named)
    ctx.server.pool.unload(model.name)
    return Response()


async def has_blob(ctx: RequestContext) -> Response:
    if not await asyncio.to_thread(store.has_blob, ctx.request.path_params["digest"]):
        raise ModelNotFoundError("there is no such blob; upload it")
    return Response()


async def add_blob(ctx: RequestContext) -> Response:
    """A blob is a model's file, so it has no limit but the disk."""
    loop = asyncio.get_running_loop()
    stream = bodies.chunks(ctx.request, ctx.client)

    async def more() -> bytes:
        """Many of the socket's small pieces, since each passage to the thread costs more than writing one."""
        pieces = []
        size = 0
        while size < _UPLOAD_BYTES and (piece := await anext(stream, b"")):
            pieces.append(piece)
            size += len(piece)
        return b"".join(pieces)

    def chunks() -> Iterator[bytes]:
        while chunk := asyncio.run_coroutine_threadsafe(more(), loop).result():
            yield chunk

    ctx.client.admit()
    # Not on asyncio's few threads, which slow uploads would keep from every other request.
    await run_in_threadpool(store.add_blob, ctx.request.path_params["digest"], chunks())
    return Response(status_code=201)


routes = [
    route("GET", "/api/version", version),
    route("GET", "/api/tags", tags),
    route("GET", "/api/ps", ps),
    route("POST", "/api/show", show),
    route("POST", "/api/pull", pull, Right.MANAGE),
    route("POST", "/api/push", push, Right.MANAGE),
    route("POST", "/api/create", create, Right.MANAGE),
    route("POST", "/api/copy", copy, Right.MANAGE),
    route("DELETE", "/api/delete", delete, Right.MANAGE),
    route("HEAD", "/api/blobs/{digest}", has_blob, Right.MANAGE),
    route("POST", "/api/blobs/{digest}", add_blob, Right.MANAGE),
]
