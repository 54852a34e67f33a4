"""A generation in a model's process: from the call to the model's pieces, and from those to events."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import asdict, dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

import puna
from puna.api import history_truncation as truncation
from puna.server.messages import Complete, End, Event, Json, Prompt, Render, Start, Token
from puna.server.worker.call_quota import current_quota
from puna.server.worker.slots import Slots
from puna.tool_calls import merged

_PROMPT_OPTIONS = {"tools", "reasoning", "template_variables"}
# Each delivery wakes this loop, the server and a client, which take a core from the model.
_SECONDS_BETWEEN_DELIVERIES = 0.025
_PROMPT_TEXTS = ("tools", "suffix", "middle", "files")  # the options that become part of a prompt
# The memory that these take in all the processes until a reply has been sent.
_RENDERED_BYTES = 12  # for each character that goes to a template
_EVENT_BYTES = 400
_LOGPROB_BYTES = 1200
_SCORE_BYTES = 120  # for each alternative to a token of the prompt
_JSON_COPIES = 6
_SCORED_AT_ONCE = 2  # of a call's prompts
_LOGIT_ROWS = 3 * 64  # the most that a prompt has on their way while it is scored
_REPLY_SHARE = 4  # old turns are dropped to leave the reply up to a quarter of the context


@dataclass
class _Counts:
    """Of one choice's tokens."""

    written: int = 0
    reasoned: int = 0


def token_ids(model: puna.Model, prompt: Prompt, *, parse_special: bool = True) -> list[int]:
    """A prompt that begins with text gets the model's opening token."""
    parts = [prompt] if isinstance(prompt, str) else prompt
    texts = [part for part in parts if isinstance(part, str)]
    rows = model.tokenizer.tokenize_many(texts, parse_special=parse_special)
    if parts and isinstance(parts[0], str):
        rows[0] = model.tokenizer.opening + rows[0] + model.tokenizer.closing
    tokenized = iter(rows)
    return [id_ for part in parts for id_ in (next(tokenized) if isinstance(part, str) else [part])]


