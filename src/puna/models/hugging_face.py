"""Steps of conversion that several families share."""

from functools import partial
from typing import Literal

import numpy as np

from puna.errors import ModelFileError
from puna.gguf.lazy_tensor import Array
from puna.models import mtp, rope_settings
from puna.models.checkpoint import Change, Checkpoint
from puna.models.settings import Whole


def layer_count(model: Checkpoint, key: str = "num_hidden_layers") -> int:
    """The number of layers, checked so that it is safe to loop over."""
    layers = model.config.count(key)
    if layers > len(model.tensors):
        raise ModelFileError(f"{model.config.path} states {layers} layers, but there are {len(model.tensors)} tensors")
    return layers


def describe_transformer(model: Checkpoint) -> None:
    """Write the sizes that nearly every family has."""
    config = model.config
    model.metadata |= {
        "block_count": layer_count(model),
        "context_length": config.count("max_position_embeddings"),
        "embedding_length": config.count("hidden_size"),
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": config.count("num_attention_heads"),
    }


def describe_decoder(model: Checkpoint) -> None:
    """Write the sizes and RoPE settings of a decoder with GQA and RMS norms."""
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
    rope_settings.describe(model, head_width)
    model.drop(r"\.rotary_emb\.inv_freq$")  # Old checkpoints keep this table, which follows from the settings.
    if "pooling_type" not in model.metadata and not config.get("tie_word_embeddings", bool, False):
        model.tensor("lm_head.weight")  # Without an LM head, the GGUF file would be taken to have tied embeddings.


def describe_layer_normed_decoder(model: Checkpoint, epsilon_key: str = "layer_norm_eps") -> None:
    """Like `describe_decoder`, for a decoder with LayerNorm."""
    describe_decoder(model)
    del model.metadata["attention.layer_norm_rms_epsilon"]
    model.metadata["attention.layer_norm_epsilon"] = model.config.real(epsilon_key, 1e-5)


def describe_windows(model: Checkpoint, period: int = 0, listed: bool = False) -> None:
    """Write the sliding window. Its layers are listed if `listed`, or if they are not all but every `period`th."""
    config = model.config
    layers = range(1, model.metadata["block_count"] + 1)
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
    """Keep only the language model of a multimodal checkpoint."""
    if "text_config" not in model.config:
        return
    whole = model.config
    model.config = model.config.section("text_config")
    if whole.get("tie_word_embeddings", bool, False):  # the outer setting overrides text_config's
        model.config.values["tie_word_embeddings"] = True
    elif "tie_word_embeddings" in whole:
        model.config.assume(tie_word_embeddings=False)
    model.drop(r"^(model\.)?(vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector|connector|visual)\.")
    model.rename(r"^language_model\.", "")
    model.rename(r"^model\.(language|text)_model\.", "model.")


def restore_prefix(model: Checkpoint) -> None:
    """Add the `model.` prefix, which a decoder that was saved without its LM head lacks."""
    model.rename(r"^(?=(embed_tokens|layers|norm)\.)", "model.")


def interleave_rope(model: Checkpoint, head_width: int | None = None) -> None:
    """Permute the rows of Q and K from NeoX-style RoPE (two halves) to interleaved RoPE (adjacent pairs)."""
    width = head_width or model.metadata["attention.key_length"]
    rope_width = model.metadata.get("rope.dimension_count", width)

    def interleave(rows: Array) -> Array:
        part, rest = np.split(rows.reshape(-1, width, *rows.shape[1:]), [rope_width], axis=1)
        pairs = part.reshape(len(part), 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(part.shape)
        return np.concat([pairs, rest], axis=1).reshape(rows.shape)

    model.rearrange(r"\.[qk]_proj\.(weight|bias)$", interleave)


def equal_parts(*names: str, axis: int = 0) -> dict[str, Change]:
    """For `Checkpoint.split`: the parts of a fused tensor that holds them one after another."""

    def part(index: int, whole: Array) -> Array:
        return np.split(whole, len(names), axis)[index]

    return {name: partial(part, index) for index, name in enumerate(names)}


def gather_experts(model: Checkpoint, count: int) -> None:
    """Give each layer one tensor per expert projection, whether its experts were saved apart or fused."""
    model.metadata |= {"expert_count": count, "expert_used_count": model.config.count("num_experts_per_tok")}
    model.stack_experts(count)
    for theirs, ours in {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.items():
        model.rename(rf"\b\w+\.experts\.{theirs}\.", f"mlp.experts.{ours}.")
    halves = equal_parts("mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight", axis=-2)
    model.split(r"\w+\.experts\.gate_up_proj$", halves)
    model.rename(r"\w+\.experts\.down_proj$", "mlp.experts.down_proj.weight")


def describe_deepseek_experts(model: Checkpoint, gating: int, grouped: bool = True) -> None:
    """Write the settings of a DeepSeek-style MoE: some leading dense layers, and a shared expert."""
    config = model.config
    mtp.describe(model)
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
