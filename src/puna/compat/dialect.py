"""Calls the OpenAI dialect's handlers on a model in this process, with no socket, pipe or HTTP between."""

import asyncio
import logging
import os
import queue
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AsyncExitStack, aclosing
from functools import cache
from typing import Any, TypeVar

import msgspec
import numpy as np

import puna
from puna import quota
from puna.errors import RequestError
from puna.server import fields
from puna.server.messages import Complete, Event, Json
from puna.server.request_context import Handler
from puna.server.worker.call_quota import CallQuota
from puna.server.worker.generation import generate
from puna.server.worker.slots import Slots

log = logging.getLogger("puna")

T = TypeVar("T")


def answers(
    model: puna.Model, handler: Handler, kind: type[fields.Fields], request: Json
) -> Generator[Json, None, None]:
    """The reply, or each chunk of a stream. Closing or dropping the generator stops the model."""
    body, unused = fields.read(msgspec.json.encode(request, enc_hook=_plain), kind)
    if unused:
        log.warning("these fields have no effect: %s", ", ".join(unused))
    inbox = queue.SimpleQueue[Json | None]()
    work = asyncio.run_coroutine_threadsafe(_answer(model, handler, body, inbox), _loop(os.getpid()))
    work.add_done_callback(lambda _: inbox.put(None))
    try:
        yield from iter(inbox.get, None)
        work.result()
    finally:
        work.cancel()


def _plain(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise RequestError(f"an argument holds a {type(value).__name__}; give texts, numbers, lists and dicts")


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """It has its own thread, since the caller's may be running a loop. A forked process needs a new one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="puna compat", daemon=True).start()
    return loop


async def _answer(
    model: puna.Model, handler: Handler, body: fields.Fields, inbox: queue.SimpleQueue[Json | None]
) -> None:
    quota.current.set(_unlimited_quota())
    async with AsyncExitStack() as held:
        reply: Any = await handler(_LocalExchange(model, held), body)
        if isinstance(reply, AsyncGenerator):
            async for chunk in await held.enter_async_context(aclosing(reply)):
                inbox.put(_as_sent(chunk))
        else:
            inbox.put(_as_sent(reply))


def _as_sent(reply: object) -> Json:
    """What a client would read. The dialect keeps large parts of a reply as JSON text."""
    return msgspec.json.decode(msgspec.json.encode(reply), type=Json)


def _unlimited_quota() -> CallQuota:
    """No server shares out memory here, so the call is granted all of it at once."""
    unlimited = CallQuota(lambda _: None, 0, Complete, images=False)
    unlimited.grant(sys.maxsize)
    return unlimited


class _LocalExchange:
    """The methods of the server's Exchange that those handlers use, if the request names its model."""

    def __init__(self, model: puna.Model, held: AsyncExitStack) -> None:
        self._model = model
        self._held = held

    async def work(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)

    async def generate(self, name: str, call: Complete) -> AsyncGenerator[Event, None]:
        return await self._held.enter_async_context(aclosing(self._events(call)))

    async def _events(self, call: Complete) -> AsyncGenerator[Event, None]:
        inbox = asyncio.Queue[Event | None]()
        task = asyncio.create_task(generate(self._model, Slots(), call, inbox.put_nowait))
        task.add_done_callback(lambda _: inbox.put_nowait(None))
        try:
            while event := await inbox.get():
                yield event
            task.result()
        finally:
            task.cancel()
