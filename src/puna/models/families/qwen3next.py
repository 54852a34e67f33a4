"""Qwen3-Next: gated delta nets with gated attention every few layers, and experts."""

import re
from collections.abc import Callable

import numpy as np

from puna import nn
from puna.gguf import fetch
from puna.gguf.lazy_tensor import Array
from puna.models import hugging_face, mtp, recurrence
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import KV_HEADS, VISION, Translation
from puna.models.registry import converts, family, from_ollama
from puna.nn import Batch, Config, Value, Weights


@family("qwen3next")
def qwen3next(w: Weights, c: Config, batch: Batch) -> Value:
    return decoder(w, batch, _delta_net)


def decoder(w: Weights, batch: Batch, delta_net: Callable[[Weights, Value, Batch], Value]) -> Value:
    """The decoder stack, shared with Qwen3.5."""
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch, mrope="interleaved")
    for layer in w.layers:
        normed = nn.rms_norm(layer.attn_norm, x)
        if layer.attn_output:
            x += nn.self_attention(layer, normed, batch, rope, gated=True)
        else:
            x += delta_net(layer, normed, batch)
        x += nn.feed_forward(layer, nn.rms_norm(layer.post_attention_norm, x), nn.silu)
    return nn.lm_head(w, x, batch)


def _delta_net(layer: Weights, x: Value, batch: Batch) -> Value:
    s = nn.SsmSizes.of(layer.config)
    if layer.ssm_in:  # early files keep the four projections together, by key head
        *parts, gate = nn.linear(layer.ssm_in, x, 2 * (s.keys + s.inner)).split(*s.qkv, s.inner, groups=s.groups)
        qkv = nn.concat(parts)
    else:
        qkv = nn.linear(layer.attn_qkv, x, sum(s.qkv))
        gate = nn.linear(layer.attn_gate, x, s.inner)
    betas, rates = nn.linear(layer.ssm_ba, x, 2 * s.heads).split(s.heads, s.heads, groups=s.groups)
    return nn.gated_delta_net(layer, qkv, gate, betas, rates, batch)


@converts("qwen3next", "Qwen3NextForCausalLM")
def convert(model: Checkpoint) -> None:
    s = convert_decoder(model)
    convert_experts(model)

    def qkvz(rows: Array) -> list[Array]:
        """Gather the query, key, value and gate rows, which transformers keeps together for each key head."""
        heads = rows.reshape(s.groups, -1, rows.shape[1])
        parts = np.split(heads, np.cumsum([s.key_width, s.key_width, s.inner // s.groups]), axis=1)
        return [part.reshape(-1, rows.shape[1]) for part in parts]

    model.split(
        r"^model\.layers\.(\d+)\.linear_attn\.in_proj_qkvz",
        {r"blk.\1.attn_qkv": lambda rows: np.concat(qkvz(rows)[:3]), r"blk.\1.attn_gate": lambda rows: qkvz(rows)[3]},
    )


def convert_decoder(model: Checkpoint) -> nn.SsmSizes:
    """Convert everything but the experts and the delta nets' input projections."""
    config = model.config
    config.assume(head_dim=256, partial_rotary_factor=0.25)
    mtp.move_after_stack(model)
    hugging_face.describe_decoder(model)
    model.compute(r"(?<!linear_attn\.)norm\.weight$", lambda gain: gain + 1)

    kinds = config.get("layer_types", list[str], [])
    usual = kinds.index("full_attention") + 1 if "full_attention" in kinds else 4
    interval = config.count("full_attention_interval", usual)
    layers = range(1, model.metadata["block_count"] + 1)
    config.require(layer_types=["linear_attention" if i % interval else "full_attention" for i in layers])
    config.require(hidden_act="silu")

    heads = config.count("linear_num_value_heads")
    groups = config.count("linear_num_key_heads")
    s = nn.SsmSizes(heads, groups, config.count("linear_key_head_dim"), heads * config.count("linear_value_head_dim"))
    recurrence.convert_mamba(model, config.count("linear_conv_kernel_dim"), s.inner, s.key_width, s.heads)
    model.metadata |= {"full_attention_interval": interval, "ssm.group_count": s.groups}
    mtp.describe(model)
    return s


def convert_experts(model: Checkpoint) -> None:
    config = model.config
    config.require(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
    hugging_face.gather_experts(model, config.count("num_experts"))
    model.metadata |= {
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.count("shared_expert_intermediate_size"),
    }


@from_ollama("qwen3next", "qwen35", "qwen35moe")
def translate(file: Translation) -> None:
    if head := file.add_mtp_layer():
        _translate_mtp_layer(file, head)
    file.set_aside("mtp.", *VISION)
    file.pad_rope_sections("rope.dimension_sections")
    if any(name.endswith(".ssm_dt") for name in file.tensors):
        file.rename(r"\.ssm_dt$", ".ssm_dt.bias")
        if isinstance(file.values.get(key := file.key(KV_HEADS)), np.ndarray):
            file.values[key] = int(file.metadata.integers(key).max(initial=0))  # the recurrent layers state none


def _translate_mtp_layer(file: Translation, head: str) -> None:
    file.rename(r"^mtp\.layers\.0\.", head)
    for theirs, ours in mtp.QWEN_HEAD_PARTS.items():
        file.rename(rf"^mtp\.{re.escape(theirs)}\.", f"{head}nextn.{ours}.")
    for name, tensor in file.tensors.items():
        if name.startswith(head) and name.endswith("norm.weight") and len(tensor.shape) == 1:
            # Ollama adds the 1 to a norm's gain only in the main stack.
            file.tensors[name] = tensor.with_values(tensor.format.decode(fetch(tensor.data)) + 1)
