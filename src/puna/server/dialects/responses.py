"""OpenAI's responses, without stored state: each request brings its whole conversation."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Literal

import msgspec

from puna.calls import call_entry
from puna.errors import PunaError, RequestError
from puna.server.dialects import chats, common
from puna.server.dialects.blocks import Block, Closed, Grew, Opened, steps
from puna.server.dialects.chats import Effort, Function, Mode
from puna.server.dialects.common import stated
from puna.server.dialects.openai import CacheOptions, Format, StreamOptions
from puna.server.dialects.sampling import TopCount
from puna.server.engines.messages import End, Generate, Json, Render, Start
from puna.server.exchange import Events, Exchange, route
from puna.server.fields import EMPTY, NEVER, Fields, Positive
from puna.server.streams import Frames

Summary = Literal["auto", "concise", "detailed"]

_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class Part(Fields):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "input_image"]
    text: str | None = None
    image_url: str | None = None

    refused = {"file_id": NEVER}

    def __post_init__(self) -> None:
        if self.type != "input_image" and self.text is None:
            raise ValueError("Object missing required field `text`")

    @property
    def url(self) -> str | None:
        return chats.inline(self.image_url or "") if self.type == "input_image" else None


class Item(Fields):
    """One struct for all types, since a message may leave its type out."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = "{}"
    output: str | list[Part] | None = None

    refused = {"encrypted_content": EMPTY}

    def plain(self) -> Json:
        match self.type:
            case "reasoning":
                return {"role": "assistant", "reasoning_content": chats.content_of(self.content or self.summary)}
            case "function_call":
                return {"role": "assistant", "tool_calls": [call_entry(self.call_id, self.name, self.arguments)]}
            case "function_call_output":
                return {"role": "tool", "tool_call_id": self.call_id, "content": chats.content_of(self.output)}
        if self.role is None:
            raise RequestError("a message in input has no role; give it one")
        return {"role": self.role, "content": chats.content_of(self.content)}


class Tool(Function, kw_only=True):
    type: Literal["function"]


class NamedTool(Fields, tag="function"):
    name: str

    def limits(self) -> tuple[str, list[str]]:
        return "required", [self.name]


class AllowedTools(Fields, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]

    def limits(self) -> tuple[str, list[str]]:
        return self.mode, [tool.name for tool in self.tools]


class Reasoning(Fields):
    effort: Effort | None = None
    summary: Summary | None = None
    generate_summary: Summary | None = None  # its older name

    refused = {"context": ("auto",), "mode": ("standard",), "experimental": EMPTY}


class Text(Fields):
    format: Format | None = None

    refused = {"verbosity": ("medium",)}


