"""Rotary positions, with linear, Llama 3 and YaRN scaling."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from puna.errors import UnsupportedError
from puna.graph.ops import Angles, Rotate
from puna.graph.value import Value, derive, require
from puna.nn.batch import Batch
from puna.nn.config import Config
from puna.nn.weights import Weights


@dataclass(frozen=True)
class Rope:
    angles: Value
    neighbours: bool

    def __call__(self, x: Value, head_width: int) -> Value:
        require(self.angles.width <= head_width, f"rope turns {self.angles.width} of a head's {head_width} numbers")
        return derive(Rotate(head_width, self.neighbours), x, self.angles)


def rope(w: Weights, batch: Batch, neighbours: bool = False) -> Rope:
    """One table of angles, for all the layers that are given it."""
    c = w.config
    width, base = c.count("rope.dimension_count", c.key_width, high=1 << 16), c.positive("rope.freq_base", 10000)
    require(width % 2 == 0 and base >= 2, f"rope turns {width} numbers with the base {base}")
    frequencies = base ** (-np.arange(0, width, 2) / width)
    if w.rope_freqs:
        divisors = w.rope_freqs.array(width // 2)
        require((divisors > 0).all(), "rope_freqs is not positive")
        frequencies /= divisors
    frequencies, magnitude = _scaled(c, frequencies, base)
    angles = Angles(frequencies.astype(np.float32), magnitude * c.positive("rope.scaling.attn_factor", 1))
    return Rope(Value(angles, (), width, batch.rows), neighbours)


def _scaled(c: Config, frequencies: NDArray[np.float64], base: float) -> tuple[NDArray[np.float64], float]:
    factor = c.positive("rope.scaling.factor", c.positive("rope.scale_linear", 1))
    match c.metadata.text(c.key("rope.scaling.type"), "linear"):
        case "none":
            return frequencies, 1
        case "linear":
            return frequencies / factor, 1
        case "yarn":
            kept = _yarn_kept(c, len(frequencies), base)
            return frequencies * (kept + (1 - kept) / factor), _yarn_magnitude(c, factor)
        case other:
            raise UnsupportedError(f"the model asks for {other[:80]!r} rope scaling; puna has linear, llama3 and yarn")


def _yarn_kept(c: Config, pairs: int, base: float) -> NDArray[np.float64]:
    """How much of each frequency escapes scaling: all if it turned often in the original context, none if seldom."""
    original = c.count("rope.scaling.original_context_length", c.context)

    def pair_with(turns: float) -> float:
        return pairs * math.log(original / (2 * math.pi * turns)) / math.log(base)

    low = max(0, math.floor(pair_with(c.positive("rope.scaling.yarn_beta_fast", 32))))
    high = min(2 * pairs - 1, math.ceil(pair_with(c.positive("rope.scaling.yarn_beta_slow", 1))))
    ramp = ((np.arange(pairs) - low) / max(high - low, 0.001)).clip(0, 1)
    return (1 - ramp) * c.metadata.number(c.key("rope.scaling.yarn_ext_factor"), 1, low=0, high=1)


def _yarn_magnitude(c: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    usual = (1 + growth) / (1 + growth * c.positive("rope.scaling.yarn_log_multiplier", 0))
    return c.positive("rope.scaling.yarn_attn_factor", usual)
