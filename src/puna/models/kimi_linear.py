"""Kimi Linear: delta nets with a decay for each key channel, latent attention without rope, and experts."""

from functools import partial

import numpy as np

from puna import nn
from puna.models import hugging_face, recurrence
from puna.models.checkpoint import Array, Checkpoint
from puna.models.registry import converts, family
from puna.models.settings import Whole
from puna.nn import Batch, Config, Value, Weights, recurrent

# transformers' names for settings, and those of the model's own code.
_OWN_KEYS = {
    "max_position_embeddings": "model_max_length",
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
}


@family("kimi-linear")
def kimi_linear(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    for layer in w.layers:
        x += (nn.latent_attention if layer.config.kv_heads else _delta_net)(
            layer, nn.rms_norm(layer.attn_norm, x), batch
        )
        x += (nn.experts if layer.ffn_gate_inp else nn.gated_mlp)(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu)
    return nn.head(w, x, batch)


def _delta_net(layer: Weights, x: Value, batch: Batch) -> Value:
    heads, size = layer.config.heads, layer.config.count("kda.head_dim")

    def convolved(name: str) -> Value:
        projected = nn.linear(layer[f"attn_{name}"], x, heads * size)
        return nn.silu(recurrent.convolve(layer[f"ssm_conv1d_{name}"], projected, batch))

    rates, gate = (nn.linear(layer[f"ssm_{n}_b"], nn.linear(layer[f"ssm_{n}_a"], x, size), heads * size) for n in "fg")
    y = recurrent.delta_rule(layer, size, [*map(convolved, "qkv")], nn.linear(layer.ssm_beta, x, heads), rates, batch)
    return nn.linear(layer.attn_output, y * nn.sigmoid(gate), x.width)


@converts("kimi-linear", "KimiLinearForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.values |= {key: config.values[own] for key, own in _OWN_KEYS.items() if own in config}
    config.require(hidden_act="silu", norm_topk_prob=True, moe_router_activation_func="sigmoid", mla_use_nope=True)
    hugging_face.describe_decoder(model)
    _convert_attention(model)
    _convert_delta_nets(model)
    _convert_experts(model)


def _convert_attention(model: Checkpoint) -> None:
    config = model.config
    config.require(q_lora_rank=None)
    rank, own, shared = (config.count(key) for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"))
    model.metadata |= {
        "attention.head_count_kv": 1,
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + shared,
        "attention.value_length": rank,
        "attention.key_length_mla": own + shared,
        "attention.value_length_mla": config.count("v_head_dim"),
        "rope.dimension_count": shared,
    }

    def by_head(rows: Array) -> Array:
        return rows.reshape(config.count("num_attention_heads"), -1, rank)

    parts = {
        "k_b_proj": lambda rows: by_head(rows)[:, :own].swapaxes(1, 2),
        "v_b_proj": lambda rows: by_head(rows)[:, own:],
    }
    model.split("kv_b_proj", parts)


def _convert_delta_nets(model: Checkpoint) -> None:
    config, layers = model.config, range(model.metadata["block_count"])
    linear = config.section("linear_attn_config")
    recurrence.place_attention(model, (f"model.layers.{i}.self_attn.k_b_proj.weight" in model.tensors for i in layers))
    model.metadata |= {
        "kda.head_dim": linear.count("head_dim", config.count("linear_head_dim", 128)),
        "ssm.conv_kernel": linear.count("short_conv_kernel_size", config.count("linear_conv_kernel_dim", 4)),
    }
    linear.assume(num_heads=config.values.get("linear_num_heads"))
    linear.require(num_heads=config.count("num_attention_heads"))
    model.rename(r"\.forget_gate\.", ".")
    model.split(r"\.conv1d\.", {f".{name}_conv1d.": partial(_third, i) for i, name in enumerate("qkv")})
    hugging_face.convert_recurrence(model)


def _third(index: int, rows: Array) -> Array:
    return np.split(rows, 3)[index]


def _convert_experts(model: Checkpoint) -> None:
    config = model.config
    hugging_face.gather_experts(model, config.count("num_local_experts"))
    model.rename(r"\.block_sparse_moe\.(gate_proj|up_proj|down_proj|gate\.)", r".mlp.\1")
    model.rename(r"_correction_bias$", "_correction.bias")
    dense = len(model.matching(r"\.mlp\.up_proj\.weight$"))
    config.require(mlp_layer_types=["dense" if i < dense else "sparse" for i in range(model.metadata["block_count"])])
    model.metadata |= {
        "leading_dense_block_count": dense,
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_shared_count": config.get("n_shared_experts", Whole),
        "expert_gating_func": nn.SIGMOID,
        "expert_weights_scale": config.real("routed_scaling_factor"),
        "expert_group_count": config.count("n_group", 1),
        "expert_group_used_count": config.count("topk_group", 1),
    }
