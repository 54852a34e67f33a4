"""The route that renders the page's Markdown.

The text is untrusted and some lexers' patterns run away, so it is rendered in child processes. A thread would share the
GIL with the event loop, and stall every client's stream.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from starlette.responses import Response

from puna.errors import RequestError
from puna.server import bodies
from puna.server.fields import Fields
from puna.server.page.tail import TOO_LARGE, Tail
from puna.server.request_context import RequestContext, route
from puna.workers import MAX_WORKERS, OverrunError, WorkerPool

MAX_SECONDS = 10.0
MAX_MEMORY = 512 << 20

# Not asyncio's few threads, which slow renderings would keep from every other request.
_THREADS = ThreadPoolExecutor(MAX_WORKERS, "puna markdown")


class Rendering(Fields):
    tail: Tail


@cache
def _workers() -> WorkerPool:
    return WorkerPool(Path(__file__).with_name("worker.py"), "renders Markdown", MAX_SECONDS, MAX_MEMORY)


def _render(workers: WorkerPool, tail: dict[str, Any]) -> bytes:
    for plain in [True] if tail["plain"] else [False, True]:
        with suppress(OverrunError):
            answer = workers.ask(tail | {"plain": plain})
            if not answer.startswith(TOO_LARGE):
                return answer
    raise RequestError(f"the text takes over {MAX_SECONDS:g} seconds or too much memory to render")


async def render(ctx: RequestContext, body: Rendering) -> Response:
    tail = msgspec.to_builtins(body.tail)
    answer = await asyncio.get_running_loop().run_in_executor(_THREADS, _render, _workers(), tail)
    if len(answer) > bodies.SMALL:
        await ctx.client.lease.hold("answer", len(answer))
    return Response(answer, media_type="application/json")


routes = [route("POST", "/page/render", render)]
