"""The routes of all dialects behind the guards."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from puna.server.dialects import anthropic, embeddings, llama, ollama, ollama_store, openai, responses
from puna.server.errors import ForbiddenError, MethodError, NoRouteError
from puna.server.guards import Guards, Right
from puna.server.page import assets, renderer
from puna.server.request_context import RequestContext, Server, route
from puna.server.wire_formats import error_response

_DIALECTS = (openai, responses, anthropic, ollama, ollama_store, llama, embeddings)


def application(server: Server) -> Starlette:
    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        await server.pool.close()

    page = [route("GET", "/", _home, Right.NONE), *renderer.routes, *assets.routes]
    routes = [*page, *(each for dialect in _DIALECTS for each in dialect.routes)]
    # Only origins that the guards allow get this far.
    cors = Middleware(
        CORSMiddleware, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )
    app = Starlette(
        routes=routes,
        middleware=[Middleware(_guarded, server.guards), cors],
        exception_handlers={404: _no_route, 405: _wrong_method},
        lifespan=lifespan,
    )
    app.state.server = server
    return app


def _guarded(app: ASGIApp, guards: Guards) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        answer = app
        try:
            if scope["type"] == "http":
                guards.check_place(Headers(scope=scope))
        except ForbiddenError as error:
            answer = error_response(scope["path"], error)
        await answer(scope, receive, send)

    return guarded


async def _home(ctx: RequestContext) -> Response:
    wants_page = "text/html" in ctx.request.headers.get("accept", "")
    ctx.headers["Vary"] = "Accept"
    return assets.index(ctx.request) if wants_page else PlainTextResponse("Ollama is running")


async def _no_route(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    return error_response(path, NoRouteError(f"puna has no route {path[:100]!r}"))


async def _wrong_method(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    response = error_response(path, MethodError(f"{path[:100]!r} does not take {request.method}"))
    response.headers.update(getattr(error, "headers", {}))
    return response
