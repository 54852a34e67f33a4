"""Chooses each tensor's format so that the model diverges least within a size."""

import heapq
import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from puna import gguf
from puna.quant import FORMATS, Format
from puna.workshop.quantize.mixes import Shape, fitting
from puna.workshop.quantize.tensors import Recoder

_CANDIDATES = (
    "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S Q2_K IQ3_XXS IQ3_S Q3_K IQ4_XS IQ4_NL Q4_K Q4_1 Q5_0 Q5_K Q5_1 Q6_K Q8_0 F16"
)
_SAMPLED_MATRICES = 4
_SAMPLED_ROWS = 32


def candidates(shape: Shape) -> list[Format]:
    """From the smallest."""
    return [FORMATS[name] for name in _CANDIDATES.split() if shape[-1] % FORMATS[name].block == 0]


def probe(shape: Shape) -> Format:
    """The format that sensitivity is measured in. Its divergence shows on a short text, yet is linear in the error."""
    return fitting(FORMATS["Q3_K"], shape)


def relative_errors(recoder: Recoder, name: str) -> dict[Format, float]:
    """The weighted squared error of some rows in each candidate, as a multiple of that in the probe."""
    whole = recoder.stored(name)
    importance = recoder.importance(name)
    rows, width = whole.shape[-2:]
    stack = whole.data.reshape(math.prod(whole.shape[:-2]), rows, -1)
    matrices = _spread(len(stack), _SAMPLED_MATRICES)
    data = stack[matrices[:, None], _spread(rows, _SAMPLED_ROWS)]
    sample = gguf.Tensor(name, (*data.shape[:2], width), whole.format, data.ravel())
    exact = whole.format.decode(data)
    importance = np.ones((len(matrices), width), np.float32) if importance is None else importance[matrices]
    # Columns that are huge for a text's first token alone would otherwise hide all the others.
    counted = np.minimum(importance, np.median(importance, axis=1, keepdims=True) * (width / 4))[:, None]

    def error(format: Format) -> float:
        decoded = format.decode(recoder.encoder.encode(sample, format, importance)).reshape(exact.shape)
        return float((np.square(decoded - exact) * counted).sum(dtype=np.float64))

    unit = error(probe(whole.shape)) or 1.0
    return {format: error(format) / unit for format in candidates(whole.shape)}


def _spread(count: int, most: int) -> NDArray[np.intp]:
    return np.linspace(0, count - 1, min(count, most)).astype(int)


def allocate(options: Mapping[str, Mapping[Format, tuple[int, float]]], budget: int) -> dict[str, Format]:
    """Given each tensor's size and KL divergence in each format, spend `budget` bytes beyond the smallest formats.

    The next bytes always go where they remove the most divergence per byte. This greedy choice is optimal until the
    last few steps.
    """
    chosen = {name: min(formats, key=formats.__getitem__) for name, formats in options.items()}
    steps: list[tuple[float, str, str, int]] = []

    def offer(name: str) -> None:
        size, divergence = options[name][chosen[name]]
        better = [
            ((less - divergence) / max(more - size, 1), name, format.name, more - size)
            for format, (more, less) in options[name].items()
            if less < divergence and more - size <= budget
        ]
        if better:
            heapq.heappush(steps, min(better))

    for name in options:
        offer(name)
    while steps:
        _, name, format, cost = heapq.heappop(steps)
        if cost <= budget:
            chosen[name] = FORMATS[format]
            budget = budget - cost
        offer(name)
    return chosen
