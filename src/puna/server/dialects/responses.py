"""OpenAI's responses, without stored state: each request brings its whole conversation."""

import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import count
from typing import Any, Literal

import msgspec

from puna.errors import PunaError
from puna.server.dialects import chats, common
from puna.server.dialects.blocks import Block, Closed, Finished, Grew, Opened, steps
from puna.server.dialects.chats import Part
from puna.server.dialects.common import stated
from puna.server.dialects.custom_calls import with_text_input
from puna.server.dialects.openai import CacheOptions, Format, StreamOptions
from puna.server.dialects.sampling import TopCount, stated_options, with_options
from puna.server.dialects.tools import HOSTED, SEARCH, Mode, OfferedTool, Tool, Toolbox, ToolChoice
from puna.server.fields import EMPTY, NEVER, Fields, Positive
from puna.server.messages import Complete, Json, PromptInfo, Render
from puna.server.request_context import Pieces, RequestContext, route
from puna.server.streams import Frames
from puna.tool_calls import call_entry

_STREAMS = {"reasoning": "reasoning_text", "text": "output_text"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_LOGPROBS = "message.output_text.logprobs"
# What OpenAI's own servers did in a conversation that began there. They hold no results that a model could read.
_FOREIGN = ("web_search_call", "mcp_list_tools", "image_generation_call")


class Item(Fields):
    """One struct for all types, since a message may leave its type out."""

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "tool_search_call",
        "tool_search_output",
        "additional_tools",
    ] = "message"
    id: str | None = None  # this and the next two only label an earlier output
    status: str | None = None
    execution: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: Any = None
    input: str = ""
    output: str | list[Part] | None = None
    tools: list[Tool] = []

    hints = {"encrypted_content": EMPTY}
    left_out = {"tools": HOSTED}

    def __post_init__(self) -> None:
        if self.type == "message":
            if self.role is None:
                raise ValueError("a message needs a role")
            chats.check_content(self.role, self.content)

    def plain(self, toolbox: Toolbox) -> Json:
        match self.type:
            case "reasoning":
                return {"role": "assistant", "reasoning_content": chats.text_of(self.content or self.summary)}
            case "function_call" | "custom_tool_call" | "tool_search_call":
                name = toolbox.flat_name(SEARCH if self.type == "tool_search_call" else self.name, self.namespace)
                arguments = {"input": self.input} if self.type == "custom_tool_call" else self.arguments
                return {"role": "assistant", "tool_calls": [call_entry(self.call_id, name, arguments)]}
            case "function_call_output" | "custom_tool_call_output":
                return stated(role="tool", tool_call_id=self.call_id, content=chats.content_of(self.output))
            case "tool_search_output":
                found = toolbox.load(toolbox.add(self.tools, deferred=True))
                return stated(role="tool", tool_call_id=self.call_id, content=found or "No tools were found.")
        return {"role": self.role, "content": chats.content_of(self.content)}


class Reasoning(Fields):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None  # its older name

    hints = {"context": ("auto",), "mode": ("standard",), "experimental": EMPTY}

    @property
    def summarizes(self) -> bool:
        return (self.summary or self.generate_summary) not in (None, "none")

    def unheeded(self) -> list[str]:
        return [] if self.effort in chats.EFFORTS else ["effort"]


class Text(Fields):
    format: Format | None = None

    hints = {"verbosity": ("medium",)}


@with_options("responses")
class Request(Fields, dict=True):
    model: str = ""
    input: str | list[Item] = []
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    cache_salt: str = ""
    top_logprobs: TopCount = 0
    include: list[str] = []
    stream: bool = False
    text: Text = msgspec.field(default_factory=Text)
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    tools: list[Tool] = []
    tool_choice: Mode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = {}
    stream_options: StreamOptions | None = None
    prompt_cache_options: CacheOptions | None = None

    refused = {
        **dict.fromkeys(["previous_response_id", "conversation", "background"], EMPTY),
        **dict.fromkeys(["prompt", "moderation"], NEVER),
    }
    hints = {"store": EMPTY, "context_management": EMPTY, "prompt_cache_retention": ("in_memory",)}
    left_out = {"tools": HOSTED, "input": _FOREIGN}

    def unheeded(self) -> list[str]:
        return self.toolbox.unused + [f"include.{name}" for name in self.include if name != _LOGPROBS]

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @cached_property
    def toolbox(self) -> Toolbox:
        tools = [*self.tools, *(tool for item in self.items if item.type == "additional_tools" for tool in item.tools)]
        # Only a search that the client runs can load a deferred tool. Without one, all the tools are listed.
        return Toolbox(tools, defers=any(tool.type == SEARCH and not tool.is_hosted for tool in tools))

    def render(self) -> Render:
        """Reading the items loads the deferred tools that searches found, so they come before the options."""
        toolbox = self.toolbox
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += _joined(item.plain(toolbox) for item in self.items if item.type != "additional_tools")
        options = toolbox.options(self.tool_choice, self.parallel_tool_calls)
        return Render(messages=messages, options=options | chats.reasoning_options(self.reasoning.effort))

    def options(self) -> Json:
        scored = self.top_logprobs or _LOGPROBS in self.include
        sampling = stated_options(self) | stated(logprobs=self.top_logprobs if scored else None)
        return sampling | (self.text.format.options() if self.text.format else {})


def _joined(items: Iterable[Json]) -> list[Json]:
    """The reasoning, text and calls of one reply are separate items, and become one message again."""
    messages: list[Json] = []
    for item in items:
        last = messages[-1] if messages else {}
        if not item["role"] == last.get("role") == "assistant":
            messages.append(item)
        elif "tool_calls" in item:
            last.setdefault("tool_calls", []).extend(item["tool_calls"])
        elif item.keys() & last.keys() == {"role"}:
            last |= item
        else:
            messages.append(item)
    return [{"content": ""} | message for message in messages]


