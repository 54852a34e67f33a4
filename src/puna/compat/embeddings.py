"""Embeddings as llama-cpp-python gives them: lists of floats, also from a model that was made to write."""

import logging
from typing import Any

import numpy as np

import puna
from puna.api.truncation import Truncation

log = logging.getLogger("puna")


def embed(model: puna.Model, texts: list[str], pooling: Any, normalize: bool, truncate: bool) -> tuple[list[Any], int]:
    """Each text's vector, or with the pooling "none" its tokens' vectors, and how many tokens were read."""
    if model.embeds:
        vectors = model.embed(texts, pooling=pooling, normalize=normalize, truncate=truncate, counts=True)
        tokens = vectors.tokens
        dropped = vectors.truncated
    else:
        truncation = Truncation(model.context, truncate)
        vectors = [_from_states(model, i, text, pooling, normalize, truncation) for i, text in enumerate(texts)]
        tokens = truncation.tokens
        dropped = truncation.dropped
    if dropped:  # the reply has no place to say so
        lost = sum(dropped.values())
        log.warning("%d of the texts were cut to %d tokens, and lost %d in all", len(dropped), model.context, lost)
    return [vector.tolist() for vector in vectors], tokens


def _from_states(
    model: puna.Model, index: int, text: str, pooling: str, normalize: bool, truncation: Truncation
) -> Any:
    whole = model.tokenize(text, add_special=True)
    truncation.check(len(whole), f"text {index}")
    kept = whole[: truncation.limit]
    truncation.count(index, len(whole), len(kept))
    states = model.hidden_states(kept, layers=-1)
    pooled = {"none": states, "mean": states.mean(0), "cls": states[0], "last": states[-1]}[pooling]
    return pooled / np.linalg.norm(pooled, axis=-1, keepdims=True) if normalize else pooled
