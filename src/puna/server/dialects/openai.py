"""OpenAI's chat completions, completions and models."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate
from typing import Annotated, Literal

import msgspec

from puna.errors import RequestError, UnsupportedError
from puna.results import Usage
from puna.server.dialects import chats, common
from puna.server.dialects.chats import Arguments, Part, ToolCall
from puna.server.dialects.common import stated
from puna.server.dialects.custom_calls import with_text_input
from puna.server.dialects.sampling import LlamaSampling, TopCount
from puna.server.dialects.tools import HOSTED, Mode, Tool, Toolbox, ToolChoice
from puna.server.fields import EMPTY, NEVER, Count, Fields, Positive
from puna.server.messages import Complete, Json, LogprobJson, Prompt, PromptInfo, Render, ServedPiece
from puna.server.request_context import Pieces, RequestContext, route
from puna.server.streams import Frames
from puna.store import StoredModel
from puna.tool_calls import ToolCallDelta, call_entry

_COMPLETION_TOKENS = 16  # the default that OpenAI documents


class Message(Fields):
    role: str  # the model's template decides which there are
    content: str | list[Part] | Json | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = []
    function_call: Arguments | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None

    refused = {"audio": NEVER}
    hints = {"annotations": EMPTY}

    def __post_init__(self) -> None:
        chats.check_content(self.role.lower(), self.content)
        if isinstance(self.content, dict) and self.role not in ("tool", "function"):
            raise ValueError("content must be text or a list of parts")

    def plain(self) -> Json:
        calls = [ToolCall(self.function_call)] if self.function_call else self.tool_calls
        content = json.dumps(self.content, ensure_ascii=False) if isinstance(self.content, dict) else self.content
        return stated(
            role="tool" if self.role == "function" and self.name else self.role,
            content=chats.content_of(content or self.refusal),
            name=self.name,
            tool_calls=[call.plain() for call in calls] or None,
            tool_call_id=self.tool_call_id,
            reasoning_content=self.reasoning_content or self.reasoning,
        )


class Schema(Fields):
    schema: Json = {}
    name: str | None = None  # it only labels the schema
    strict: bool | None = None


class Format(Schema, kw_only=True):
    """The schema is in `json_schema` for OpenAI's chat, and beside the type for its responses and for llama-server."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def options(self) -> Json:
        if self.type == "text":
            return {}
        given = self.json_schema or self
        return stated(schema=given.schema or ("json" if self.type == "json_object" else True), strict=given.strict)


class StreamOptions(Fields):
    include_usage: bool | None = None

    hints = {"include_obfuscation": EMPTY}


class CacheOptions(Fields):
    """The cache keeps what it has room for, so no lifetime can be promised."""

    hints = {"mode": ("implicit",), "prewarm": EMPTY}


class Request(LlamaSampling):
    response_format: Format | None = None
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    def options(self) -> Json:
        return super().options() | (self.response_format.options() if self.response_format else {})


class Chat(Request, kw_only=True, dict=True):
    messages: list[Message]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Tool] = []
    tool_choice: Mode | ToolChoice = "auto"
    functions: list[Tool] = []  # this and the next are the older forms of the last two
    function_call: Mode | ToolChoice | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning_budget_tokens: Annotated[int, msgspec.Meta(ge=-1)] = -1
    reasoning_budget_message: str | None = None
    chat_template_kwargs: Json = {}
    prompt_cache_options: CacheOptions | None = None

    refused = {
        **Request.refused,
        **dict.fromkeys(["audio", "moderation"], NEVER),
        "modalities": (["text"], []),
        "generation_prompt": EMPTY,
        "parse_tool_calls": (True,),
        "add_generation_prompt": (True,),
    }
    hints = {
        **Request.hints,
        **dict.fromkeys(["store", "reasoning_control"], EMPTY),
        "prompt_cache_retention": ("in_memory",),
        "verbosity": ("medium",),
        "reasoning_format": ("auto", "deepseek"),
    }
    left_out = {"tools": HOSTED}

    def __post_init__(self) -> None:
        if self.functions:
            if self.tools:
                raise ValueError("functions is the older form of tools, so give only one of them")
            self.tool_choice = self.function_call or self.tool_choice
            self.parallel_tool_calls = False

    def unheeded(self) -> list[str]:
        return self.toolbox.unused + ([] if self.reasoning_effort in chats.EFFORTS else ["reasoning_effort"])

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.functions or self.tools)

    def prompt_options(self) -> Json:
        options = chats.reasoning_options(self.reasoning_effort)
        options["template_variables"] = options.get("template_variables", {}) | self.chat_template_kwargs
        return options | self.toolbox.options(self.tool_choice, self.parallel_tool_calls)

    def options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        more = stated(
            max_tokens=self.max_completion_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            reasoning_budget=None if self.reasoning_budget_tokens < 0 else self.reasoning_budget_tokens,
            reasoning_message=self.reasoning_budget_message,
        )
        return super().options() | self.prompt_options() | more

    def render(self) -> Render:
        return Render(messages=[message.plain() for message in self.messages], options=self.prompt_options())


