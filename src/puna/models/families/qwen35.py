"""Qwen3.5: the layers of Qwen3-Next with separate input projections, with or without experts."""

from functools import partial

import numpy as np

from puna import nn
from puna.gguf.lazy_tensor import Array
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.families import qwen3next
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights


@family("qwen35")
@family("qwen35moe")
def qwen35(w: Weights, c: Config, batch: Batch) -> Value:
    return qwen3next.decoder(w, batch, _delta_net)


def _delta_net(layer: Weights, x: Value, batch: Batch) -> Value:
    s = nn.SsmSizes.of(layer.config)
    qkv = nn.linear(layer.attn_qkv, x, sum(s.qkv))
    gate = nn.linear(layer.attn_gate, x, s.inner)
    betas, rates = (nn.linear(w, x, s.heads) for w in (layer.ssm_beta, layer.ssm_alpha))
    return nn.gated_delta_net(layer, qkv, gate, betas, rates, batch, tiled=True)


@converts("qwen35", "Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    hugging_face.keep_text_model(model)
    config = model.config
    config.assume(intermediate_size=config.values.get("shared_expert_intermediate_size"), mrope_section=[11, 11, 10])
    model.drop(r"^model\.visual\.")
    s = qwen3next.convert_decoder(model)

    def tiled(rows: Array, start: int = 0) -> Array:
        """Reorder the value heads from row `start` on, from grouped by key head to tiled."""
        before, heads = np.split(rows, [start])
        return np.concat([before, heads.reshape(s.groups, s.heads // s.groups, -1).swapaxes(0, 1).reshape(heads.shape)])

    model.rearrange(r"\.linear_attn\.(in_proj_qkv|conv1d)\.", partial(tiled, start=2 * s.keys))
    model.rearrange(r"\.linear_attn\.(in_proj_[zab]\.|A_log|dt_proj)", tiled)
    model.rearrange(r"\.linear_attn\.out_proj\.", lambda rows: tiled(rows.T).T)


@converts("qwen35moe", "Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
def convert_with_experts(model: Checkpoint) -> None:
    convert(model)
    qwen3next.convert_experts(model)
