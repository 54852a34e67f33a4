"""llama-server's own routes."""

import asyncio
import time
from functools import reduce
from typing import Annotated, Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

import puna
from puna import store
from puna.errors import RequestError
from puna.files import home
from puna.options.generation import GenerateKeywords
from puna.options.table import by_alias
from puna.server import messages as m
from puna.server.dialects import chats, common
from puna.server.dialects.openai import Chat
from puna.server.dialects.sampling import SAMPLERS, LlamaSampling, Lora
from puna.server.errors import BusyError
from puna.server.fields import Fields, Listing
from puna.server.guards import Right
from puna.server.messages import SLOTS, Json, PromptInfo, ServedPiece
from puna.server.request_context import Pieces, RequestContext, route
from puna.server.streams import Frames, list_response

_NAMES = {option.name: alias for alias, option in by_alias(GenerateKeywords, "llama-server").items()}
_Path = Annotated[str, msgspec.Meta(max_length=256)]
_REPEATED_BYTES = 4096  # the largest setting that is given back with every choice


class Request(LlamaSampling):
    return_tokens: bool = False
    response_fields: Annotated[list[_Path], msgspec.Meta(max_length=256)] = []

    def options(self) -> Json:
        return super().options() | {"windowed_penalties": True}


class Illustrated(Fields):
    prompt_string: str
    multimodal_data: list[str] = []


class Completion(Request, kw_only=True):
    prompt: str | list[str | int | list[str | int]] | Illustrated


class Extra(Fields):
    text: str
    filename: str = "tmp"


class Infill(Request):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[Extra] = []
    prompt: str = ""


class Text(Fields):
    content: str
    model: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Tokens(Fields):
    tokens: list[int]
    model: str = ""


class SlotFile(Fields):
    model: str = ""
    cache_salt: str = ""
    filename: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}\Z")] | None = None


class Scales(Listing):
    lora: list[Lora]


async def complete(ctx: RequestContext, body: Completion) -> Json | list[Json] | Frames:
    if isinstance(body.prompt, Illustrated):
        images: list[str] = await ctx.work(list, map(chats.data_url, body.prompt.multimodal_data))
        return await _answer(ctx, body, [body.prompt.prompt_string], {"images": images})
    return await _answer(ctx, body, await ctx.work(common.prompts_of, body.prompt), {})


async def infill(ctx: RequestContext, body: Infill) -> Json | list[Json] | Frames:
    files = [(each.filename, each.text) for each in body.input_extra]
    around = {"suffix": body.input_suffix, "middle": body.prompt, "files": files}
    return await _answer(ctx, body, [body.input_prefix], around)


async def _answer(
    ctx: RequestContext, body: Request, prompts: list[m.Prompt], more: Json
) -> Json | list[Json] | Frames:
    options = await ctx.work(body.options)
    call = m.Complete(prompts=prompts, options=options | more, stream=body.stream, with_prompt=True, slot=body.slot)
    results = _results(ctx, body, options, await ctx.generate(body.model, call))
    if body.stream:
        return results
    choices = [result async for result in results]
    return choices if len(choices) > 1 else choices[0]


async def _results(ctx: RequestContext, body: Request, options: Json, pieces: Pieces) -> Frames:
    loaded = ctx.loaded
    prompts = dict[int, PromptInfo]()
    predicted = dict[int, int]()
    multiline = set[int]()  # the choices that have more than one line
    settings = _settings(ctx, options)
    brief = await ctx.work(_without_large_values, settings)
    async for piece in pieces:
        if "\n" in piece.text:
            multiline.add(piece.choice)
        prompt = prompts[piece.choice] = piece.prompt_info or prompts[piece.choice]
        predicted[piece.choice] = predicted.get(piece.choice, 0) + len(piece.tokens)
        counts = {
            "id_slot": prompt.slot,
            "tokens_predicted": predicted[piece.choice],
            "tokens_evaluated": prompt.length,
        }
        if body.stream and (piece.text or piece.tokens):
            yield _content(piece, with_tokens=True) | counts | {"stop": False}
        if usage := piece.usage:
            result = (
                _content(ServedPiece("", [], [], piece.choice) if body.stream else piece, body.return_tokens) | counts
            )
            result |= {
                "stop": True,
                "model": body.model or loaded.model.name,
                "generation_settings": settings,
                "prompt": prompt.text,
                "truncated": usage.prompt_tokens + usage.completion_tokens > loaded.info.context,
                "stop_type": "limit" if piece.finish_reason == "length" else "word" if piece.stop_text else "eos",
                "has_new_line": piece.choice in multiline,
                "stopping_word": piece.stop_text or "",
                "tokens_cached": usage.cached_tokens,
                "timings": common.timings(usage),
            }
            settings = brief
            yield await ctx.work(_picked, result, body.response_fields) if body.response_fields else result


def _content(piece: ServedPiece, with_tokens: bool) -> Json:
    content = {"index": piece.choice, "content": piece.text, "tokens": piece.tokens if with_tokens else []}
    return content | common.stated(completion_probabilities=common.logprobs(piece.logprobs_json) or None)


def _settings(ctx: RequestContext, options: Json) -> Json:
    info = ctx.loaded.info
    settings = {_NAMES.get(name, name): value for name, value in (info.defaults | options).items() if value is not None}
    return {"n_predict": -1, "seed": -1, "samplers": SAMPLERS, "n_ctx": info.context} | settings


