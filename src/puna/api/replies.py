"""The engine's events, as iterators and as whole results."""

import queue
import time
from collections.abc import AsyncGenerator, Generator, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from puna.engine.engine import EngineClient
from puna.engine.messages import Event, Request, Rows
from puna.errors import RequestError
from puna.forks import Unforked
from puna.options.generation import MAX_TOP
from puna.results import FinishReason, Logprob, Piece, Usage
from puna.tool_calls import ToolCall
from puna.validation import checked


@dataclass(frozen=True)
class Reply:
    """`tokens` include the one that ended the reply. With `n`, this is the first choice, and `usage` covers all."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    usage: Usage
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None
    stop_text: str | None = None
    logprobs: list[Logprob] = field(default_factory=list, repr=False)
    choices: list["Reply"] = field(default_factory=list, repr=False, compare=False)
    unenforced: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message of a conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in more.items() if value}


def gather(pieces: Iterable[Piece]) -> Reply:
    by_choice: dict[int, list[Piece]] = {}
    for piece in pieces:
        by_choice.setdefault(piece.choice, []).append(piece)
    choices = [_join(by_choice[choice]) for choice in sorted(by_choice)]
    written = sum(choice.usage.completion_tokens for choice in choices)
    drafted = sum(choice.usage.drafted_tokens for choice in choices)
    reasoned = sum(choice.usage.reasoning_tokens for choice in choices)
    usage = replace(choices[0].usage, completion_tokens=written, drafted_tokens=drafted, reasoning_tokens=reasoned)
    return replace(choices[0], usage=usage, choices=choices)


def _join(pieces: list[Piece]) -> Reply:
    last = pieces[-1]
    assert last.finish_reason and last.usage
    tokens = [t for p in pieces for t in p.tokens]
    logprobs = [logprob for p in pieces for logprob in p.logprobs]
    text = "".join(piece.text for piece in pieces)
    reasoning = "".join(piece.reasoning for piece in pieces)
    calls = ToolCall.gather(delta for piece in pieces for delta in piece.tool_calls)
    reply = Reply(text, tokens, last.finish_reason, last.usage, reasoning, calls, last.parsed, last.stop_text, logprobs)
    return replace(reply, unenforced=pieces[0].unenforced)


def scored(rows: Rows, tokens: list[int], alternatives: int) -> list[Logprob]:
    """The log-probabilities that some rows of logits give to the tokens that follow them."""
    if not 0 <= checked(alternatives, int, "logprobs") <= MAX_TOP:
        raise RequestError(f"logprobs must be a whole number from 0 to {MAX_TOP}")
    scores = []
    for logits, token in zip(rows.values, tokens[rows.index + 1 :]):
        row = logits - logits.max()
        row -= np.log(np.exp(row).sum())
        best = np.argpartition(-row, min(alternatives, len(row) - 1))[:alternatives].tolist()
        top = {other: row.item(other) for other in sorted(best, key=lambda other: (-row[other], other))}
        scores.append(Logprob(token, row.item(token), top))
    return scores


def events(engine: EngineClient, request: Request, owner: object) -> Generator[Any, None, None]:
    """Closing or dropping the generator cancels the request. Until then it keeps `owner` alive."""
    inbox = Unforked(queue.SimpleQueue[Event]())
    handle = engine.submit(request, inbox.value.put)
    try:
        while (event := inbox.value.get()) is not None:
            if isinstance(event, Exception):
                raise event
            yield event
    finally:
        handle.cancelled = True


async def async_events(
    engine: EngineClient, request: Request, owner: object, interval: float = 0
) -> AsyncGenerator[Any, None]:
    """A piece within `interval` seconds of the last delivery waits for a later one, unless it ends its choice.

    Logits are large, so the engine computes them no faster than they are taken.
    """
    import asyncio

    loop = asyncio.get_running_loop()
    inbox = asyncio.Queue[list[Event]]()
    held = list[Event]()
    due = 0.0

    def emit(event: Event) -> None:
        nonlocal held, due
        held.append(event)
        if (now := time.perf_counter()) >= due or not isinstance(event, Piece) or event.finish_reason:
            with suppress(RuntimeError):  # the loop has closed, and the request is being cancelled
                loop.call_soon_threadsafe(inbox.put_nowait, held)
            held = []
            due = now + interval

    handle = engine.submit(request, emit)
    handle.rows_taken = 0
    try:
        while True:
            for event in await inbox.get():
                if event is None:
                    return
                if isinstance(event, Exception):
                    raise event
                yield event
                handle.rows_taken += isinstance(event, Rows)
    finally:
        handle.cancelled = True


async def collect(stream: AsyncGenerator[Any, None]) -> list[Any]:
    async with aclosing(stream):
        return [event async for event in stream]
