"""OpenAI's chat completions, completions and models."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import Annotated, Literal

import msgspec

from puna.calls import ToolCallDelta, call_entry
from puna.errors import RequestError, UnsupportedError
from puna.server.dialects import chats, common
from puna.server.dialects.chats import Effort, Mode, Tool, ToolCall
from puna.server.dialects.common import stated
from puna.server.dialects.sampling import LlamaSampling, TopCount
from puna.server.engines.messages import End, Event, Generate, Json, Prompt, Render, Start, Token
from puna.server.exchange import Events, Exchange, route
from puna.server.fields import EMPTY, NEVER, Count, Fields, Positive
from puna.server.streams import Frames
from puna.store import StoredModel

_COMPLETION_TOKENS = 16  # the default that OpenAI documents


class Text(Fields, tag="text"):
    text: str


class Url(Fields):
    url: str


class Image(Fields, tag="image_url"):
    image_url: Url | str

    @property
    def url(self) -> str:
        return chats.inline(self.image_url if isinstance(self.image_url, str) else self.image_url.url)


class Message(Fields):
    role: str  # the model's template decides which there are
    content: str | list[Text | Image] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None

    refused = {"audio": NEVER, "function_call": NEVER}

    def plain(self) -> Json:
        return stated(
            role=self.role,
            content=chats.content_of(self.content or self.refusal),
            name=self.name,
            tool_calls=[call.plain() for call in self.tool_calls or []] or None,
            tool_call_id=self.tool_call_id,
            reasoning_content=self.reasoning_content or self.reasoning,
        )


class Name(Fields):
    name: str


class NamedTool(Fields, tag="function"):
    function: Name

    def limits(self) -> tuple[str, list[str]]:
        return "required", [self.function.name]


class Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class AllowedTools(Fields, tag="allowed_tools"):
    allowed_tools: Allowed

    def limits(self) -> tuple[str, list[str]]:
        return self.allowed_tools.mode, [tool.function.name for tool in self.allowed_tools.tools]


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

    refused = {"include_obfuscation": EMPTY}


class CacheOptions(Fields):
    """The cache keeps what it has room for, so no lifetime can be promised."""

    refused = {"mode": ("implicit",), "prewarm": EMPTY, "ttl": NEVER, "comparison_response_id": NEVER}


class Request(LlamaSampling):
    response_format: Format | None = None
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    def options(self) -> Json:
        return super().options() | (self.response_format.options() if self.response_format else {})


class Chat(Request, kw_only=True):
    messages: list[Message]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Tool] = []
    tool_choice: Mode | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning_budget_tokens: Annotated[int, msgspec.Meta(ge=-1)] = -1
    reasoning_budget_message: str | None = None
    chat_template_kwargs: Json = {}
    prompt_cache_options: CacheOptions | None = None

    refused = {
        **Request.refused,
        **dict.fromkeys(["audio", "moderation", "web_search_options"], NEVER),
        **dict.fromkeys(["functions", "function_call", "store", "reasoning_control", "generation_prompt"], EMPTY),
        "modalities": (["text"],),
        "prompt_cache_retention": ("in_memory",),
        "verbosity": ("medium",),
        "reasoning_format": ("auto", "deepseek"),
        "parse_tool_calls": (True,),
        "add_generation_prompt": (True,),
    }

    def prompt_options(self) -> Json:
        tools = [tool.function.definition() for tool in self.tools]
        options = chats.reasoning_options(self.reasoning_effort)
        options["template_variables"] = options.get("template_variables", {}) | self.chat_template_kwargs
        return options | chats.tool_options(tools, self.tool_choice, self.parallel_tool_calls)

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


async def chat(exchange: Exchange, body: Chat) -> Json | Frames:
    messages = [message.plain() for message in body.messages]
    call = Generate(messages=messages, options=body.options(), stream=body.stream, slot=body.slot)
    events = await exchange.generate(body.model, call)
    head = _head(exchange, body, "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion")
    return _chunks(head, body, call, events, _deltas) if body.stream else await _reply(head, call, events, _message)


async def complete(exchange: Exchange, body: Completion) -> Json | Frames:
    options, prompts = body.options(), common.prompts_of(body.prompt)
    scored = body.echo and "logprobs" in options
    call = Generate(
        prompts=prompts, options=options, stream=body.stream, with_prompt=body.echo, score_prompt=scored, slot=body.slot
    )
    events = await exchange.generate(body.model, call)
    head, choice = _head(exchange, body, "cmpl-", "text_completion"), _Texts(prompts, options.get("n", 1), body.echo)
    if body.stream:
        return _chunks(head, body, call, events, lambda event: [choice(event)])
    return await _reply(head, call, events, choice)


def _head(exchange: Exchange, body: Request, prefix: str, kind: str) -> Json:
    model = body.model or exchange.resident.model.name
    return {"id": common.new_id(prefix), "object": kind, "created": int(time.time()), "model": model}


async def _reply(head: Json, call: Generate, events: Events, choice: Callable[[Event], Json]) -> Json:
    choices = [event async for event in events]
    ends = {event.choice: event.end for event in choices if event.end}
    return head | {
        "choices": list(map(choice, choices)),
        "usage": _usage(call, ends),
        "timings": common.timings(ends[0]),
    }


async def _chunks(
    head: Json, body: Request, call: Generate, events: Events, choices: Callable[[Event], list[Json]]
) -> Frames:
    ends: dict[int, End] = {}
    head = head | {"usage": None} if body.stream_options.include_usage else head
    async for event in events:
        for choice in choices(event):
            timings = {"timings": common.timings(event.end)} if event.end and choice["finish_reason"] else {}
            yield head | {"choices": [choice]} | timings
        if event.end:
            ends[event.choice] = event.end
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": _usage(call, ends), "timings": common.timings(ends[0])}


def _usage(call: Generate, ends: dict[int, End]) -> Json:
    """Each prompt counts once, however many choices it has."""
    firsts = [end for choice, end in ends.items() if choice % call.options.get("n", 1) == 0]
    read, written = sum(end.prompt_tokens for end in firsts), sum(end.completion_tokens for end in ends.values())
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(end.cached_tokens for end in firsts)},
        "completion_tokens_details": {"reasoning_tokens": sum(end.reasoning_tokens for end in ends.values())},
    }


def _choice(event: Event, tokens: list[Token], reason: str | None, **content: Json) -> Json:
    logprobs = {"content": list(map(common.logprob, tokens)), "refusal": None} if tokens else None
    return {"index": event.choice, **content, "logprobs": logprobs, "finish_reason": reason}


def _message(event: Event) -> Json:
    calls = [call_entry(call.id, call.name, call.arguments) for call in event.calls]
    message = {"role": "assistant", "content": event.text or (None if calls else ""), "refusal": None}
    more = stated(reasoning_content=event.reasoning or None, tool_calls=calls or None)
    return _choice(event, event.logprobs, event.end.reason if event.end else None, message=message | more)


def _deltas(event: Event) -> list[Json]:
    calls = [_call_delta(part) for part in event.calls if part.id or part.arguments]
    delta = stated(reasoning_content=event.reasoning or None, content=event.text or None, tool_calls=calls or None)
    choices = [_choice(event, [], None, delta={"role": "assistant", "content": ""})] if event.start else []
    if delta or event.logprobs:
        choices.append(_choice(event, event.logprobs, None, delta=delta))
    return [*choices, _choice(event, [], event.end.reason, delta={})] if event.end else choices


def _call_delta(part: ToolCallDelta) -> Json:
    rest = {"function": {"arguments": part.arguments}}
    return {"index": part.index} | (call_entry(part.id, part.name, part.arguments) if part.id else rest)


class _Texts:
    """Makes a completion's choices, and keeps count of where in its text each token begins."""

    def __init__(self, prompts: list[Prompt], n: int, echo: bool) -> None:
        self._prompts, self._n, self._echo = prompts, n, echo
        self._offsets = Counter[int]()

    def __call__(self, event: Event) -> Json:
        text, tokens = event.text, event.logprobs
        if event.start and self._echo:
            prompt = self._prompts[event.choice // self._n]
            text, tokens = (
                (prompt if isinstance(prompt, str) else event.start.text) + text,
                event.start.logprobs + tokens,
            )
        logprobs = self._logprobs(event.choice, tokens) if tokens else None
        return {
            "index": event.choice,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": event.end.reason if event.end else None,
        }

    def _logprobs(self, choice: int, tokens: list[Token]) -> Json:
        *offsets, self._offsets[choice] = accumulate(
            (len(token.text) for token in tokens), initial=self._offsets[choice]
        )
        # The alternatives include the token itself. Where several have the same text, the likeliest stands.
        tops = [{other.text: other.logprob for other in [token, *reversed(token.top)]} for token in tokens]
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else top for token, top in zip(tokens, tops)],
            "text_offset": offsets,
        }


async def input_tokens(exchange: Exchange, body: Chat) -> Json:
    start = await exchange.ask(body.model, body.render(), Start)
    return {"object": "response.input_tokens", "input_tokens": start.prompt_tokens}


def _listed(model: StoredModel) -> Json:
    """With the fields of Anthropic's list too, which has the same path."""
    openai = {"id": model.name, "object": "model", "created": int(model.modified.timestamp()), "owned_by": model.origin}
    return openai | {"type": "model", "display_name": model.name, "created_at": model.modified, "lifecycle": "active"}


async def models(exchange: Exchange) -> Json:
    listed = [_listed(model) for model in await asyncio.to_thread(exchange.server.catalog.models)]
    return {"object": "list", "data": listed, "has_more": False}


async def model(exchange: Exchange) -> Json:
    return _listed(await exchange.find(exchange.request.path_params["name"]))


routes = [
    route("POST", "/v1/chat/completions", chat),
    route("POST", "/chat/completions", chat),
    route("POST", "/v1/chat/completions/input_tokens", input_tokens),
    route("POST", "/v1/completions", complete),
    route("GET", "/v1/models", models),
    route("GET", "/models", models),
    route("GET", "/v1/models/{name:path}", model),
]
