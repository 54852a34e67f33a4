"""Conversations that do not fit the context: old turns are dropped, or the request is refused, and both quickly.

Rendering and tokenizing megabytes would take many seconds, only to find that they do not fit. So the texts of a large
request are first counted on their own, and only as far as is needed to tell.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import puna

Json = dict[str, Any]

_SYSTEM_ROLES = ("system", "developer")
_PROMPT_OPTIONS = {"tools", "reasoning", "template_variables"}
_REPLY_SHARE = 4  # old turns are dropped to leave the reply up to a quarter of the context
_QUICK_LENGTH = 1 << 20  # characters that are tokenized in about a second
_TEXT_LENGTH = 32  # the characters that cost as much as one more text
_MARGIN = 2  # a template may leave some text out, so a count must be this many times too large to settle the matter


def truncate_history(model: puna.Model, messages: list[Json], options: Json, fill: float = 1) -> list[Json]:
    """The messages without the oldest turns that would leave the reply too little room. `options` are the chat's.

    If any turn must go, the prompt is cut to the share `fill` of its room. A caller that keeps the result can ask for
    less than all, so that its next few turns drop nothing and find their prefix in the cache.
    """
    context = min(model.context, options.get("max_context") or model.context)
    reply = options.get("max_tokens")
    room = context - min(context // _REPLY_SHARE, context if reply is None else reply)
    fits = partial(_fits, model, prompt_options(options))
    starts = _turn_starts(messages)
    if not starts or fits(messages, room):
        return messages
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits(_kept(messages, start), fill * room))
    return _kept(messages, starts[first])


def prompt_options(options: Json) -> Json:
    """Those of a chat's options that the template reads."""
    return {name: options[name] for name in options.keys() & _PROMPT_OPTIONS}


def last_turn(messages: list[Json]) -> list[Json]:
    """What truncation always keeps: the system messages and the last turn."""
    return _kept(messages, max(_turn_starts(messages), default=0))


def _turn_starts(messages: list[Json]) -> list[int]:
    """Where each turn but the first begins. A turn starts with a message of the user."""
    return [i for i, message in enumerate(messages) if message.get("role") == "user"][1:]


def _fits(model: puna.Model, options: Json, messages: list[Json], room: float) -> bool:
    try:
        return len(model.chat_tokens(messages, **options)) <= room
    except puna.ContextError:  # their images alone are too many, or their text is not worth counting
        return False


def _kept(messages: list[Json], start: int) -> list[Json]:
    return [message for i, message in enumerate(messages) if i >= start or message.get("role") in _SYSTEM_ROLES]


def texts_in(value: Any) -> Iterator[str]:
    """The strings in messages, tools or a prompt. Images are left out."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            pending += [item for key, item in value.items() if key not in ("image", "images")]


def rendered_parts(message: Json) -> list[Any]:
    """The parts of a message that templates write. Most leave out the reasoning of earlier replies."""
    content = message.get("content")
    if message["role"] == "assistant" and isinstance(content, str):
        content = content.rpartition("</think>")[2]
    return [":", content, message.get("tool_calls")]  # its role takes a token at least


def refuse_far_too_long(model: puna.Model, value: Any) -> None:
    if _is_long(value) and (count := _count(model, value, _MARGIN * model.context)) > _MARGIN * model.context:
        raise far_too_long(count, model.context)


def far_too_long(count: int, context: int) -> puna.ContextError:
    return puna.ContextError(
        f"the prompt has over {count} tokens, but the context holds {context}; shorten it", count, context
    )


def _is_long(value: Any) -> bool:
    lengths = accumulate(len(text) + _TEXT_LENGTH for text in texts_in(value))
    return any(length > _QUICK_LENGTH for length in lengths)


def _count(model: puna.Model, value: Any, enough: int) -> int:
    """The tokens of its texts, or a number above `enough`."""
    count = 0
    for ids in model.tokenizer.tokenize_lazily(texts_in(value), parse_special=True):
        if (count := count + len(ids)) > enough:
            break
    return count


def without_distant_turns(model: puna.Model, messages: list[Json], room: int) -> list[Json]:
    """A long history without the turns that are far from fitting. The last one always stays."""
    if not _is_long(list(map(rendered_parts, messages))):
        return messages
    left = _MARGIN * room
    start = None
    for i in reversed(range(len(messages))):
        if left >= 0:
            left -= _count(model, rendered_parts(messages[i]), left)
        if left < 0 and start is not None:
            return _kept(messages, start)
        if messages[i]["role"] == "user":
            start = i
    return messages
