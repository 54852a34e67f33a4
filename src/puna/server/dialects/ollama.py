"""Ollama's generate and chat."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Literal

import msgspec

from puna.errors import RequestError
from puna.results import FinishReason, Usage
from puna.server.dialects import chats, common
from puna.server.dialects.chats import ToolCall
from puna.server.dialects.common import stated
from puna.server.dialects.sampling import TopCount, stated_options, with_options
from puna.server.dialects.tools import Tool, Toolbox
from puna.server.durations import seconds
from puna.server.fields import EMPTY, Count, Fields
from puna.server.messages import Complete, Json, PromptInfo, ServedPiece
from puna.server.pool.loaded_model import LoadPreferences
from puna.server.request_context import Pieces, RequestContext, route
from puna.server.streams import Frames
from puna.tool_calls import ToolCallDelta, merged


@with_options("ollama")
class Options(Fields):
    repeat_penalty: float | None = None
    stop: str | list[str] | None = None
    num_predict: Annotated[int, msgspec.Meta(ge=-2)] | None = None
    num_ctx: Count | None = None
    num_thread: Count = 0
    num_gpu: Annotated[int, msgspec.Meta(ge=-1)] = -1
    draft_num_predict: Count | None = None

    hints = {
        **dict.fromkeys(["logits_all", "vocab_only", "embedding_only"], EMPTY),
        "tfs_z": (1,),
        "penalize_newline": (True,),
    }

    def __post_init__(self) -> None:
        if self.repeat_penalty == 0:  # LiteLLM sends a frequency_penalty under this name, and 0 is none
            self.repeat_penalty = 1

    @property
    def unlimited(self) -> bool:
        return self.num_predict is not None and self.num_predict < 0

    def unheeded(self) -> list[str]:
        return ["num_gpu"] if self.num_gpu > 0 else []

    def loading(self) -> Json:
        """Threads that wait by spinning must each have a processor."""
        return stated(
            num_ctx=self.num_ctx,
            num_thread=min(self.num_thread, os.cpu_count() or 1) or None,
            num_gpu=0 if self.num_gpu == 0 else None,
            draft_num_predict=self.draft_num_predict,
        )


class ModelRequest(Fields):
    model: str
    keep_alive: str | float | None = None
    options: Options = msgspec.field(default_factory=Options)

    @property
    def preferences(self) -> LoadPreferences:
        return LoadPreferences(None if self.keep_alive is None else seconds(self.keep_alive), self.options.loading())


class Request(ModelRequest):
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0
    cache_salt: str = ""

    refused = dict.fromkeys(["template", "_debug_render_only"], EMPTY)
    hints = dict.fromkeys(["shift", "width", "height", "steps"], EMPTY)

    def __post_init__(self) -> None:
        if self.think in ("true", "false", ""):  # settings pages give everything as text
            self.think = {"true": True, "false": False}.get(str(self.think))

    def unheeded(self) -> list[str]:
        return [] if isinstance(self.think, bool) or self.think in chats.EFFORTS else ["think"]

    def writing_options(self) -> Json:
        return stated_options(self.options) | stated(
            windowed_penalties=True,
            max_context=self.options.num_ctx or None,
            schema=None if self.format == "" else self.format,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )

    def chat_options(self) -> Json:
        thinking = chats.reasoning_options(self.think) if isinstance(self.think, str) else stated(reasoning=self.think)
        return self.writing_options() | thinking


class Prompt(Request):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    context: list[int] = []
    raw: bool = False
    images: list[str] = []

    def unheeded(self) -> list[str]:
        """Thinking is switched by the template."""
        return ["think"] if self.think and (self.raw or self.suffix) else super().unheeded()

    def call(self) -> Complete:
        images = list(map(chats.data_url, self.images))
        if images and self.context:
            raise RequestError("context is only tokens, so it cannot go with images; use /api/chat")
        if not self.raw and not self.suffix:
            messages = [{"role": "system", "content": self.system}] if self.system else []
            messages.append({"role": "user", "content": self.prompt})
            options = self.chat_options() | stated(images=images or None)
            return Complete(messages=messages, options=options, prefix_tokens=self.context, with_prompt=not images)
        if self.system or self.context:
            raise RequestError("system and context need the template, so they cannot go with raw or suffix")
        prompt = re.sub(r"\[img-\d+\]", "<__media__>", self.prompt) if images else self.prompt
        options = self.writing_options() | stated(suffix=self.suffix or None, images=images or None)
        return Complete(prompts=[prompt], options=options)


class Message(Fields):
    role: str
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    images: list[str] | None = None

    def plain(self) -> Json:
        return stated(
            role=self.role.lower(),
            content=self.content or "",
            reasoning_content=self.thinking or None,
            images=list(map(chats.data_url, self.images or [])) or None,
            tool_calls=[call.plain() for call in self.tool_calls or []] or None,
            name=self.tool_name or None,
            tool_call_id=self.tool_call_id or None,
        )


class Chat(Request, dict=True):
    messages: list[Message] = []
    tools: list[Tool] = []

    refused = {**Request.refused, "images": EMPTY}  # they belong in a message

    def unheeded(self) -> list[str]:
        return super().unheeded() + self.toolbox.unused

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools)

    def call(self) -> Complete:
        options = self.chat_options() | self.toolbox.options("auto", parallel=True)
        return Complete(
            messages=[each.plain() for each in self.messages], options=options, truncate_history=self.truncate
        )


async def generate(ctx: RequestContext, body: Prompt) -> Json | Frames:
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(ctx, body) | {"response": ""}
    return await _answer(ctx, body, lambda piece: stated(response=piece.text, thinking=piece.reasoning or None))


async def chat(ctx: RequestContext, body: Chat) -> Json | Frames:
    if not body.messages:
        return await _load_or_unload(ctx, body) | {"message": {"role": "assistant", "content": ""}}
    return await _answer(ctx, body, _message)


def _message(piece: ServedPiece) -> Json:
    calls = [
        {"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": msgspec.Raw(call.arguments)}}
        for call in piece.tool_calls
    ]
    message = stated(role="assistant", content=piece.text, thinking=piece.reasoning or None, tool_calls=calls or None)
    return {"message": message}


async def _load_or_unload(ctx: RequestContext, body: Request) -> Json:
    if unloads := body.preferences.keep_alive == 0:
        ctx.server.pool.unload((await ctx.find(body.model)).name)
    else:
        await ctx.use(body.model, body.preferences)
    return _head(body) | {"done": True, "done_reason": "unload" if unloads else "load"}


async def _answer(ctx: RequestContext, body: Prompt | Chat, content: Callable[[ServedPiece], Json]) -> Json | Frames:
    call = msgspec.structs.replace(await ctx.work(body.call), stream=body.stream, unlimited=body.options.unlimited)
    lines = _lines(ctx, body, await ctx.generate(body.model, call, body.preferences), content)
    if (body.options.num_ctx or 0) > ctx.loaded.info.context:
        ctx.unused.append("options.num_ctx")
    return lines if body.stream else [line async for line in lines][-1]


async def _lines(ctx: RequestContext, body: Request, pieces: Pieces, content: Callable[[ServedPiece], Json]) -> Frames:
    """Ollama gives a tool call whole, and ends a stream with a line that has only the figures."""
    prompt = PromptInfo(length=0)
    prompt_ids = list[int]()
    reply_ids = list[int]()
    unfinished = list[ToolCallDelta]()
    async for piece in pieces:
        prompt = piece.prompt_info or prompt
        prompt_ids += piece.prompt
        reply_ids += piece.tokens
        if piece.tool_calls:
            calls = merged(unfinished + piece.tool_calls)
            unfinished = [call for call in calls if not call.done]
            piece = replace(piece, tool_calls=[call for call in calls if call.done])
        line = content(piece) | stated(logprobs=common.logprobs(piece.logprobs_json) or None)
        if body.stream and (piece.text or piece.reasoning or piece.tool_calls or piece.logprobs_json):
            yield _head(body) | line | {"done": False}
        if piece.finish_reason and piece.usage:
            line = content(ServedPiece("", [], [])) if body.stream else line
            more = stated(
                context=prompt_ids + reply_ids if prompt_ids else None, dropped_messages=prompt.dropped_messages or None
            )
            yield _head(body) | line | _figures(ctx, piece.finish_reason, piece.usage) | more


def _head(body: Request) -> Json:
    return {"model": body.model, "created_at": datetime.now(UTC)}


def _figures(ctx: RequestContext, reason: FinishReason, usage: Usage) -> Json:
    return durations(ctx) | {
        "done": True,
        "done_reason": "length" if reason == "length" else "stop",
        "prompt_eval_count": usage.prompt_tokens,
        "prompt_eval_duration": _nanoseconds(usage.prompt_seconds),
        "eval_count": usage.completion_tokens,
        "eval_duration": _nanoseconds(usage.completion_seconds),
    }


def durations(ctx: RequestContext) -> Json:
    total = time.perf_counter() - ctx.began
    return {"total_duration": _nanoseconds(total), "load_duration": _nanoseconds(ctx.load_seconds)}


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


routes = [route("POST", "/api/generate", generate), route("POST", "/api/chat", chat)]
