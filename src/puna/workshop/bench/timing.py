"""Times generation by the wall clock, through the public interface."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from puna.errors import ContextError

if TYPE_CHECKING:
    from puna import Model, Piece

Arrivals = list[tuple[float, "Piece"]]


class Rates(NamedTuple):
    """Tokens a second, over all streams."""

    prefill: float
    decode: float


def time_generation(
    model: "Model", prompt: int, tokens: int, depth: int = 0, streams: int = 1, temperature: float = 0
) -> Rates:
    """Each stream, already `depth` tokens long, prefills `prompt` fresh random tokens and decodes `tokens` more."""
    if (length := depth + prompt + tokens + 1) > model.context:
        raise ContextError(f"this run needs {length} tokens, but the context holds {model.context}; shorten it")
    prompts = np.random.default_rng().integers(model.tokenizer.size, size=(streams, depth + prompt)).tolist()
    for ids in prompts if depth else []:
        model.generate(ids[:depth], max_tokens=1)
    options: dict[str, Any] = {"max_tokens": tokens + 1, "ignore_eos": True, "temperature": temperature}

    def listen(ids: list[int]) -> Arrivals:
        return [(time.perf_counter(), piece) for piece in model.stream(ids, **options)]

    with ThreadPoolExecutor(streams) as pool:
        start = time.perf_counter()
        return rates(start, list(pool.map(listen, prompts)))


def rates(start: float, streams: list[Arrivals]) -> Rates:
    """Prefill lasts until every stream has its first token. Decode is what comes after that."""
    filled = max(stream[0][0] for stream in streams)
    end = max(stream[-1][0] for stream in streams)
    arrivals = [arrival for stream in streams for arrival in stream]
    prefilled = sum(piece.usage.prompt_tokens - piece.usage.cached_tokens for _, piece in arrivals if piece.usage)
    decoded = sum(len(piece.tokens) for moment, piece in arrivals if moment > filled)
    return Rates(prefilled / (filled - start), decoded / (end - filled) if decoded else 0.0)
