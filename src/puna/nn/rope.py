"""Rotary position embeddings (RoPE and M-RoPE), with linear, Llama 3, LongRoPE and YaRN scaling."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from puna.errors import UnsupportedError
from puna.graph.ops import ApplyRope, PositionLookup, RopeAngles
from puna.graph.value import Value, derive, require
from puna.nn.batch import Batch
from puna.nn.config import Config
from puna.nn.weights import Weights

_WIDEST = _MOST_STEPS = 1 << 16


@dataclass(frozen=True)
class Rope:
    angles: Value
    interleaved: bool

    def __call__(self, x: Value, head_width: int) -> Value:
        require(self.angles.width <= head_width, f"rope turns {self.angles.width} of a head's {head_width} numbers")
        return derive(ApplyRope(head_width, self.interleaved), x, self.angles)


def rope(
    w: Weights,
    batch: Batch,
    interleaved: bool = False,
    *,
    whole_pairs: bool = True,
    magnitude: float | None = None,
    mrope: Literal["sections", "interleaved"] | None = None,
) -> Rope:
    """The model's RoPE. Its angles are computed once for all the layers that use it.

    For YaRN, `whole_pairs` rounds the ends of the ramp, and `magnitude` overrides the file's mscale. `mrope` says how
    M-RoPE divides the frequencies among time, height and width. It has no effect on text, which has the same position
    on all three axes.
    """
    c = w.config
    width = c.count("rope.dimension_count", c.key_width)
    base = c.positive("rope.freq_base", 10000)
    frequencies = base_frequencies(width, base) / _divisors(w, width // 2)
    match c.metadata.text(c.key("rope.scaling.type"), "linear"):
        case "none" | "longrope" | "default" | "":  # Ollama copies the last two from a config without scaling
            magnitude = 1
        case "linear":
            frequencies = frequencies / _factor(c)
            magnitude = 1
        case "yarn":
            kept = _yarn_ramp(c, len(frequencies), base, whole_pairs)
            frequencies = frequencies * (kept + (1 - kept) / _factor(c))
            magnitude = magnitude or _yarn_magnitude(c)
        case other:
            raise UnsupportedError(
                f"the model asks for {other[:80]!r} rope scaling; puna has linear, longrope and yarn"
            )
    has_images = batch.layout.input_embedding_width > 0
    axes = _mrope_axes(c, len(frequencies), mrope == "interleaved") if mrope and has_images else None
    return _table(frequencies, magnitude * c.positive("rope.scaling.attn_factor", 1), batch, interleaved, axes)


def local_rope(c: Config, batch: Batch, base: float = 10000) -> Rope:
    """The RoPE of sliding-window layers, which is never scaled for a longer context."""
    width = c.count("rope.dimension_count_swa", c.count("rope.dimension_count", c.key_width))
    return _table(base_frequencies(width, c.positive("rope.freq_base_swa", base)), 1, batch, interleaved=False)


def attention_temperature(c: Config, batch: Batch, offset: int = 0) -> Value | float:
    """A factor for queries that grows in steps with the position, so that attention stays sharp in long contexts."""
    if not (rate := c.positive("attention.temperature_scale", 0)):
        return 1
    period = c.count("attention.temperature_length", c.original_context)
    require(c.context // period <= _MOST_STEPS, f"the temperature of attention changes every {period} tokens")
    table = 1 + rate * np.log1p(np.arange(c.context // period + 1))
    return Value(PositionLookup(table.astype(np.float32), period, offset), (), 1, batch.rows)


def yarn_growth(c: Config) -> float:
    """YaRN's mscale minus 1, or 0 without YaRN."""
    is_yarn = c.metadata.text(c.key("rope.scaling.type"), None) == "yarn"
    return 0.1 * math.log(max(_factor(c), 1)) if is_yarn else 0


def base_frequencies(width: int, base: float) -> NDArray[np.float64]:
    require(width % 2 == 0 and width <= _WIDEST and base >= 2, f"rope turns {width} numbers with the base {base}")
    return base ** (-np.arange(0, width, 2) / width)


def _table(
    frequencies: NDArray[np.float64],
    magnitude: float,
    batch: Batch,
    interleaved: bool,
    axes: NDArray[np.int32] | None = None,
) -> Rope:
    angles = RopeAngles(frequencies.astype(np.float32), magnitude, axes)
    return Rope(Value(angles, (), 2 * len(frequencies), batch.rows), interleaved)


def _mrope_axes(c: Config, pairs: int, interleaved: bool) -> NDArray[np.int32]:
    """The M-RoPE axis of each frequency. When interleaved, those left over by height and width go to time."""
    sections = c.metadata.integers(c.key("rope.dimension_sections"), low=0, high=_WIDEST)
    require(len(sections) >= 3 and sections.sum() == pairs, f"rope's sections do not add up to {pairs}")
    places = np.arange(pairs)
    axes = places % 3 * (places // 3 < sections[places % 3]) if interleaved else np.repeat(range(3), sections[:3])
    require(len(axes) == pairs, "rope has more than three sections")
    return axes.astype(np.int32)


def _divisors(w: Weights, pairs: int) -> NDArray[np.float32] | float:
    """The file's divisors of the frequencies.

    LongRoPE has a long and a short set. As in llama.cpp, the loaded context length picks one, so that no result depends
    on later text.
    """
    chosen = w.rope_freqs
    if w.rope_factors_long:
        long = w.rope_factors_long
        short = w.rope_factors_short
        chosen, other = (long, short) if w.config.stretched else (short, long)
        other.array(pairs)
    elif not chosen:
        return 1
    divisors = chosen.array(pairs)
    require((divisors > 0).all(), "rope's divisors are not positive")
    return divisors


def _factor(c: Config) -> float:
    return c.positive("rope.scaling.factor", c.positive("rope.scale_linear", 1))


def _yarn_ramp(c: Config, pairs: int, base: float, whole_pairs: bool) -> NDArray[np.float64]:
    """YaRN's ramp: 1 for a frequency that rotates often within the original context and is not scaled, 0 if seldom."""

    def pair_with(turns: float) -> float:
        return pairs * math.log(c.original_context / (2 * math.pi * turns)) / math.log(base)

    low = max(0, pair_with(c.positive("rope.scaling.yarn_beta_fast", 32)))
    high = min(2 * pairs - 1, pair_with(c.positive("rope.scaling.yarn_beta_slow", 1)))
    if whole_pairs:
        low = math.floor(low)
        high = math.ceil(high)
    ramp = ((np.arange(pairs) - low) / max(high - low, 0.001)).clip(0, 1)
    return (1 - ramp) * c.metadata.number(c.key("rope.scaling.yarn_ext_factor"), 1, low=0, high=1)


def _yarn_magnitude(c: Config) -> float:
    growth = yarn_growth(c)
    usual = (1 + growth) / (1 + growth * c.positive("rope.scaling.yarn_log_multiplier", 0))
    stated = c.positive("rope.scaling.yarn_attn_factor", None)
    if stated is None:
        return usual
    # This key holds either transformers' whole magnitude (above 1) or vLLM's damping factor on the usual one. llama.cpp
    # ignores the key; its own factor is `rope.scaling.attn_factor`.
    return stated if stated > 1 else stated * (1 + growth)
