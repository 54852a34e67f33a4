"""Anthropic's messages."""

from typing import Literal

import msgspec

from puna.calls import call_entry
from puna.server.dialects import chats, common
from puna.server.dialects.blocks import Block, Closed, Grew, Opened, steps
from puna.server.dialects.common import stated
from puna.server.engines.messages import End, Generate, Json, Render, Start
from puna.server.exchange import Events, Exchange, route
from puna.server.fields import EMPTY, NEVER, Count, Fields
from puna.server.streams import Frames

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Text(Fields, tag="text"):
    text: str

    refused = {"citations": EMPTY}


class Source(Fields):
    type: Literal["base64"]
    data: str
    media_type: str | None = None  # the data says which it is


class Image(Fields, tag="image"):
    source: Source

    @property
    def url(self) -> str:
        return chats.data_url(self.source.data)


class Thought(Fields, tag="thinking"):
    thinking: str
    signature: str | None = None  # puna signs nothing, so there is nothing to check


class ToolUse(Fields, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolResult(Fields, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | Image] | None = None
    is_error: bool | None = None

    refused = {"status": ("completed",)}

    def plain(self) -> Json:
        content, mark = chats.content_of(self.content), "Error: " * bool(self.is_error)
        marked = mark + content if isinstance(content, str) else [{"type": "text", "text": mark}] * bool(mark) + content
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": marked}


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Text | Image | Thought | ToolUse | ToolResult]

    def plain(self) -> list[Json]:
        """Each tool result becomes a message of its own."""
        blocks = [Text(self.content)] if isinstance(self.content, str) else self.content
        results = [block.plain() for block in blocks if isinstance(block, ToolResult)]
        calls = [call_entry(block.id, block.name, block.input) for block in blocks if isinstance(block, ToolUse)]
        own = stated(
            role=self.role,
            content=chats.content_of([block for block in blocks if isinstance(block, Text | Image)]),
            reasoning_content="\n".join(block.thinking for block in blocks if isinstance(block, Thought)) or None,
            tool_calls=calls or None,
        )
        return results if results and len(results) == len(blocks) else [*results, own]


class Tool(Fields):
    name: str
    type: Literal["custom"] | None = None
    input_schema: Json | None = None
    description: str | None = None
    strict: bool | None = None

    refused = {**chats.TOOL_EXTRAS, "input_examples": EMPTY}

    def definition(self) -> Json:
        return chats.Function(self.name, self.description, self.input_schema, self.strict).definition()


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Fields):
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] | None = None


class Format(Fields):
    type: Literal["json_schema"]
    schema: Json


class Output(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class Conversation(Fields):
    model: str
    messages: list[Message]
    system: str | list[Text] = ""
    tools: list[Tool] = []
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking = msgspec.field(default_factory=Thinking)
    output_config: Output = msgspec.field(default_factory=Output)

    refused = {"container": NEVER, "diagnostics": EMPTY, "inference_geo": ("global",), "mcp_servers": EMPTY}

    def plain(self) -> list[Json]:
        system = [{"role": "system", "content": chats.text_of(self.system)}] if self.system else []
        return [*system, *(each for message in self.messages for each in message.plain())]

    def prompt_options(self) -> Json:
        choice = self.tool_choice
        return chats.reasoning_options(self.output_config.effort) | stated(
            tools=[tool.definition() for tool in self.tools],
            tool_choice={"any": "required", "tool": {"name": choice.name}}.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning={"enabled": True, "disabled": False}.get(self.thinking.type),
            reasoning_budget=self.thinking.budget_tokens,
        )


class Request(Conversation):
    max_tokens: Count | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    output_format: Format | None = None  # the older place of output_config.format
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def options(self) -> Json:
        format = self.output_config.format or self.output_format
        return self.prompt_options() | stated(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            schema=format and format.schema,
        )


async def create(exchange: Exchange, body: Request) -> Json | Frames:
    call = Generate(messages=body.plain(), options=body.options(), stream=body.stream)
    events = await exchange.generate(body.model, call)
    if body.thinking.display == "omitted":
        events = (msgspec.structs.replace(event, reasoning="") async for event in events)
    message: Json = {"id": common.new_id("msg_"), "type": "message", "role": "assistant", "model": body.model}
    message |= {"content": [], "stop_reason": None, "stop_sequence": None}
    if body.stream:
        return _stream(message, body, events)
    async for step in steps(events):
        if isinstance(step, Closed):
            message["content"].append(_content(step.block))
        elif isinstance(step, End):
            message |= _stop(body, step) | {"usage": _usage(step)}
    return message


async def _stream(message: Json, body: Request, events: Events) -> Frames:
    async for step in steps(events):
        match step:
            case Start():
                usage = {"input_tokens": step.prompt_tokens, "output_tokens": 0}
                yield {"type": "message_start", "message": message | {"usage": usage}}
            case Opened(block):
                yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
            case Grew(block, text):
                kind, key = _DELTAS[block.kind]
                yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
            case Closed(block):
                yield {"type": "content_block_stop", "index": block.index}
            case End():
                yield {"type": "message_delta", "delta": _stop(body, step), "usage": _usage(step)}
                yield {"type": "message_stop"}


def _content(block: Block) -> Json:
    if block.call:
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": msgspec.Raw(block.text or "{}"),
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _stop(body: Request, end: End) -> Json:
    if end.reason == "stop" and end.stop_text in (body.stop_sequences or ()):
        return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_text}
    limit = "max_tokens" if end.completion_tokens == body.max_tokens else "model_context_window_exceeded"
    reason = {"stop": "end_turn", "tool_calls": "tool_use", "length": limit}[end.reason]
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(end: End) -> Json:
    return {
        "input_tokens": end.read_tokens,
        "cache_read_input_tokens": end.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": end.completion_tokens,
    }


async def count_tokens(exchange: Exchange, body: Conversation) -> Json:
    start = await exchange.ask(body.model, Render(messages=body.plain(), options=body.prompt_options()), Start)
    return {"input_tokens": start.prompt_tokens}


routes = [route("POST", "/v1/messages", create), route("POST", "/v1/messages/count_tokens", count_tokens)]
