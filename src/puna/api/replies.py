"""The engine's events, as iterators and as whole results."""

import queue
from collections.abc import AsyncGenerator, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from puna.engine.engine import Engine
from puna.engine.messages import Event, FinishReason, Logprob, Piece, Request, Usage


@dataclass(frozen=True)
class Reply:
    """`tokens` include the one that ended the reply. With `n`, this is the first choice, and `usage` covers all."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    usage: Usage
    logprobs: list[Logprob] = field(default_factory=list, repr=False)
    choices: list["Reply"] = field(default_factory=list, repr=False, compare=False)

    def __str__(self) -> str:
        return self.text


def gather(pieces: Iterable[Piece]) -> Reply:
    by_choice: dict[int, list[Piece]] = {}
    for piece in pieces:
        by_choice.setdefault(piece.choice, []).append(piece)
    choices = [_join(by_choice[choice]) for choice in sorted(by_choice)]
    written = sum(choice.usage.completion_tokens for choice in choices)
    drafted = sum(choice.usage.drafted_tokens for choice in choices)
    usage = replace(choices[0].usage, completion_tokens=written, drafted_tokens=drafted)
    return replace(choices[0], usage=usage, choices=choices)


def _join(pieces: list[Piece]) -> Reply:
    last = pieces[-1]
    assert last.finish_reason and last.usage
    tokens, logprobs = [t for p in pieces for t in p.tokens], [logprob for p in pieces for logprob in p.logprobs]
    return Reply("".join(piece.text for piece in pieces), tokens, last.finish_reason, last.usage, logprobs)


def events(engine: Engine, request: Request, owner: object) -> Generator[Any, None, None]:
    """Closing or dropping the generator cancels the request. Until then it keeps `owner` alive."""
    inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
    ticket = engine.submit(request, inbox.put)
    try:
        while (event := inbox.get()) is not None:
            if isinstance(event, Exception):
                raise event
            yield event
    finally:
        ticket.cancelled = True


async def async_events(engine: Engine, request: Request, owner: object) -> AsyncGenerator[Any, None]:
    import asyncio

    loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Event]()

    def emit(event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed, and the request is being cancelled
            loop.call_soon_threadsafe(inbox.put_nowait, event)

    ticket = engine.submit(request, emit)
    try:
        while (event := await inbox.get()) is not None:
            if isinstance(event, Exception):
                raise event
            yield event
    finally:
        ticket.cancelled = True
