"""Sampling in NumPy. The stages come in llama.cpp's order, with temperature last. Ties are kept or cut together."""

import math
from typing import Any

import numpy as np

from puna.backends.reference.operations import Array, OpContext, compute, softmax
from puna.graph.ops import Sample
from puna.graph.random import XTC_DRAW, uniform
from puna.graph.step import DRY_LONGEST, MIROSTAT_SAMPLE, NONE, Step


@compute.register
def _sample(op: Sample, context: OpContext, logits: Array) -> Array:
    step = context.step
    for row, output in enumerate(context.outputs):
        run = context.tokens["run"][output["token"]]
        settings = step.sampling[run]
        if not settings["sample"]:
            continue
        adjusted = _adjust(logits[row].copy(), step, run, row)
        if not np.isfinite(logits[row]).all() or adjusted.max() == -np.inf:
            step.picks[row] = NONE, 0, 0
            continue
        token, surprise = _draw(adjusted, settings, int(output["random"]))
        logprobs = logits[row] - np.logaddexp.reduce(logits[row].astype(float))
        step.picks[row] = token, logprobs[token], surprise
        top = np.argsort(-logprobs, kind="stable")[: max(0, settings["top_logprobs"])]
        step.top_ids[row, : len(top)] = top
        step.top_logprobs[row, : len(top)] = logprobs[top]
    return logits[:, :0]


def _adjust(logits: Array, step: Step, run: int, row: int) -> Array:
    settings = step.sampling[run]
    history = step.history[run, : step.outputs[row]["seen"]]
    logits[step.bias_ids[run, : settings["biases"]]] += step.bias_values[run, : settings["biases"]]

    window = history[max(0, len(history) - settings["repeat_last_n"]) :]
    recent = np.unique(window)
    penalty = settings["repeat_penalty"]
    logits[recent] = np.where(logits[recent] > 0, logits[recent] / penalty, logits[recent] * penalty)
    counted = window if settings["windowed_penalties"] else history[settings["reply_start"] :]
    written, counts = np.unique(counted, return_counts=True)
    logits[written] -= counts * settings["frequency_penalty"] + settings["presence_penalty"]

    if settings["dry_multiplier"]:
        for token, length in _repetitions(history[max(0, len(history) - settings["dry_last_n"]) :], step.breakers[run]):
            if (excess := length - settings["dry_allowed_length"]) >= 0:
                logits[token] -= settings["dry_multiplier"] * math.exp(min(60, excess * math.log(settings["dry_base"])))
    if settings["masked"]:
        logits[np.unpackbits(step.masks[row].view(np.uint8), count=len(logits), bitorder="little") == 0] = -np.inf
    return logits


def _repetitions(history: Array, breakers: Array) -> list[tuple[int, int]]:
    """For DRY: each token that once followed a suffix of the history, and the length of the longest such suffix."""
    longest: dict[int, int] = {}
    for place, token in enumerate(history):
        length = 0
        while length < min(place, DRY_LONGEST) and history[place - 1 - length] == history[-1 - length]:
            if breakers[history[-1 - length]]:
                break
            length += 1
        if length and not breakers[token]:
            longest[token] = max(length, longest.get(token, 0))
    return list(longest.items())


def _best(ranks: Array, weights: Array, goal: float) -> Array:
    """A mask of the fewest top-ranked candidates whose weights reach the goal."""
    order = np.argsort(-ranks)
    last = min(len(order) - 1, int(np.searchsorted(np.cumsum(weights[order]), goal)))
    return np.asarray(ranks >= ranks[order[last]])


def _zipf_count(logits: Array, vocabulary: int, surprise: float) -> int:
    """How many tokens to keep for a given surprise, if probabilities follow Zipf's law."""
    top = -np.sort(-logits)[:MIROSTAT_SAMPLE]
    steps = np.diff(np.log(np.arange(1, len(top) + 1)))
    with np.errstate(all="ignore"):
        power = steps @ -np.diff(top) / (steps @ steps)
        count = ((power - 1) * 2.0**surprise / (1 - vocabulary ** (1 - power))) ** (1 / power)
    return int(min(count, vocabulary)) if count > 1 else 1


def _draw(logits: Array, settings: Any, random: int) -> tuple[int, float]:
    if settings["temperature"] == 0:
        return int(logits.argmax()), 0
    key = random & 0xFFFFFFFF, random >> 32
    ids = np.flatnonzero(logits > -np.inf)
    x = logits.astype(float)
    if settings["top_n_sigma"] > 0:
        ids = ids[x[ids] >= x.max() - settings["top_n_sigma"] * x[ids].std()]
    if settings["top_k"] > 0:
        ids = ids[_best(x[ids], np.ones(len(ids)), settings["top_k"])]
    if settings["typical_p"] < 1:
        p = softmax(x[ids])
        ids = ids[_best(-abs(x[ids] - p @ x[ids]), p, settings["typical_p"])]
    if settings["top_p"] < 1:
        ids = ids[_best(x[ids], softmax(x[ids]), settings["top_p"])]
    ids = ids[np.exp(x[ids] - x[ids].max()) >= settings["min_p"]]
    if uniform(np.array([XTC_DRAW], np.uint32), *key)[0] < settings["xtc_probability"] * 2**24:
        likely = ids[softmax(x[ids]) >= settings["xtc_threshold"]]
        ids = ids[x[ids] <= x[likely].min(initial=np.inf)]
    x = (x - x[ids].max()) / settings["temperature"]
    if settings["mirostat"] == 1:
        ids = ids[_best(x[ids], np.ones(len(ids)), _zipf_count(x[ids], len(x), settings["surprise_limit"]))]
    if settings["mirostat"] == 2:
        ids = ids[(softmax(x[ids]) >= 2.0 ** -settings["surprise_limit"]) | (x[ids] == 0)]
    # The largest of the logits plus Gumbel noise is a draw from their softmax.
    noise = -np.log(-np.log(uniform(ids.astype(np.uint32), *key) / 2**24))
    choice = np.argmax(x[ids] + noise)
    return int(ids[choice]), -math.log2(softmax(x[ids])[choice])
