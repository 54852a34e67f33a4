"""Converts a checkpoint's RoPE settings to GGUF, with each kind of scaling."""

import math
from functools import partial
from typing import Any

import numpy as np

from puna.errors import UnsupportedError
from puna.gguf.lazy_tensor import Array, LazyTensor
from puna.models.checkpoint import Checkpoint
from puna.models.settings import JsonConfig, Positive, Whole
from puna.nn.config import MOST


def section(config: JsonConfig) -> JsonConfig:
    """transformers 5 gathers under rope_parameters what earlier versions kept in rope_scaling and at the top."""
    return config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")


def describe(model: Checkpoint, head_width: int) -> None:
    config = model.config
    rope = section(config)
    if "full_attention" in rope:
        local = rope.section("sliding_attention")
        rope = rope.section("full_attention")
        local.require(rope_type="default", partial_rotary_factor=1)
        model.metadata["rope.freq_base_swa"] = local.real("rope_theta")
    elif "rope_local_base_freq" in config:
        model.metadata["rope.freq_base_swa"] = config.real("rope_local_base_freq")
    rope.assume(**config.values)
    base = rope.real("rope_theta", 10000)
    width = int(head_width * rope.real("partial_rotary_factor", 1))
    model.metadata |= {"rope.freq_base": base, "rope.dimension_count": width}
    if "mrope_section" in rope:
        model.metadata["rope.dimension_sections"] = [*rope.get("mrope_section", tuple[Whole, Whole, Whole]), 0]
    _describe_scaling(model, rope, base, width, head_width)


def _describe_scaling(model: Checkpoint, rope: JsonConfig, base: float, width: int, head_width: int) -> None:
    match rope.get("rope_type", str, rope.get("type", str, "default")):
        case "default" | "mrope":
            pass
        case "linear":
            model.metadata |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.real("factor")}
        case "yarn":
            _describe_yarn(model, rope)
        case "llama3":
            model.add("rope_freqs.weight", LazyTensor((width // 2,), partial(_llama3_divisors, rope, base, width)))
        case "longrope" | "su":
            _describe_longrope(model, rope)
        case "proportional":  # The frequencies are a whole head's, but the lowest ones do not rotate.
            rope.require(factor=1)
            model.metadata["rope.dimension_count"] = head_width
            divisors = LazyTensor(
                (head_width // 2,), lambda: np.where(np.arange(head_width // 2) < width // 2, 1, 1e30)
            )
            model.add("rope_freqs.weight", divisors)
        case other:
            raise UnsupportedError(f"{rope.path} asks for {other!r} rope scaling, which puna does not have")


def _describe_longrope(model: Checkpoint, rope: JsonConfig) -> None:
    original = rope.count("original_max_position_embeddings")
    stretch = max(1, rope.real("factor", rope.count("max_position_embeddings") / original))
    model.metadata |= {
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": rope.real("attention_factor", math.sqrt(1 + math.log(stretch, max(2, original)))),
    }
    for length in ("long", "short"):
        divisors = rope.get(f"{length}_factor", list[Positive])
        model.add(
            f"rope_factors_{length}.weight", LazyTensor((len(divisors),), partial(np.array, divisors, np.float32))
        )


def _describe_yarn(model: Checkpoint, rope: JsonConfig) -> None:
    keys = _yarn(rope)
    model.metadata |= {f"rope.scaling.{key}": value for key, value in keys.items()}
    # Users add YaRN to a config in order to go past the context that it states.
    reach = int(min(keys["factor"] * keys["original_context_length"], MOST))
    model.metadata["context_length"] = max(model.metadata["context_length"], reach)


def _yarn(rope: JsonConfig) -> dict[str, Any]:
    rope.require(truncate=rope.values.get("model_type") != "gpt_oss")  # In GGUF it follows from the architecture.
    context = rope.count("max_position_embeddings")
    original = rope.count("original_max_position_embeddings", context)
    factor = rope.real("factor", context / original)
    keys = {"type": "yarn", "factor": factor, "original_context_length": original}
    growth = 0.1 * math.log(max(factor, 1))
    magnitude = rope.get("attention_factor", Positive, None)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        keys["yarn_log_multiplier"] = rope.real("mscale_all_dim")
        magnitude = magnitude or (1 + growth * rope.real("mscale")) / (1 + growth * rope.real("mscale_all_dim"))
    if "attn_factor" in rope:  # vLLM's key, which transformers ignores
        magnitude = magnitude or rope.real("attn_factor") * (1 + growth)
    if magnitude:  # Up to 1, the key holds a factor on the usual magnitude.
        keys["yarn_attn_factor"] = magnitude if magnitude > 1 else magnitude / (1 + growth)
    optional = {
        "extrapolation_factor": "yarn_ext_factor",
        "beta_fast": "yarn_beta_fast",
        "beta_slow": "yarn_beta_slow",
    }
    return keys | {key: rope.real(theirs) for theirs, key in optional.items() if theirs in rope}


def _llama3_divisors(rope: JsonConfig, base: float, width: int) -> Array:
    """What each frequency is divided by: 1 for fast ones, the full factor for slow ones, a blend between."""
    low = rope.real("low_freq_factor")
    high = rope.real("high_freq_factor")
    frequencies = base ** (-2 * np.arange(width // 2) / width)
    turns = rope.count("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = np.interp(turns, [low, high], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope.real("factor")), np.float32)
