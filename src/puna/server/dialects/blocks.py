"""A reply as blocks of reasoning, text and tool calls, each closed before the next opens.

Anthropic's messages and OpenAI's responses both have this form.
"""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Literal

from puna.results import FinishReason, Piece, Usage
from puna.server.messages import LogprobJson, PromptInfo
from puna.server.request_context import Pieces
from puna.tool_calls import ToolCallDelta

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCallDelta | None  # the first part
    parts: list[str] = field(default_factory=list)
    logprobs: list[LogprobJson] = field(default_factory=list)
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
    logprobs: list[LogprobJson]


@dataclass
class Closed:
    block: Block


@dataclass
class Finished:
    reason: FinishReason
    stop_text: str | None
    usage: Usage


async def steps(pieces: Pieces) -> AsyncIterator[PromptInfo | Opened | Grew | Closed | Finished]:
    block = None
    pending = list[LogprobJson]()  # a token may come before its text is certain
    async for piece in pieces:
        if piece.prompt_info:
            yield piece.prompt_info
        pending += piece.logprobs_json
        for kind, text, part in _parts(piece):
            if block is None or block.kind != kind or (part and part.id):
                if block:
                    yield Closed(block)
                block = Block(block.index + 1 if block else 0, kind, part)
                yield Opened(block)
            block.whole = part is None or part.done
            if text:
                block.parts.append(text)
                block.logprobs += pending
                yield Grew(block, text, pending)
                pending = []
        if piece.finish_reason and piece.usage:
            if block:
                yield Closed(block)
            yield Finished(piece.finish_reason, piece.stop_text, piece.usage)


def _parts(piece: Piece) -> Iterator[tuple[Kind, str, ToolCallDelta | None]]:
    """In the order that they were written: text comes after the rest of an open call, and before a new one."""
    if piece.reasoning:
        yield "reasoning", piece.reasoning, None
    yield from (("call", part.arguments, part) for part in piece.tool_calls if not part.id)
    if piece.text:
        yield "text", piece.text, None
    yield from (("call", part.arguments, part) for part in piece.tool_calls if part.id)
