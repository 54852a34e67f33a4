"""Granite 4: Mamba2 layers beside attention, with or without experts."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.models.settings import Whole
from puna.nn import Batch, Config, Value, Weights


@family("granitehybrid")
def granitehybrid(w: Weights, c: Config, batch: Batch) -> Value:
    x, residual = nn.embed(w.token_embd, batch) * c.positive("embedding_scale", 1), c.positive("residual_scale", 1)
    rope = nn.rope(w, batch, neighbours=True) if c.flag("rope.scaling.finetuned", True) else None
    for layer in w.layers:
        normed = nn.rms_norm(layer.attn_norm, x)
        if layer.config.kv_heads:
            x += nn.self_attention(layer, normed, batch, rope, scale=c.positive("attention.scale", None)) * residual
        else:
            x += nn.mamba2(layer, normed, batch) * residual
        normed = nn.rms_norm(layer.ffn_norm, x)
        x += (nn.experts(layer, normed, nn.silu) if c.experts else nn.gated_mlp(layer, normed, nn.silu)) * residual
    return nn.head(w, x, batch, lambda logits: logits / c.positive("logit_scale", 1))


@converts("granitehybrid", "GraniteMoeHybridForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.require(hidden_act="silu", mamba_proj_bias=False)
    hugging_face.describe_decoder(model)
    hugging_face.interleave_rope(model)
    hugging_face.convert_recurrence(model)

    groups = config.count("mamba_n_groups", 1)
    kv_heads = model.metadata["attention.head_count_kv"]
    kinds = config.get("layer_types", list[str], ["mamba"] * model.metadata["block_count"])
    model.metadata |= {
        "attention.head_count_kv": [kv_heads if kind in ("attention", "full_attention") else 0 for kind in kinds],
        "attention.scale": config.real("attention_multiplier", 1),
        "embedding_scale": config.real("embedding_multiplier", 1),
        "residual_scale": config.real("residual_multiplier", 1),
        "logit_scale": config.real("logits_scaling", 1),
        "expert_shared_feed_forward_length": config.count("shared_intermediate_size"),
        # In this architecture the key says whether there is any rope.
        "rope.scaling.finetuned": config.get("position_embedding_type", str, "nope") == "rope",
        "ssm.conv_kernel": config.count("mamba_d_conv"),
        "ssm.state_size": config.count("mamba_d_state"),
        "ssm.group_count": groups,
        "ssm.inner_size": config.count("mamba_expand") * config.count("hidden_size"),
        "ssm.time_step_rank": config.count("mamba_n_heads"),
    }
    model.rearrange(r"\.mamba\.(A_log|D)$", lambda per_head: per_head.reshape(-1, 1))
    model.rearrange(r"\.mamba\.norm\.weight$", lambda gain: gain.reshape(groups, -1))

    if experts := config.get("num_local_experts", Whole):
        model.rename(r"_moe\.input_linear\.weight$", "_moe.experts.gate_up_proj")
        model.rename(r"_moe\.router\.weight$", "_moe.router.layer.weight")
        hugging_face.gather_experts(model, experts)
        mlp = "mlp.shared_expert"
    else:
        model.metadata |= {"expert_count": 0, "expert_used_count": 0}
        model.metadata["feed_forward_length"] = config.count("shared_intermediate_size")
        mlp = "mlp"
    model.split(r"shared_mlp\.input_linear", hugging_face.gate_and_up(f"{mlp}.gate_proj", f"{mlp}.up_proj"))
    model.rename(r"shared_mlp\.output_linear", f"{mlp}.down_proj")