class Completion(Request):
    prompt: str | list[str | int | list[int]] = ""
    suffix: str = ""
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Positive | None = None

    def options(self) -> Json:
        options = super().options() | stated(logprobs=self.logprobs, suffix=self.suffix or None)
        if self.best_of not in (None, options.get("n", 1)):
            raise UnsupportedError("puna does not support the field best_of unless it equals n; leave it out")
        unstated = self.max_tokens is None and self.n_predict is None
        return options | {"max_tokens": _COMPLETION_TOKENS} if unstated else options


async def chat(ctx: RequestContext, body: Chat) -> Json | Frames:
    messages = await ctx.work(lambda: [message.plain() for message in body.messages])
    call = Complete(messages=messages, options=await ctx.work(body.options), stream=body.stream, slot=body.slot)
    pieces = await ctx.generate(body.model, call)
    pieces = with_text_input(pieces, body.toolbox) if body.tools else pieces
    head = _head(ctx, body, "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion")
    if body.stream:
        return _chunks(head, body, call, pieces, partial(_deltas, body, set()))
    return await _reply(head, call, pieces, partial(_message, body))


async def complete(ctx: RequestContext, body: Completion) -> Json | Frames:
    options = await ctx.work(body.options)
    prompts = await ctx.work(common.prompts_of, body.prompt)
    scored = body.echo and "logprobs" in options
    call = Complete(
        prompts=prompts,
        options=options,
        stream=body.stream,
        with_prompt=body.echo,
        score_prompt=scored,
        logprob_format="completions",
        slot=body.slot,
    )
    pieces = await ctx.generate(body.model, call)
    head = _head(ctx, body, "cmpl-", "text_completion")
    choice = _Texts(prompts, options.get("n", 1), body.echo)
    if body.stream:
        return _chunks(head, body, call, pieces, lambda piece: [choice(piece)])
    return await _reply(head, call, pieces, choice)


def _head(ctx: RequestContext, body: Request, prefix: str, kind: str) -> Json:
    model = body.model or ctx.loaded.model.name
    return {"id": common.new_id(prefix), "object": kind, "created": int(time.time()), "model": model}


async def _reply(head: Json, call: Complete, pieces: Pieces, choice: Callable[[ServedPiece], Json]) -> Json:
    choices = []
    usages: dict[int, Usage] = {}
    async for piece in pieces:
        choices.append(choice(piece))
        if piece.usage:
            usages[piece.choice] = piece.usage
    return head | {
        "choices": choices,
        "usage": _usage(call, usages),
        "timings": common.timings(usages[0]),
    }


async def _chunks(
    head: Json, body: Request, call: Complete, pieces: Pieces, choices: Callable[[ServedPiece], list[Json]]
) -> Frames:
    usages: dict[int, Usage] = {}
    head = head | {"usage": None} if body.stream_options.include_usage else head
    async for piece in pieces:
        for choice in choices(piece):
            timings = {"timings": common.timings(piece.usage)} if piece.usage and choice["finish_reason"] else {}
            yield head | {"choices": [choice]} | timings
        if piece.usage:
            usages[piece.choice] = piece.usage
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": _usage(call, usages), "timings": common.timings(usages[0])}


def _usage(call: Complete, usages: dict[int, Usage]) -> Json:
    """Each prompt counts once, however many choices it has."""
    firsts = [usage for choice, usage in usages.items() if choice % call.options.get("n", 1) == 0]
    prompt_tokens = sum(usage.prompt_tokens for usage in firsts)
    completion_tokens = sum(usage.completion_tokens for usage in usages.values())
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in firsts)},
        "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in usages.values())},
    }


def _choice(piece: ServedPiece, tokens: list[LogprobJson], reason: str | None, **content: Json) -> Json:
    logprobs = {"content": common.logprobs(tokens), "refusal": None} if tokens else None
    return {"index": piece.choice, **content, "logprobs": logprobs, "finish_reason": reason}


