"""What several dialects write alike: prompts, ids, log-probabilities and timings."""

import secrets
from typing import Any

import msgspec

from puna.errors import RequestError
from puna.results import Usage
from puna.server.messages import Json, LogprobJson, Prompt


def stated(**values: Any) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def prompts_of(given: str | list[Any]) -> list[Prompt]:
    """A list with a token id in it is one prompt, and any other list is several."""
    if isinstance(given, str):
        return [given]
    if given and not any(isinstance(item, int) for item in given):
        return given
    if any(isinstance(item, list) for item in given):
        raise RequestError("the prompt mixes token ids with lists; give one prompt or a list of them")
    return [given]


def logprobs(tokens: list[LogprobJson]) -> list[msgspec.Raw]:
    return [msgspec.Raw(token.json) for token in tokens]


def timings(usage: Usage) -> Json:
    figures: Json = {"cache_n": usage.cached_tokens}
    phases = {
        "prompt": (usage.uncached_tokens, usage.prompt_seconds),
        "predicted": (usage.completion_tokens, usage.completion_seconds),
    }
    for name, (count, seconds) in phases.items():
        figures[f"{name}_n"] = count
        figures[f"{name}_ms"] = 1000 * seconds
        figures[f"{name}_per_token_ms"] = 1000 * seconds / max(count, 1)
        figures[f"{name}_per_second"] = count / seconds
    return figures | stated(draft_n_accepted=usage.drafted_tokens or None)
