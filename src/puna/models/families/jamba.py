"""Jamba: Mamba layers beside attention without RoPE, and experts in some layers."""

from puna import nn
from puna.models import hugging_face, recurrence
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.models.settings import Whole
from puna.nn import Batch, Config, Value, Weights, recurrent


@family("jamba")
def jamba(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    for layer in w.layers:
        mix = nn.self_attention if layer.config.kv_heads else recurrent.mamba
        x += mix(layer, nn.rms_norm(layer.attn_norm, x), batch)
        x += nn.feed_forward(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu, normalized=False)
    return nn.lm_head(w, x, batch)


@converts("jamba", "JambaForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.require(hidden_act="silu", mamba_proj_bias=False)
    hugging_face.describe_decoder(model)
    hugging_face.gather_experts(model, config.count("num_experts"))
    period = config.count("attn_layer_period")
    offset = config.get("attn_layer_offset", Whole)
    recurrence.place_attention(model, (i % period == offset for i in range(model.metadata["block_count"])))
    inner = config.count("mamba_expand") * config.count("hidden_size")
    sizes = config.count("mamba_d_state"), recurrence.step_rank(model, "mamba_dt_rank")
    recurrence.convert_mamba(model, config.count("mamba_d_conv"), inner, *sizes)