def _message(body: Chat, piece: ServedPiece) -> Json:
    calls = _calls(body, [_call(body, call) for call in piece.tool_calls])
    message = {"role": "assistant", "content": piece.text or (None if calls else ""), "refusal": None}
    message |= stated(reasoning_content=piece.reasoning or None) | calls
    return _choice(piece, piece.logprobs_json, _finish_reason(body, piece), message=message)


def _deltas(body: Chat, custom_calls: set[tuple[int, int]], piece: ServedPiece) -> list[Json]:
    """`custom_calls` gathers the choice and index of each call of a custom tool, whose later parts have no name."""
    calls = []
    for part in piece.tool_calls:
        key = piece.choice, part.index
        if part.id:
            calls.append({"index": part.index} | _call(body, part))
            custom_calls |= {key} if "custom" in calls[-1] else set()
        elif part.arguments:
            kind, name = ("custom", "input") if key in custom_calls else ("function", "arguments")
            calls.append({"index": part.index, kind: {name: part.arguments}})
    delta = stated(reasoning_content=piece.reasoning or None, content=piece.text or None) | _calls(body, calls)
    choices = [_choice(piece, [], None, delta={"role": "assistant", "content": ""})] if piece.prompt_info else []
    if delta or piece.logprobs_json:
        choices.append(_choice(piece, piece.logprobs_json, None, delta=delta))
    return [*choices, _choice(piece, [], _finish_reason(body, piece), delta={})] if piece.usage else choices


def _call(body: Chat, call: ToolCallDelta) -> Json:
    if body.toolbox[call.name].kind == "custom":
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": call.arguments}}
    return call_entry(call.id, call.name, call.arguments)


def _calls(body: Chat, calls: list[Json]) -> Json:
    """A request with `functions` gets its one call in the older form."""
    if not calls:
        return {}
    return {"function_call": calls[0]["function"]} if body.functions else {"tool_calls": calls}


def _finish_reason(body: Chat, piece: ServedPiece) -> str | None:
    reason = piece.finish_reason
    return "function_call" if body.functions and reason == "tool_calls" else reason


class _Texts:
    """Makes a completion's choices, and keeps count of where in its text each token begins."""

    def __init__(self, prompts: list[Prompt], n: int, echo: bool) -> None:
        self._prompts = prompts
        self._n = n
        self._echo = echo
        self._offsets = Counter[int]()

    def __call__(self, piece: ServedPiece) -> Json:
        text = piece.text
        tokens = piece.logprobs_json
        if piece.prompt_info and self._echo:
            prompt = self._prompts[piece.choice // self._n]
            text = (prompt if isinstance(prompt, str) else piece.prompt_info.text) + text
            tokens = piece.prompt_info.logprobs + tokens
        logprobs = self._logprobs(piece.choice, tokens) if tokens else None
        return {
            "index": piece.choice,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    def _logprobs(self, choice: int, tokens: list[LogprobJson]) -> Json:
        *offsets, self._offsets[choice] = accumulate(
            (len(token.text) for token in tokens), initial=self._offsets[choice]
        )
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": common.logprobs(tokens),
            "text_offset": offsets,
        }


async def input_tokens(ctx: RequestContext, body: Chat) -> Json:
    prompt = await ctx.ask(body.model, await ctx.work(body.render), PromptInfo)
    return {"object": "response.input_tokens", "input_tokens": prompt.length}


def _listed(model: StoredModel) -> Json:
    """With the fields of Anthropic's list too, which has the same path."""
    openai = {"id": model.name, "object": "model", "created": int(model.modified.timestamp()), "owned_by": model.origin}
    return openai | {"type": "model", "display_name": model.name, "created_at": model.modified, "lifecycle": "active"}


async def models(ctx: RequestContext) -> Json:
    listed = [_listed(model) for model in await asyncio.to_thread(ctx.server.catalog.models)]
    return {"object": "list", "data": listed, "has_more": False}


async def model(ctx: RequestContext) -> Json:
    return _listed(await ctx.find(ctx.request.path_params["name"]))


routes = [
    route("POST", "/v1/chat/completions", chat),
    route("POST", "/chat/completions", chat),
    route("POST", "/v1/chat/completions/input_tokens", input_tokens),
    route("POST", "/v1/completions", complete),
    route("GET", "/v1/models", models),
    route("GET", "/models", models),
    route("GET", "/v1/models/{name:path}", model),
]
