"""Calls the OpenAI dialect's handlers on a model in this process, with no socket, pipe or HTTP between."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AsyncExitStack, aclosing
from functools import cache, partial
from typing import Any, TypeVar

import msgspec
import numpy as np

import puna
from puna.errors import RequestError
from puna.rpc import in_process
from puna.rpc.worker import OpenCall, start_loop
from puna.server import fields
from puna.server.messages import Complete, Json, ServedPiece
from puna.server.request_context import Handler, Pieces
from puna.server.worker.service import ModelService

log = logging.getLogger("puna")

T = TypeVar("T")


def answers(
    model: puna.Model, handler: Handler, kind: type[fields.Fields], request: Json
) -> Generator[Json, None, None]:
    """The reply, or each chunk of a stream. Closing or dropping the generator stops the model."""
    body, unused = fields.read(msgspec.json.encode(request, enc_hook=_plain), kind)
    if unused:
        log.warning("these fields have no effect: %s", ", ".join(unused))
    yield from in_process.connect(partial(_answer, model, handler), _loop(os.getpid())).iterate(body, Json)


def _plain(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise RequestError(f"an argument holds a {type(value).__name__}; give texts, numbers, lists and dicts")


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """It has its own thread, since the caller's may be running a loop. A forked process needs a new one."""
    return start_loop("puna compat")


async def _answer(model: puna.Model, handler: Handler, body: fields.Fields, call: OpenCall) -> None:
    async with AsyncExitStack() as held:
        reply: Any = await handler(_LocalContext(model, held), body)
        if isinstance(reply, AsyncGenerator):
            async for chunk in await held.enter_async_context(aclosing(reply)):
                call.send(_as_sent(chunk))
        else:
            call.send(_as_sent(reply))


def _as_sent(reply: object) -> Json:
    """What a client would read. The dialect keeps large parts of a reply as JSON text."""
    return msgspec.json.decode(msgspec.json.encode(reply), type=Json)


class _LocalContext:
    """The methods of the server's RequestContext that those handlers use, if the request names its model."""

    def __init__(self, model: puna.Model, held: AsyncExitStack) -> None:
        self._worker = in_process.connect(ModelService(model).handle, asyncio.get_running_loop())
        self._held = held

    async def work(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)

    async def generate(self, name: str, call: Complete) -> Pieces:
        return await self._held.enter_async_context(aclosing(self._worker.stream(call, ServedPiece)))