_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "tool_choice", "tools", "top_p", "truncation"),
)


async def create(ctx: RequestContext, body: Request) -> Json | Frames:
    prompt = await ctx.work(body.render)
    options = prompt.options | body.options()
    call = Complete(
        messages=prompt.messages, options=options, stream=body.stream, truncate_history=body.truncation == "auto"
    )
    pieces = with_text_input(await ctx.generate(body.model, call), body.toolbox)
    response: Json = {name: getattr(body, name) for name in _ECHOED} | {
        "id": common.new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": body.model or ctx.loaded.model.name,
        "status": "in_progress",
        "store": False,
        "output": [],
        **dict.fromkeys(["error", "incomplete_details", "usage"]),
    }
    frames = _frames(response, pieces, body.toolbox, body.reasoning.summarizes)
    return _numbered(response, frames) if body.stream else [frame async for frame in frames][-1]["response"]


async def _numbered(response: Json, frames: Frames) -> Frames:
    numbers = count()
    try:
        async for frame in frames:
            yield frame | {"type": f"response.{frame['type']}", "sequence_number": next(numbers)}
    except PunaError as error:
        failed = response | {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield {"type": "response.failed", "response": failed, "sequence_number": next(numbers)}


async def _frames(response: Json, pieces: Pieces, toolbox: Toolbox, summarizes: bool) -> Frames:
    output: list[Json] = []
    async for step in steps(pieces):
        if isinstance(step, PromptInfo):
            yield {"type": "created", "response": response}
            yield {"type": "in_progress", "response": response}
        elif isinstance(step, Finished):
            ended = response | _ending(step) | {"output": output}
            yield {"type": ended["status"], "response": ended}
        else:
            id_ = f"{_ID_PREFIXES[step.block.kind]}_{response['id'].removeprefix('resp_')}{step.block.index}"
            call = step.block.call
            frames = _call_frames(step, id_, toolbox[call.name]) if call else _text_frames(step, id_)
            for frame in map(_as_summary, frames) if summarizes and step.block.kind == "reasoning" else frames:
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


def _text_frames(step: Opened | Grew | Closed, id_: str) -> Iterator[Json]:
    block = step.block
    place = {"item_id": id_, "content_index": 0}
    item: Json = {"id": id_, "status": _status(step)}
    item |= {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
    scored = step if isinstance(step, Grew) else block
    logprobs = {"logprobs": common.logprobs(scored.logprobs)} if block.kind == "text" else {}
    match step:
        case Opened():
            yield {"type": "output_item.added", "item": item | {"content": []}}
            yield {"type": "content_part.added", "part": _part(block), **place}
        case Grew():
            yield {"type": f"{_STREAMS[block.kind]}.delta", "delta": step.text, **place, **logprobs}
        case Closed():
            yield {"type": f"{_STREAMS[block.kind]}.done", "text": block.text, **place, **logprobs}
            yield {"type": "content_part.done", "part": _part(block), **place}
            yield {"type": "output_item.done", "item": item | {"content": [_part(block)]}}


def _call_frames(step: Opened | Grew | Closed, id_: str, tool: OfferedTool) -> Iterator[Json]:
    stream, key = (
        ("custom_tool_call_input", "input") if tool.kind == "custom" else ("function_call_arguments", "arguments")
    )
    if isinstance(step, Opened):
        yield {"type": "output_item.added", "item": _call(step, id_, tool)}
    elif tool.kind != SEARCH:  # the API has no events for a search's arguments
        kind, said = ("delta", {"delta": step.text}) if isinstance(step, Grew) else ("done", {key: step.block.text})
        yield {"type": f"{stream}.{kind}", "item_id": id_, "name": tool.name, **said}
    if isinstance(step, Closed):
        yield {"type": "output_item.done", "item": _call(step, id_, tool)}


def _call(step: Opened | Closed, id_: str, tool: OfferedTool) -> Json:
    block = step.block
    item = {"id": id_, "status": _status(step), "call_id": block.call and block.call.id}
    if tool.kind == SEARCH:
        arguments = msgspec.Raw(block.text if item["status"] == "completed" else "{}")
        return {**item, "type": "tool_search_call", "execution": "client", "arguments": arguments}
    item |= stated(name=tool.name, namespace=tool.namespace)
    if tool.kind == "custom":
        return item | {"type": "custom_tool_call", "input": block.text}
    return item | {"type": "function_call", "arguments": block.text}


def _status(step: Opened | Grew | Closed) -> str:
    if not isinstance(step, Closed):
        return "in_progress"
    return "completed" if step.block.whole else "incomplete"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    logprobs = common.logprobs(block.logprobs)
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}


def _ending(end: Finished) -> Json:
    usage = {
        "input_tokens": end.usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": end.usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": end.usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": end.usage.reasoning_tokens},
        "total_tokens": end.usage.prompt_tokens + end.usage.completion_tokens,
    }
    if end.reason == "length":
        return {"usage": usage, "status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    return {"usage": usage, "status": "completed", "completed_at": int(time.time())}


async def input_tokens(ctx: RequestContext, body: Request) -> Json:
    prompt = await ctx.ask(body.model, await ctx.work(body.render), PromptInfo)
    return {"object": "response.input_tokens", "input_tokens": prompt.length}


routes = [route("POST", "/v1/responses", create), route("POST", "/v1/responses/input_tokens", input_tokens)]
