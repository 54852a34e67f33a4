"""Granite 4 and Bamba: Mamba2 layers beside attention, with or without experts."""

from puna import nn
from puna.models import hugging_face, recurrence
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.models.settings import Whole
from puna.nn import Batch, Config, Value, Weights

_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


@family("granitehybrid")
def granitehybrid(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch) * c.positive("embedding_scale", 1)
    residual = c.positive("residual_scale", 1)
    rope = nn.rope(w, batch, interleaved=True) if c.flag("rope.scaling.finetuned", True) else None
    for layer in w.layers:
        normed = nn.rms_norm(layer.attn_norm, x)
        if layer.config.kv_heads:
            x += nn.self_attention(layer, normed, batch, rope, scale=c.positive("attention.scale", None)) * residual
        else:
            x += nn.mamba2(layer, normed, batch) * residual
        normed = nn.rms_norm(layer.ffn_norm, x)
        x += (nn.experts(layer, normed, nn.silu) if c.experts else nn.gated_mlp(layer, normed, nn.silu)) * residual
    return nn.lm_head(w, x, batch, lambda logits: logits / c.positive("logit_scale", 1))


@converts("granitehybrid", "GraniteMoeHybridForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    hugging_face.describe_decoder(model)
    hugging_face.interleave_rope(model)
    recurrence.convert_hybrid_mamba2(model)
    kinds = config.get("layer_types", list[str], ["mamba"] * model.metadata["block_count"])
    recurrence.place_attention(model, (kind in ("attention", "full_attention") for kind in kinds))
    describe_scales(model)
    model.metadata |= {
        "expert_shared_feed_forward_length": config.count("shared_intermediate_size"),
        # In this architecture the key says whether there is any RoPE.
        "rope.scaling.finetuned": config.get("position_embedding_type", str, "nope") == "rope",
    }

    if experts := config.get("num_local_experts", Whole):
        gather_experts(model, experts)
        mlp = "mlp.shared_expert"
    else:
        model.metadata |= {"expert_count": 0, "expert_used_count": 0}
        model.metadata["feed_forward_length"] = config.count("shared_intermediate_size")
        mlp = "mlp"
    model.split(r"shared_mlp\.input_linear", hugging_face.equal_parts(f"{mlp}.gate_proj", f"{mlp}.up_proj"))
    model.rename(r"shared_mlp\.output_linear", f"{mlp}.down_proj")


@converts("granitehybrid", "BambaForCausalLM")
def convert_bamba(model: Checkpoint) -> None:
    model.config.assume(partial_rotary_factor=0.5, rms_norm_eps=1e-5)
    hugging_face.describe_decoder(model)
    recurrence.convert_hybrid_mamba2(model)
    listed = model.config.get("attn_layer_indices", set[Whole], set())
    recurrence.place_attention(model, (i in listed for i in range(model.metadata["block_count"])))
    model.metadata["rope.scaling.finetuned"] = True
    hugging_face.interleave_rope(model)


def describe_scales(model: Checkpoint) -> None:
    model.metadata |= {ours: model.config.real(theirs, 1) for ours, theirs in _SCALES.items()}


def gather_experts(model: Checkpoint, count: int) -> None:
    model.rename(r"_moe\.input_linear\.weight$", "_moe.experts.gate_up_proj")
    model.rename(r"_moe\.router\.weight$", "_moe.router.layer.weight")
    hugging_face.gather_experts(model, count)
