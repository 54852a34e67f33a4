"""Falcon-H1: attention and Mamba2 in parallel in every layer."""

from functools import partial

import numpy as np

from puna import nn
from puna.errors import ModelFileError
from puna.gguf.lazy_tensor import Array
from puna.models import hugging_face, recurrence
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.models.settings import Positive
from puna.nn import Batch, Config, Value, Weights


@family("falcon-h1")
def falcon_h1(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch)
    for layer in w.layers:
        normed = nn.rms_norm(layer.attn_norm, x)
        x += nn.self_attention(layer, normed, batch, rope) + nn.mamba2(layer, normed, batch)
        gain = layer.vector(x.width, name="ffn_norm")  # this tensor's name has no ".weight"
        x += nn.gated_mlp(layer, nn.unweighted_rms_norm(c, x) * gain, nn.silu)
    return nn.lm_head(w, x, batch)


@converts("falcon-h1", "FalconH1ForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.assume(rms_norm_eps=1e-5, mamba_norm_before_gate=True)
    config.require(attention_bias=False, projectors_bias=False)
    if config.get("mamba_rms_norm", bool, False):
        config.require(mamba_norm_before_gate=False)
    hugging_face.describe_decoder(model)
    recurrence.convert_hybrid_mamba2(model)
    _fold_multipliers(model)


def _fold_multipliers(model: Checkpoint) -> None:
    """GGUF has no keys for the many constant factors, so they are folded into the weights."""
    config = model.config

    def factor(name: str) -> float:
        return config.real(f"{name}_multiplier", 1)

    gate, down = config.get("mlp_multipliers", tuple[Positive, Positive], (1, 1))
    tied = "lm_head.weight" not in model.tensors
    for pattern, by in {
        "embed_tokens": factor("embedding"),
        "final_layernorm": factor("lm_head") / (factor("embedding") if tied else 1),
        "[qv]_proj": factor("attention_in"),
        "k_proj": factor("attention_in") * factor("key"),
        "o_proj": factor("attention_out"),
        "in_proj": factor("ssm_in"),
        "out_proj": factor("ssm_out"),
        "gate_proj": gate,
        "down_proj": down,
    }.items():
        model.compute(rf"\.{pattern}\.", partial(np.multiply, by))

    parts = config.get("ssm_multipliers", tuple[Positive, Positive, Positive, Positive, Positive], [1] * 5)
    inner, groups, key_width, heads = (
        model.metadata[f"ssm.{key}"] for key in ("inner_size", "group_count", "state_size", "time_step_rank")
    )
    heights = [inner, inner, groups * key_width, groups * key_width, heads]

    def scale_parts(rows: Array) -> Array:
        if rows.shape[:-1] != (sum(heights),):
            raise ModelFileError(f"a Mamba layer's input projection has the shape {rows.shape}, against {config.path}")
        return rows * np.array(parts, np.float32).repeat(heights)[:, None]

    model.compute(r"\.in_proj\.", scale_parts)
