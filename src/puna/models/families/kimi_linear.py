"""Kimi Linear: delta nets with a decay for each key channel (KDA), MLA without RoPE, and MoE."""

from puna import nn
from puna.models import hugging_face, recurrence
from puna.models.checkpoint import Checkpoint
from puna.models.families import deepseek2
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights, recurrent

# From DeepSeek's name for each setting to the name in this model's own code.
_OWN_KEYS = {
    "max_position_embeddings": "model_max_length",
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
    "n_routed_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
}


@family("kimi-linear")
def kimi_linear(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    for layer in w.layers:
        mix = nn.latent_attention if layer.config.kv_heads else _delta_net
        x += mix(layer, nn.rms_norm(layer.attn_norm, x), batch)
        x += nn.feed_forward(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu, nn.SIGMOID)
    return nn.lm_head(w, x, batch)


def _delta_net(layer: Weights, x: Value, batch: Batch) -> Value:
    heads = layer.config.heads
    size = layer.config.count("kda.head_dim")

    def convolved(name: str) -> Value:
        projected = nn.linear(layer[f"attn_{name}"], x, heads * size)
        return nn.silu(recurrent.convolve(layer[f"ssm_conv1d_{name}"], projected, batch))

    rates, gate = (nn.linear(layer[f"ssm_{n}_b"], nn.linear(layer[f"ssm_{n}_a"], x, size), heads * size) for n in "fg")
    y = recurrent.delta_rule(layer, size, [*map(convolved, "qkv")], nn.linear(layer.ssm_beta, x, heads), rates, batch)
    return nn.linear(layer.attn_output, y * nn.sigmoid(gate), x.width)


@converts("kimi-linear", "KimiLinearForCausalLM")
def convert(model: Checkpoint) -> None:
    """Its attention and experts are stored as DeepSeek V3's are."""
    config = model.config
    config.assume(n_routed_experts=config.values.get("num_local_experts"), n_group=1, topk_group=1)
    config.values |= {key: config.values[own] for key, own in _OWN_KEYS.items() if own in config}
    config.require(norm_topk_prob=True, moe_router_activation_func="sigmoid", mla_use_nope=True, q_lora_rank=None)
    model.rename(r"\.block_sparse_moe\.(gate_proj|up_proj|down_proj|gate\.)", r".mlp.\1")
    config.values["first_k_dense_replace"] = dense = len(model.matching(r"\.mlp\.up_proj\.weight$"))
    deepseek2.convert_v3(model)
    config.require(mlp_layer_types=["dense" if i < dense else "sparse" for i in range(model.metadata["block_count"])])
    _convert_delta_nets(model)


def _convert_delta_nets(model: Checkpoint) -> None:
    config = model.config
    layers = range(model.metadata["block_count"])
    linear = config.section("linear_attn_config")
    recurrence.place_attention(model, (f"model.layers.{i}.self_attn.k_b_proj.weight" in model.tensors for i in layers))
    model.metadata |= {
        "kda.head_dim": linear.count("head_dim", config.count("linear_head_dim", 128)),
        "ssm.conv_kernel": linear.count("short_conv_kernel_size", config.count("linear_conv_kernel_dim", 4)),
    }
    linear.assume(num_heads=config.values.get("linear_num_heads"))
    linear.require(num_heads=config.count("num_attention_heads"))
    model.rename(r"\.forget_gate\.", ".")
    model.split(r"\.conv1d\.", hugging_face.equal_parts(".q_conv1d.", ".k_conv1d.", ".v_conv1d."))
    recurrence.convert_tensors(model)
