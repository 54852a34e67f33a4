"""Steps of conversion that several families share."""

import math
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np

from puna.errors import ModelFileError, UnsupportedError
from puna.models import drafting_head
from puna.models.checkpoint import Array, Change, Checkpoint, Tensor
from puna.models.settings import Positive, Settings, Whole, read_json
from puna.nn.config import MOST

POOLING_TYPES = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
_RANK_POOLING = 4


def layer_count(model: Checkpoint, key: str = "num_hidden_layers") -> int:
    """A depth that is safe to loop over."""
    layers = model.config.count(key)
    if layers > len(model.tensors):
        raise ModelFileError(f"{model.config.path} states {layers} layers, but there are {len(model.tensors)} tensors")
    return layers


def describe_transformer(model: Checkpoint) -> None:
    """State the sizes that nearly every family has."""
    config = model.config
    model.metadata |= {
        "block_count": layer_count(model),
        "context_length": config.count("max_position_embeddings"),
        "embedding_length": config.count("hidden_size"),
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": config.count("num_attention_heads"),
    }


def describe_decoder(model: Checkpoint) -> None:
    """State the sizes and rotary positions of a decoder with grouped-query attention and RMS norms."""
    config = model.config
    describe_transformer(model)
    heads = config.count("num_attention_heads")
    head_width = config.count("head_dim", config.count("hidden_size") // heads)
    model.metadata |= {
        "vocab_size": config.count("vocab_size"),
        "attention.head_count_kv": config.count("num_key_value_heads", heads),
        "attention.key_length": head_width,
        "attention.value_length": head_width,
        "attention.layer_norm_rms_epsilon": config.real("rms_norm_eps", 1e-6),
    }
    if not config.get("is_causal", bool, True):
        model.metadata["attention.causal"] = False
    _describe_rope(model, head_width)
    model.drop(r"\.rotary_emb\.inv_freq$")  # Old checkpoints keep this table, which follows from the settings.
    if "pooling_type" not in model.metadata and not config.get("tie_word_embeddings", bool, False):
        model.tensor("lm_head.weight")  # A GGUF file without a head would pass for a tied one.


def _describe_rope(model: Checkpoint, head_width: int) -> None:
    config = model.config
    # transformers 5 gathers under rope_parameters what earlier versions kept in rope_scaling and at the top.
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    if "full_attention" in rope:
        local, rope = rope.section("sliding_attention"), rope.section("full_attention")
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
    match rope.get("rope_type", str, rope.get("type", str, "default")):
        case "default" | "mrope":
            pass
        case "linear":
            model.metadata |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.real("factor")}
        case "yarn":
            keys = _yarn(rope)
            model.metadata |= {f"rope.scaling.{key}": value for key, value in keys.items()}
            # Users add YaRN to a config to pass the context that it states.
            reach = int(min(keys["factor"] * keys["original_context_length"], MOST))
            model.metadata["context_length"] = max(model.metadata["context_length"], reach)
        case "llama3":
            model.add("rope_freqs.weight", Tensor((width // 2,), partial(_llama3_divisors, rope, base, width)))
        case "longrope" | "su":
            _describe_longrope(model, rope)
        case "proportional":  # The frequencies are those of a whole head, and the slowest do not turn at all.
            rope.require(factor=1)
            model.metadata["rope.dimension_count"] = head_width
            divisors = Tensor((head_width // 2,), lambda: np.where(np.arange(head_width // 2) < width // 2, 1, 1e30))
            model.add("rope_freqs.weight", divisors)
        case other:
            raise UnsupportedError(f"{config.path} asks for {other!r} rope scaling, which puna does not have")


def _describe_longrope(model: Checkpoint, rope: Settings) -> None:
    original = rope.count("original_max_position_embeddings")
    stretch = max(1, rope.real("factor", rope.count("max_position_embeddings") / original))
    model.metadata |= {
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": rope.real("attention_factor", math.sqrt(1 + math.log(stretch, max(2, original)))),
    }
    for length in ("long", "short"):
        divisors = rope.get(f"{length}_factor", list[Positive])
        model.add(f"rope_factors_{length}.weight", Tensor((len(divisors),), partial(np.array, divisors, np.float32)))


def _yarn(rope: Settings) -> dict[str, Any]:
    rope.require(truncate=rope.values.get("model_type") != "gpt_oss")  # In GGUF it follows from the architecture.
    context = rope.count("max_position_embeddings")
    original = rope.count("original_max_position_embeddings", context)
    factor = rope.real("factor", context / original)
    keys = {"type": "yarn", "factor": factor, "original_context_length": original}
    growth, magnitude = 0.1 * math.log(max(factor, 1)), rope.get("attention_factor", Positive, None)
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


def _llama3_divisors(rope: Settings, base: float, width: int) -> Array:
    """What each frequency is divided by: 1 for fast ones, the full factor for slow ones, a blend between."""
    low, high = rope.real("low_freq_factor"), rope.real("high_freq_factor")
    frequencies = base ** (-2 * np.arange(width // 2) / width)
    turns = rope.count("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = np.interp(turns, [low, high], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope.real("factor")), np.float32)


def describe_windows(model: Checkpoint, period: int = 0, listed: bool = False) -> None:
    """State the sliding window, and its layers if `listed` or unless they are all but each `period`th."""
    config, layers = model.config, range(1, model.metadata["block_count"] + 1)
    if "sliding_window" not in config:
        return

    def slide_but_each(period: int) -> list[bool]:
        return [not period or i % period > 0 for i in layers]

    slides = slide_but_each(config.get("sliding_window_pattern", Whole, period))
    if "layer_types" in config:
        kinds = config.get("layer_types", list[Literal["sliding_attention", "full_attention"]])
        slides = [kind == "sliding_attention" for kind in kinds]
    if len(slides) != len(layers):
        raise ModelFileError(f"{config.path} has {len(slides)} layer_types for {len(layers)} layers")
    model.metadata["attention.sliding_window"] = config.count("sliding_window")
    if listed or slides != slide_but_each(period):
        model.metadata["attention.sliding_window_pattern"] = slides


def keep_text_model(model: Checkpoint) -> None:
    """Of a model that also sees or hears, keep the part that reads and writes text."""
    if "text_config" not in model.config:
        return
    whole, model.config = model.config, model.config.section("text_config")
    if whole.get("tie_word_embeddings", bool, False):  # then transformers saves no head, whatever the text's part says
        model.config.values["tie_word_embeddings"] = True
    elif "tie_word_embeddings" in whole:
        model.config.assume(tie_word_embeddings=False)
    model.drop(r"^(model\.)?(vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector|connector|visual)\.")
    model.rename(r"^language_model\.", "")
    model.rename(r"^model\.(language|text)_model\.", "model.")


def restore_prefix(model: Checkpoint) -> None:
    """A decoder that was saved without its head lacks the usual start of its names."""
    model.rename(r"^(?=(embed_tokens|layers|norm)\.)", "model.")


def interleave_rope(model: Checkpoint, head_width: int | None = None) -> None:
    """Reorder query and key rows so that rope turns neighbours, where transformers turns a head's two halves."""
    pairs = (head_width or model.metadata["attention.key_length"]) // 2

    def interleave(rows: Array) -> Array:
        return rows.reshape(-1, 2, pairs, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    model.rearrange(r"\.[qk]_proj\.(weight|bias)$", interleave)


def gate_and_up(gate: str, up: str) -> dict[str, Change]:
    """The parts of a fused projection that holds the gate's rows and then the up projection's, for `split`."""
    return {gate: lambda rows: np.split(rows, 2, axis=-2)[0], up: lambda rows: np.split(rows, 2, axis=-2)[1]}


def gather_experts(model: Checkpoint, count: int) -> None:
    """Give each layer one tensor per expert projection, whether its experts were saved apart or fused."""
    model.metadata |= {"expert_count": count, "expert_used_count": model.config.count("num_experts_per_tok")}
    model.stack_experts(count)
    for theirs, ours in {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.items():
        model.rename(rf"block_sparse_moe\.experts\.{theirs}\.", f"mlp.experts.{ours}.")
    model.split(
        r"\w+\.experts\.gate_up_proj$", gate_and_up("mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight")
    )
    model.rename(r"\w+\.experts\.down_proj$", "mlp.experts.down_proj.weight")


def describe_deepseek_experts(model: Checkpoint, gating: int, grouped: bool = True) -> None:
    """State the experts of a model that is set up as DeepSeek's are: some dense layers first, and a shared expert."""
    config = model.config
    drafting_head.describe(model)
    gather_experts(model, config.count("n_routed_experts"))
    model.rename(r"\.e_score_correction_bias$", ".e_score_correction.bias")
    model.metadata |= {
        "leading_dense_block_count": config.get("first_k_dense_replace", Whole),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_shared_count": config.get("n_shared_experts", Whole, 0),
        "expert_gating_func": gating,
        "expert_weights_scale": config.real("routed_scaling_factor", 1),
        "expert_weights_norm": config.get("norm_topk_prob", bool, False),
    }
    if grouped:
        model.metadata["expert_group_count"] = config.count("n_group", 1)
        model.metadata["expert_group_used_count"] = config.count("topk_group", 1)


def convert_recurrence(model: Checkpoint) -> None:
    """Rewrite the decay, step bias and convolution that Mamba layers and delta nets have in common."""
    model.compute(r"\.A_log$", lambda log: -np.exp(log))
    model.rename(r"\.dt_bias$", ".dt_proj.bias")
    model.rearrange(r"\.conv1d\.weight$", lambda taps: taps.squeeze(1))


class _Module(msgspec.Struct):
    type: str
    path: str


def describe_pooling(model: Checkpoint, others: tuple[str, ...] = ()) -> None:
    """State how a sentence-transformers model makes one vector of a text. Other folders do not say.

    `others` are the kinds of module that the family converts itself.
    """
    listing = model.folder / "modules.json"
    for module in read_json(listing, list[_Module]) if listing.exists() else []:
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling":
            if not module.path.replace("_", "").isalnum():
                raise ModelFileError(f"{listing} puts its pooling in {module.path!r}, which is not a plain folder name")
            model.metadata["pooling_type"] = _pooling_type(Settings.read(model.folder / module.path / "config.json"))
        elif kind not in ("Transformer", "Normalize", *others):
            raise UnsupportedError(f"{listing} lists a {kind!r} module, which GGUF cannot hold for this family")


def _pooling_type(pooling: Settings) -> int:
    flagged = [key.removeprefix("pooling_mode_") for key, on in pooling.values.items() if "_mode_" in key and on]
    stated = pooling.get("pooling_mode", str | list[str], flagged)
    mode = stated if isinstance(stated, str) else " and ".join(stated)
    if mode not in POOLING_TYPES:
        raise UnsupportedError(f"{pooling.path} asks for {mode!r} pooling; GGUF has mean, cls and lasttoken")
    return POOLING_TYPES[mode]


def describe_classifier(model: Checkpoint) -> None:
    """Mark a model as one that scores texts, and name its outputs."""
    labels = model.config.get("id2label", dict[str, str], {"0": "LABEL_0", "1": "LABEL_1"})
    model.metadata |= {
        "pooling_type": _RANK_POOLING,
        "classifier.output_labels": [labels.get(str(i), f"LABEL_{i}") for i in range(len(labels))],
    }
