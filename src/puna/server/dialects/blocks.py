"""A reply as blocks of reasoning, text and tool calls, each closed before the next opens.

Anthropic's messages and OpenAI's responses both have this form.
"""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Literal

from puna.server.messages import End, Event, Start, Token
from puna.server.request_context import Events
from puna.tool_calls import ToolCallDelta

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCallDelta | None  # the first part
    parts: list[str] = field(default_factory=list)
    logprobs: list[Token] = field(default_factory=list)
    whole: bool = True  # a call may be cut short

    @property
    def text(self) -> str:
        return "".join(self.parts)


@dataclass
class Opened:
    block: Block


@dataclass
class Grew:
    block: Block
    text: str
    logprobs: list[Token]


@dataclass
class Closed:
    block: Block


async def steps(events: Events) -> AsyncIterator[Start | Opened | Grew | Closed | End]:
    block, unspent = None, list[Token]()  # a token may come before its text is certain
    async for event in events:
        if event.start:
            yield event.start
        unspent += event.logprobs
        for kind, text, part in _parts(event):
            if block is None or block.kind != kind or (part and part.id):
                if block:
                    yield Closed(block)
                block = Block(block.index + 1 if block else 0, kind, part)
                yield Opened(block)
            block.whole = part is None or part.done
            if text:
                block.parts.append(text)
                block.logprobs += unspent
                yield Grew(block, text, unspent)
                unspent = []
        if event.end:
            if block:
                yield Closed(block)
            yield event.end


def _parts(event: Event) -> Iterator[tuple[Kind, str, ToolCallDelta | None]]:
    """In the order that they were written: text comes after the rest of an open call, and before a new one."""
    if event.reasoning:
        yield "reasoning", event.reasoning, None
    yield from (("call", part.arguments, part) for part in event.calls if not part.id)
    if event.text:
        yield "text", event.text, None
    yield from (("call", part.arguments, part) for part in event.calls if part.id)