def _without_large_values(settings: Json) -> Json:
    """For all but the first choice to end, or a megabyte of stop strings would make a reply of hundreds."""
    return {name: value for name, value in settings.items() if len(msgspec.json.encode(value)) <= _REPEATED_BYTES}


def _picked(result: Json, paths: list[str]) -> Json:
    def inside(value: Any, key: str) -> Any:
        return value.get(key) if isinstance(value, dict) else None

    return {path: value for path in paths if (value := reduce(inside, path.split("/"), result)) is not None}


async def tokenize(ctx: RequestContext, body: Text) -> Response:
    options = {"add_special": body.add_special, "parse_special": body.parse_special, "spelled": body.with_pieces}
    parts = [part async for part in await ctx.stream(body.model, m.Tokenize(text=body.content, **options), bytes)]
    return list_response(b'{"tokens":[', parts, b"]}")


async def detokenize(ctx: RequestContext, body: Tokens) -> Json:
    return {"content": await ctx.ask(body.model, m.Detokenize(tokens=body.tokens), str)}


async def apply_template(ctx: RequestContext, body: Chat) -> Json:
    return {"prompt": (await ctx.ask(body.model, await ctx.work(body.render), PromptInfo)).text}


async def props(ctx: RequestContext) -> Json:
    loaded = await ctx.use(ctx.request.query_params.get("model", ""))
    shown = await asyncio.to_thread(store.show, loaded.model)
    return {
        "default_generation_settings": {"n_ctx": loaded.info.context, "params": _settings(ctx, {})},
        "total_slots": SLOTS,
        "model_alias": loaded.model.name,
        "model_path": loaded.model.name,
        "chat_template": shown.template,
        "modalities": {"vision": loaded.info.sees, "audio": False},
        "media_marker": "<__media__>",
        "build_info": f"puna {puna.__version__}",
        "is_sleeping": False,
    }


async def slots(ctx: RequestContext) -> list[Json]:
    query = ctx.request.query_params
    busy = await ctx.ask(query.get("model", ""), m.BusySlots(), list[int])
    if len(busy) == SLOTS and query.get("fail_on_no_slot", "0") != "0":
        raise BusyError("every slot is in use; try again shortly")
    return [{"id": i, "n_ctx": ctx.loaded.info.context, "is_processing": i in busy} for i in range(SLOTS)]


async def use_slot(ctx: RequestContext, body: SlotFile) -> Json:
    query = ctx.request.query_params
    slot = ctx.request.path_params["slot"]
    model = body.model or query.get("model", "")
    action = query.get("action")
    if slot not in map(str, range(SLOTS)):
        raise RequestError(f"the slots are numbered from 0 to {SLOTS - 1}")
    if action == "erase":
        return {"id_slot": int(slot), "n_erased": await ctx.ask(model, m.EraseSlot(slot=int(slot)), int)}
    if action not in ("save", "restore") or not body.filename:
        raise RequestError("action must be save, restore or erase, and the first two need a filename")
    # The prefix keeps a name from being one of Windows' devices.
    path = home() / "slots" / f"slot-{body.filename}"
    began = time.perf_counter()
    if action == "restore" and not path.is_file():
        raise RequestError(f"no slot was saved as {body.filename}")
    call = m.SaveSlot(slot=int(slot), path=path) if action == "save" else m.RestoreSlot(path=path)
    tokens = await ctx.ask(model, call, int)
    counts = ("n_saved", "n_written") if action == "save" else ("n_restored", "n_read")
    reply = {"id_slot": int(slot), "filename": body.filename, **dict(zip(counts, (tokens, path.stat().st_size)))}
    return reply | {"timings": {f"{action}_ms": 1000 * (time.perf_counter() - began)}}


async def lora_adapters(ctx: RequestContext) -> list[Json]:
    return await ctx.ask(ctx.request.query_params.get("model", ""), m.Adapters(), list[Json])


async def scale_adapters(ctx: RequestContext, body: Scales) -> Json:
    lora = msgspec.to_builtins(body.lora)
    await ctx.ask(ctx.request.query_params.get("model", ""), m.Adapters(lora=lora), list[Json])
    ctx.server.pool.lora[ctx.loaded.model.name, ctx.loaded.model.digest] = lora
    return {"success": True}


async def health(ctx: RequestContext) -> Json:
    if stalled := ctx.server.pool.supervisor.stalled:
        raise BusyError(f"{len(stalled)} of the models' processes made no progress, and will be started again")
    return {"status": "ok"}


async def metrics(ctx: RequestContext) -> Response:
    return Response(ctx.server.metrics.text(), media_type=CONTENT_TYPE_LATEST)


routes = [
    route("POST", "/completion", complete),
    route("POST", "/completions", complete),
    route("POST", "/infill", infill),
    route("POST", "/tokenize", tokenize),
    route("POST", "/detokenize", detokenize),
    route("POST", "/apply-template", apply_template),
    route("GET", "/props", props),
    route("GET", "/slots", slots),
    route("POST", "/slots/{slot}", use_slot, Right.MANAGE),
    route("GET", "/lora-adapters", lora_adapters),
    route("POST", "/lora-adapters", scale_adapters, Right.MANAGE),
    route("GET", "/health", health, Right.NONE),
    route("GET", "/v1/health", health, Right.NONE),
    route("GET", "/metrics", metrics),
]
