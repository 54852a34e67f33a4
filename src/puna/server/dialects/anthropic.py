"""Anthropic's messages."""

from functools import cached_property
from itertools import takewhile
from typing import Literal

import msgspec

from puna.results import Usage
from puna.server.dialects import chats, common, tools
from puna.server.dialects.anthropic_content import Message, Text, Tool, signature
from puna.server.dialects.blocks import Block, Closed, Finished, Grew, Opened, steps
from puna.server.dialects.common import stated
from puna.server.dialects.sampling import stated_options, with_options
from puna.server.dialects.tools import Toolbox
from puna.server.fields import EMPTY, NEVER, AllBut, Count, Fields
from puna.server.messages import Complete, Json, PromptInfo, Render
from puna.server.request_context import Pieces, RequestContext, route
from puna.server.streams import Frames

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_HOSTED_SEARCHES = tuple(f"tool_search_tool_{kind}{date}" for kind in ("bm25", "regex") for date in ("", "_20251119"))
# Claude Code opens its system prompt with this line. It changes with each conversation, and would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def plain(self) -> tools.ToolChoice:
        return tools.ToolChoice(type="function" if self.type == "tool" else self.type, name=self.name)


class Thinking(Fields):
    type: str = "adaptive"
    budget_tokens: Count | None = None
    display: str = "summarized"

    def unheeded(self) -> list[str]:
        known = {"type": ("enabled", "disabled", "adaptive"), "display": ("summarized", "omitted")}
        return [name for name, values in known.items() if getattr(self, name) not in values]


class Format(Fields):
    type: Literal["json_schema"]
    schema: Json


class Output(Fields):
    effort: str | None = None
    format: Format | None = None

    def unheeded(self) -> list[str]:
        return [] if self.effort in chats.EFFORTS else ["effort"]


class Conversation(Fields, dict=True):
    model: str
    messages: list[Message]
    system: str | list[Text] = ""
    tools: list[Tool] = []
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking = msgspec.field(default_factory=Thinking)
    output_config: Output = msgspec.field(default_factory=Output)

    refused = {"container": NEVER, "compaction": EMPTY, "thread": EMPTY, "resumption": EMPTY}
    hints = {"diagnostics": EMPTY, "inference_geo": ("global",), "mcp_servers": EMPTY}
    left_out = {"tools": AllBut(("custom", "function", *_HOSTED_SEARCHES))}

    def unheeded(self) -> list[str]:
        return self.toolbox.unused

    @cached_property
    def toolbox(self) -> Toolbox:
        # puna runs no search for tools, so the tools that a hosted one would have found are all listed.
        defers = not any(tool.type in _HOSTED_SEARCHES for tool in self.tools)
        return Toolbox((tool.plain() for tool in self.tools), defers=defers)

    def render(self) -> Render:
        """Reading the messages loads the deferred tools that they refer to, so they come before the options."""
        toolbox = self.toolbox
        messages = [{"role": "system", "content": text}] if (text := self._system_prompt()) else []
        messages += [each for message in _instructions_first(self.messages) for each in message.plain(toolbox)]
        options = toolbox.options(self.tool_choice.plain(), not self.tool_choice.disable_parallel_tool_use)
        options |= chats.reasoning_options(self.output_config.effort) | stated(
            reasoning={"enabled": True, "disabled": False}.get(self.thinking.type),
            reasoning_budget=self.thinking.budget_tokens,
        )
        return Render(messages=messages, options=options)

    def _system_prompt(self) -> str:
        texts = [self.system] if isinstance(self.system, str) else [block.text for block in self.system]
        kept = [text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts]
        return "\n".join(filter(None, kept))


def _instructions_first(messages: list[Message]) -> list[Message]:
    """Move the system messages of the first turn ahead of the user's words.

    Claude Code sends a fifth of its prompt after them, where no other conversation could reuse it.
    """
    opening = list(takewhile(lambda message: message.role != "assistant", messages))
    return sorted(opening, key=lambda message: message.role != "system") + messages[len(opening) :]


@with_options("anthropic")
class Request(Conversation):
    max_tokens: Count | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    cache_salt: str = ""
    output_format: Format | None = None  # the older place of output_config.format

    def options(self) -> Json:
        format = self.output_config.format or self.output_format
        return stated(**stated_options(self), schema=format and format.schema)


async def create(ctx: RequestContext, body: Request) -> Json | Frames:
    prompt = await ctx.work(body.render)
    call = Complete(messages=prompt.messages, options=prompt.options | body.options(), stream=body.stream)
    pieces = await ctx.generate(body.model, call)
    message: Json = {"id": common.new_id("msg_"), "type": "message", "role": "assistant", "model": body.model}
    message |= {"content": [], "stop_reason": None, "stop_sequence": None}
    if body.stream:
        return _stream(message, body, pieces)
    async for step in steps(pieces):
        if isinstance(step, Closed):
            message["content"].append(_content(step.block, body))
        elif isinstance(step, Finished):
            message |= _stop(body, step) | {"usage": _usage(step.usage)}
    return message


async def _stream(message: Json, body: Request, pieces: Pieces) -> Frames:
    async for step in steps(pieces):
        match step:
            case PromptInfo():
                usage = {"input_tokens": step.length, "output_tokens": 0}
                yield {"type": "message_start", "message": message | {"usage": usage}}
            case Opened(block):
                yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, body)}
            case Grew(block) if _is_hidden(block, body):
                yield {"type": "ping"}  # clients give up on a stream that stays silent
            case Grew(block, text):
                kind, key = _DELTAS[block.kind]
                yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
            case Closed(block):
                if _is_hidden(block, body):
                    delta = {"type": "signature_delta", "signature": signature(block.text)}
                    yield {"type": "content_block_delta", "index": block.index, "delta": delta}
                yield {"type": "content_block_stop", "index": block.index}
            case Finished():
                yield {"type": "message_delta", "delta": _stop(body, step), "usage": _usage(step.usage)}
                yield {"type": "message_stop"}


def _is_hidden(block: Block, body: Request) -> bool:
    return block.kind == "reasoning" and body.thinking.display == "omitted"


def _content(block: Block, body: Request) -> Json:
    if block.call:
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": msgspec.Raw(block.text or "{}"),
        }
    if _is_hidden(block, body):
        return {"type": "thinking", "thinking": "", "signature": block.text and signature(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _stop(body: Request, end: Finished) -> Json:
    if end.reason == "stop" and end.stop_text in (body.stop_sequences or ()):
        return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_text}
    limit = "max_tokens" if end.usage.completion_tokens == body.max_tokens else "model_context_window_exceeded"
    reason = {"stop": "end_turn", "tool_calls": "tool_use", "length": limit}[end.reason]
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.uncached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


async def count_tokens(ctx: RequestContext, body: Conversation) -> Json:
    prompt = await ctx.ask(body.model, await ctx.work(body.render), PromptInfo)
    return {"input_tokens": prompt.length}


routes = [route("POST", "/v1/messages", create), route("POST", "/v1/messages/count_tokens", count_tokens)]
