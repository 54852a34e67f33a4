"""A generation in a model's process: from the call to the model's pieces, and from those to events."""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import asdict, dataclass
from typing import Any

from msgspec.structs import replace

import puna
from puna.calls import merged
from puna.server.engines.messages import End, Event, Generate, Json, Prompt, Start, Token
from puna.server.engines.slots import Slots

_INSTRUCTING = ("system", "developer")
_PROMPT_OPTIONS = {"tools", "reasoning", "template_variables"}
# Each delivery wakes this loop, the server and a client, which take a core from the model.
_SECONDS_BETWEEN_DELIVERIES = 0.025
_QUICK_LENGTH = 1 << 20  # characters that are tokenized in about a second
_REPLY_SHARE = 4  # old turns are dropped to leave the reply up to a quarter of the context


@dataclass
class _Counts:
    """Of one choice's tokens."""

    written: int = 0
    reasoned: int = 0


def token_ids(model: puna.Model, prompt: Prompt, *, parse_special: bool = True) -> list[int]:
    """A prompt that begins with text gets the model's opening token."""
    ids: list[int] = []
    for i, part in enumerate([prompt] if isinstance(prompt, str) else prompt):
        ids += model.tokenize(part, add_special=not i, parse_special=parse_special) if isinstance(part, str) else [part]
    return ids


async def generate(model: puna.Model, slots: Slots, call: Generate, give: Callable[[Event], None]) -> None:
    prompts: list[Prompt | None] = [*call.prompts] or [None]
    kept = defaultdict[int, list[Event]](list)
    take = give if call.stream else lambda event: kept[event.choice].append(event)
    tasks = [asyncio.create_task(_write(model, slots, call, i, prompt, take)) for i, prompt in enumerate(prompts)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    for choice in sorted(kept):
        give(_whole(kept[choice]))


async def _write(
    model: puna.Model, slots: Slots, call: Generate, index: int, prompt: Prompt | None, give: Callable[[Event], None]
) -> None:
    """All the choices of one prompt, or of the messages."""
    pieces, dropped = await asyncio.to_thread(_begin, model, call, prompt)
    counts, start, held = defaultdict[int, _Counts](_Counts), None, []
    with slots.hold(call.slot) as slot:
        async with aclosing(pieces):
            async for piece in pieces:
                if start is None:
                    start = replace(await _start(model, call, piece.prompt), dropped=dropped, slot=slot)
                    start.unused = list(piece.unenforced)
                    held = list(piece.prompt)
                    slots.fill(slot, call.salt, held if _can_be_saved(call) else [])
                if piece.choice == 0:
                    held += piece.tokens
                event = _event(model, piece, counts[piece.choice])
                event.choice += index * call.options.get("n", 1)
                event.start = start if piece.prompt else None
                give(event)


def _can_be_saved(call: Generate) -> bool:
    """Not if it is to stay out of the cache, nor with images, since ids do not say what those showed."""
    return call.options.get("cache", True) and not _has_images(call)


def _has_images(call: Generate) -> bool:
    """The dialects give content as parts only where one is an image."""
    own = any("images" in message or isinstance(message.get("content"), list) for message in call.messages)
    return own or bool(call.options.get("images"))


def _begin(model: puna.Model, call: Generate, prompt: Prompt | None) -> tuple[AsyncGenerator[puna.Piece, None], int]:
    """The pieces, and how many messages were dropped."""
    if not call.drop_turns:
        _refuse_far_too_long(model, [prompt] if prompt else [message.get("content") for message in call.messages])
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
    messages = call.messages
    if call.drop_turns:
        context: int = min(model.context, options.get("max_context", model.context))
        room = context - min(context // _REPLY_SHARE, options.get("max_tokens", context) or 0)
        messages = _newest(messages, lambda kept: _fits(model, kept, shaping, room))
    return model.achat_stream(messages, **options), len(call.messages) - len(messages)


def _refuse_far_too_long(model: puna.Model, contents: list[Any]) -> None:
    """Tokenizing megabytes would take many seconds, only to find that they do not fit."""
    length = sum(len(text) for text in contents if isinstance(text, str))
    if length > _QUICK_LENGTH and (least := length // max(map(len, model.tokenizer.vocabulary.tokens))) > model.context:
        raise puna.ContextError(
            f"the prompt has over {least} tokens, but the context holds {model.context}; shorten it",
            least,
            model.context,
        )


def _fits(model: puna.Model, messages: list[Json], options: Json, room: int) -> bool:
    try:
        return len(model.chat_tokens(messages, **options)) <= room
    except puna.ContextError:  # their images alone are too many
        return False


def _newest(messages: list[Json], fits: Callable[[list[Json]], bool]) -> list[Json]:
    """The instructions and as many whole turns as fit, or else the last turn. A turn starts with the user."""

    def kept(start: int) -> list[Json]:
        return [message for i, message in enumerate(messages) if i >= start or message["role"] in _INSTRUCTING]

    starts = [i for i, message in enumerate(messages) if message["role"] == "user"][1:]
    if not starts or fits(messages):
        return messages
    return kept(starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(kept(start)))])


def _biases(model: puna.Model, pairs: list[Any]) -> dict[int, float]:
    """A text stands for each of its tokens."""
    return {id_: bias for key, bias in pairs for id_ in (model.tokenize(key) if isinstance(key, str) else [key])}


async def _start(model: puna.Model, call: Generate, prompt: list[int]) -> Start:
    start = Start(prompt_tokens=len(prompt))
    if call.with_prompt:
        start.tokens, start.text = prompt, await asyncio.to_thread(model.detokenize, prompt, special=True)
    if call.score_prompt:
        scores = await model.ascore(prompt, logprobs=call.options["logprobs"])
        start.logprobs = [_token(model, prompt[0]), *(_scored(model, score) for score in scores)]
    return start


def _token(model: puna.Model, id_: int, logprob: float | None = None) -> Token:
    # JSON has no infinity, and OpenAI writes this instead.
    return Token(id=id_, data=model.tokenizer.piece(id_), logprob=logprob and max(logprob, -9999.0))


def _scored(model: puna.Model, score: puna.Logprob) -> Token:
    return replace(_token(model, score.token, score.logprob), top=[_token(model, *pair) for pair in score.top.items()])


def _event(model: puna.Model, piece: puna.Piece, choice: _Counts) -> Event:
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
        logprobs=[_scored(model, score) for score in piece.logprobs],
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