async def generate(model: puna.Model, slots: Slots, call: Complete, give: Callable[[Event], None]) -> None:
    current_quota().limit_prompts(model.context)
    prompts: list[Prompt | None] = [*call.prompts] or [None]
    kept = defaultdict[int, list[Event]](list)
    take = give if call.stream else lambda event: kept[event.choice].append(event)
    scoring = asyncio.Semaphore(_SCORED_AT_ONCE)
    tasks = [asyncio.create_task(_write(model, slots, call, i, each, take, scoring)) for i, each in enumerate(prompts)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    for choice in sorted(kept):
        give(_whole(kept.pop(choice)))
        await asyncio.sleep(0)


async def _write(
    model: puna.Model,
    slots: Slots,
    call: Complete,
    index: int,
    prompt: Prompt | None,
    give: Callable[[Event], None],
    scoring: asyncio.Semaphore,
) -> None:
    """All the choices of one prompt, or of the messages."""
    pieces, dropped = await asyncio.to_thread(_begin, model, call, prompt)
    counts = defaultdict[int, _Counts](_Counts)
    start = None
    held = []
    with slots.hold(call.slot) as slot:
        async with aclosing(pieces):
            async for piece in pieces:
                if start is None:
                    start = replace(await _start(model, call, piece.prompt, scoring), dropped=dropped, slot=slot)
                    start.unused = list(piece.unenforced)
                    held = list(piece.prompt)
                    slots.fill(slot, call.salt, held if _can_be_saved(call) else [])
                if piece.choice == 0:
                    held += piece.tokens
                event = _event(model, call, piece, counts[piece.choice])
                event.choice += index * call.options.get("n", 1)
                event.start = start if piece.prompt else None
                if event.start or not call.stream:
                    await current_quota().acharge(_memory_of(event))
                give(event)
                if event.logprobs:  # they may come faster than they are written, and other calls need this loop
                    await asyncio.sleep(0)


def _can_be_saved(call: Complete) -> bool:
    """Not if it is to stay out of the cache, nor with images, since ids do not say what those showed."""
    return call.options.get("cache", True) and not has_images(call)


def _memory_of(event: Event) -> int:
    start = event.start or Start(prompt_tokens=0)
    scored = event.logprobs + start.logprobs
    copied = len(event.text) + len(start.text) + 8 * len(start.tokens) + sum(len(token.top) for token in scored)
    return _EVENT_BYTES + _LOGPROB_BYTES * len(scored) + _JSON_COPIES * copied


def charge_for_rendering(call: Complete | Render, messages: list[Json] | None = None) -> None:
    if current_quota().large:
        texts = truncation.texts_in([call.messages if messages is None else messages, call.options])
        current_quota().charge(_RENDERED_BYTES * sum(map(len, texts)))


def has_images(call: Complete | Render) -> bool:
    """The dialects give content as parts only where one is an image."""
    own = any("images" in message or isinstance(message.get("content"), list) for message in call.messages)
    return own or bool(call.options.get("images"))


def _begin(model: puna.Model, call: Complete, prompt: Prompt | None) -> tuple[AsyncGenerator[puna.Piece, None], int]:
    """The pieces, and how many messages were dropped."""
    messages = _within_reach(model, call, prompt) if current_quota().large else call.messages
    options: Json = call.options | {"logit_bias": _biases(model, call.options.get("logit_bias", []))}
    options["cache_salt"] = call.salt
    options["interval"] = _SECONDS_BETWEEN_DELIVERIES
    if call.unlimited and model.defaults["max_tokens"] is not None:
        options["max_tokens"] = model.context
    if prompt is not None:
        return model.astream(prompt if isinstance(prompt, str) else token_ids(model, prompt), **options), 0
    shaping = {name: options[name] for name in options.keys() & _PROMPT_OPTIONS}
    if call.earlier:
        turn = model.chat_tokens(call.messages, **shaping)
        turn = turn[1:] if model.tokenizer.add_bos and turn[:1] == [model.tokenizer.bos] else turn
        return model.astream(call.earlier + turn, **{name: options[name] for name in options.keys() - shaping}), 0
    if call.drop_turns:
        context: int = min(model.context, options.get("max_context", model.context))
        room = context - min(context // _REPLY_SHARE, options.get("max_tokens", context) or 0)
        messages = truncation.newest_turns(messages, lambda kept: _fits(model, kept, shaping, room))
    return model.achat_stream(messages, **options), len(call.messages) - len(messages)


def _within_reach(model: puna.Model, call: Complete, prompt: Prompt | None) -> list[Json]:
    """The messages of a large call that are worth rendering. What is far too long and cannot be dropped is refused."""
    messages = required = call.messages
    if call.drop_turns:
        messages = truncation.without_distant_turns(model, messages, model.context)
        required = truncation.newest_turns(messages, lambda kept: False)
    texts = [prompt, *map(truncation.shown, required), *map(call.options.get, _PROMPT_TEXTS)]
    truncation.refuse_far_too_long(model, texts)
    charge_for_rendering(call, messages)
    return messages


def _fits(model: puna.Model, messages: list[Json], options: Json, room: int) -> bool:
    try:
        return len(model.chat_tokens(messages, **options)) <= room
    except puna.ContextError:  # their images alone are too many, or their text is not worth counting
        return False


def _biases(model: puna.Model, pairs: list[Any]) -> dict[int, float]:
    """A text stands for each of its tokens."""
    tokenized = iter(model.tokenizer.tokenize_many(key for key, _ in pairs if isinstance(key, str)))
    return {id_: bias for key, bias in pairs for id_ in (next(tokenized) if isinstance(key, str) else [key])}


async def _start(model: puna.Model, call: Complete, prompt: list[int], scoring: asyncio.Semaphore) -> Start:
    start = Start(prompt_tokens=len(prompt))
    if call.with_prompt:
        start.tokens = prompt
        start.text = await asyncio.to_thread(model.detokenize, prompt, special=True)
    if call.score_prompt:
        async with scoring:
            start.logprobs = await _prompt_logprobs(model, call, prompt)
    return start


async def _prompt_logprobs(model: puna.Model, call: Complete, prompt: list[int]) -> list[Token]:
    logit_bytes = 4 * model.tokenizer.size * min(len(prompt), _LOGIT_ROWS)
    await current_quota().acharge(logit_bytes + _SCORE_BYTES * len(prompt) * (1 + call.options["logprobs"]))
    scores = await model.ascore(prompt, logprobs=call.options["logprobs"])
    current_quota().charge(-logit_bytes)
    scored = await asyncio.to_thread(lambda: [_scored(model, call, score) for score in scores])
    return [_token(model, prompt[0]), *scored]


def _token(model: puna.Model, id_: int, logprob: float | None = None) -> Token:
    # JSON has no infinity, and OpenAI writes this instead.
    return Token(id=id_, data=model.tokenizer.piece(id_), logprob=logprob and max(logprob, -9999.0))


def _scored(model: puna.Model, call: Complete, score: puna.Logprob) -> Token:
    token = _token(model, score.token, score.logprob)
    others = [_token(model, *pair) for pair in score.top.items()]
    if call.top_by_text:  # they include the token itself, and where several have the same text, the likeliest stands
        token.top = msgspec.json.encode({other.text: other.logprob for other in [token, *reversed(others)]})
    else:
        token.top = msgspec.json.encode([other.spelled() for other in others])
    return token


def _event(model: puna.Model, call: Complete, piece: puna.Piece, choice: _Counts) -> Event:
    choice.written += len(piece.tokens)
    choice.reasoned = choice.written if piece.reasoning else choice.reasoned
    end = None
    if piece.finish_reason and piece.usage:
        counts = asdict(piece.usage) | {"reasoning_tokens": choice.reasoned}
        counts |= {name: max(counts[name], 1e-6) for name in ("prompt_seconds", "completion_seconds")}
        end = End(reason=piece.finish_reason, stop_text=piece.stop_text, **counts)
    return Event(
        choice=piece.choice,
        reasoning=piece.reasoning,
        text=piece.text,
        calls=piece.tool_calls,
        tokens=piece.tokens,
        logprobs=[_scored(model, call, score) for score in piece.logprobs],
        end=end,
    )


def _whole(events: list[Event]) -> Event:
    """A call that was cut short is left out, since its text follows as content."""
    return replace(
        events[-1],
        start=events[0].start,
        reasoning="".join(event.reasoning for event in events),
        text="".join(event.text for event in events),
        calls=[call for call in merged(part for event in events for part in event.calls) if call.done],
        tokens=[token for event in events for token in event.tokens],
        logprobs=[token for event in events for token in event.logprobs],
    )