class Request(Fields):
    model: str = ""
    input: str | list[Item] = []
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: TopCount = 0
    include: list[str] = []  # only log-probabilities exist here
    stream: bool = False
    text: Text = msgspec.field(default_factory=Text)
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    tools: list[Tool] = []
    tool_choice: Mode | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = {}
    stream_options: StreamOptions | None = None
    prompt_cache_options: CacheOptions | None = None

    refused = {
        **dict.fromkeys(["previous_response_id", "conversation", "store", "background", "context_management"], EMPTY),
        **dict.fromkeys(["prompt", "moderation", "background_options", "access_programs", "storage_routing"], NEVER),
        "prompt_cache_retention": ("in_memory",),
    }

    def messages(self) -> list[Json]:
        """The reasoning, text and calls of one reply are separate items, and become one message again."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            message, last = item.plain(), messages[-1] if messages else {}
            if not message["role"] == last.get("role") == "assistant":
                messages.append(message)
            elif item.type == "function_call":
                last.setdefault("tool_calls", []).extend(message["tool_calls"])
            elif message.keys() & last.keys() == {"role"}:
                last |= message
            else:
                messages.append(message)
        return [{"content": ""} | message for message in messages]

    def prompt_options(self) -> Json:
        tools = [tool.definition() for tool in self.tools]
        options = chats.tool_options(tools, self.tool_choice, self.parallel_tool_calls)
        return options | chats.reasoning_options(self.reasoning.effort)

    def options(self) -> Json:
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        sampling = stated(
            max_tokens=self.max_output_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            logprobs=self.top_logprobs if scored else None,
        )
        return self.prompt_options() | sampling | (self.text.format.options() if self.text.format else {})


_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "tool_choice", "tools", "top_p", "truncation"),
)


async def create(exchange: Exchange, body: Request) -> Json | Frames:
    drop = body.truncation == "auto"
    call = Generate(messages=body.messages(), options=body.options(), stream=body.stream, drop_turns=drop)
    events = await exchange.generate(body.model, call)
    response: Json = {name: getattr(body, name) for name in _ECHOED} | {
        "id": common.new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": body.model or exchange.resident.model.name,
        "status": "in_progress",
        "store": False,
        "output": [],
        **dict.fromkeys(["error", "incomplete_details", "usage"]),
    }
    frames = _frames(response, events, summarizes=bool(body.reasoning.summary or body.reasoning.generate_summary))
    return _numbered(response, frames) if body.stream else [frame async for frame in frames][-1]["response"]


async def _numbered(response: Json, frames: Frames) -> Frames:
    numbers = count()
    try:
        async for frame in frames:
            yield frame | {"type": f"response.{frame['type']}", "sequence_number": next(numbers)}
    except PunaError as error:
        failed = response | {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield {"type": "response.failed", "response": failed, "sequence_number": next(numbers)}


async def _frames(response: Json, events: Events, summarizes: bool) -> Frames:
    output: list[Json] = []
    async for step in steps(events):
        if isinstance(step, Start):
            yield {"type": "created", "response": response}
            yield {"type": "in_progress", "response": response}
        elif isinstance(step, End):
            ended = response | _ending(step) | {"output": output}
            yield {"type": ended["status"], "response": ended}
        else:
            id_ = f"{_ID_PREFIXES[step.block.kind]}_{response['id'].removeprefix('resp_')}{step.block.index}"
            in_summary = summarizes and step.block.kind == "reasoning"
            for frame in map(_as_summary, _block_frames(step, id_)) if in_summary else _block_frames(step, id_):
                yield frame | {"output_index": step.block.index}
            if isinstance(step, Closed):
                output.append(frame["item"])


def _as_summary(frame: Json) -> Json:
    """A client that asks for a summary looks for the reasoning there, and gets all of it."""

    def retyped(part: Json) -> Json:
        return part | {"type": "summary_text"}

    if item := frame.get("item"):
        return frame | {"item": item | {"summary": list(map(retyped, item["content"])), "content": []}}
    kind = "reasoning_summary_" + frame["type"].partition("_")[2]
    moved = {name.replace("content_index", "summary_index"): value for name, value in frame.items()}
    return moved | stated(type=kind, part=retyped(frame["part"]) if "part" in frame else None)


def _block_frames(step: Opened | Grew | Closed, id_: str) -> Iterator[Json]:
    block = step.block
    place, stream = {"item_id": id_} | ({} if block.call else {"content_index": 0}), _STREAMS[block.kind]
    if isinstance(step, Opened):
        yield {"type": "output_item.added", "item": _item(step, id_)}
        if not block.call:
            yield {"type": "content_part.added", "part": _part(block), **place}
        return
    scored = step if isinstance(step, Grew) else block
    logprobs = {"logprobs": list(map(common.logprob, scored.logprobs))} if block.kind == "text" else {}
    if isinstance(step, Grew):
        yield {"type": f"{stream}.delta", "delta": step.text, **place, **logprobs}
        return
    if block.call:
        yield {"type": f"{stream}.done", "arguments": block.text, "name": block.call.name, **place}
    else:
        yield {"type": f"{stream}.done", "text": block.text, **place, **logprobs}
        yield {"type": "content_part.done", "part": _part(block), **place}
    yield {"type": "output_item.done", "item": _item(step, id_)}


def _item(step: Opened | Closed, id_: str) -> Json:
    block, is_open = step.block, isinstance(step, Opened)
    item = {"id": id_, "status": "in_progress" if is_open else "completed" if block.whole else "incomplete"}
    if block.call:
        return {
            **item,
            "type": "function_call",
            "call_id": block.call.id,
            "name": block.call.name,
            "arguments": block.text,
        }
    kind: Json = (
        {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
    )
    return {**item, **kind, "content": [] if is_open else [_part(block)]}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    logprobs = list(map(common.logprob, block.logprobs))
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}


def _ending(end: End) -> Json:
    usage = {
        "input_tokens": end.prompt_tokens,
        "input_tokens_details": {"cached_tokens": end.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": end.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
        "total_tokens": end.prompt_tokens + end.completion_tokens,
    }
    if end.reason == "length":
        return {"usage": usage, "status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    return {"usage": usage, "status": "completed", "completed_at": int(time.time())}


async def input_tokens(exchange: Exchange, body: Request) -> Json:
    start = await exchange.ask(body.model, Render(messages=body.messages(), options=body.prompt_options()), Start)
    return {"object": "response.input_tokens", "input_tokens": start.prompt_tokens}


routes = [route("POST", "/v1/responses", create), route("POST", "/v1/responses/input_tokens", input_tokens)]
