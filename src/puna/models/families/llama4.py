"""Llama 4: three layers of chunked attention with RoPE, then one of global attention without it (NoPE)."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.ollama import VISION, Translation
from puna.models.registry import converts, family, from_ollama
from puna.nn import Batch, Config, Value, Weights

_PERIOD = 4


@family("llama4")
def llama4(w: Weights, c: Config, batch: Batch) -> Value:
    # llama.cpp's files state none of these. Of the two published models, only the one with 128 experts has no QK norm.
    usual = {"attention.temperature_scale": 0.1, "attention.temperature_length": 8192, "use_qk_norm": c.experts != 128}
    w = w.assuming({"attention.sliding_window": 8192, **usual})
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch, interleaved=True)
    attention_temperature = nn.attention_temperature(w.config, batch, offset=1)
    for layer in w.layers:
        x += _attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope, attention_temperature)
        normed = nn.rms_norm(layer.ffn_norm, x)
        x += _experts(layer, normed) if layer.ffn_gate_inp else nn.gated_mlp(layer, normed, nn.silu)
    return nn.lm_head(w, x, batch)


def _attention(layer: Weights, x: Value, batch: Batch, rope: nn.Rope, attention_temperature: Value | float) -> Value:
    c = layer.config
    (q, k, v) = nn.project_qkv(layer, x)
    if c.is_sliding(_PERIOD) or not c.window:  # a file without chunks has RoPE everywhere
        q = rope(q, c.key_width)
        k = rope(k, c.key_width)
        if c.flag("use_qk_norm", True):
            q = nn.unweighted_rms_norm(c, q, c.key_width)
            k = nn.unweighted_rms_norm(c, k, c.key_width)
    else:
        q *= attention_temperature
    keys = nn.write_kv_cache(k, v, c.kv_heads, batch, c.sliding_window(_PERIOD), chunked=True)
    return nn.linear(layer.attn_output, nn.attend(q, keys), x.width)


def _experts(layer: Weights, x: Value) -> Value:
    """The router's weight scales each expert's input, not its output."""
    choices, weights = nn.route(layer, x, nn.SIGMOID, normalized=False)
    inputs = nn.concat([x * weight for weight in weights.split(*[1] * weights.width)])
    results = nn.expert_results(layer, inputs, x.width, nn.silu, choices)
    return nn.total(results, x.width) + nn.shared_expert(layer, x, nn.silu)


@converts("llama4", "Llama4ForCausalLM", "Llama4ForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    hugging_face.keep_text_model(model)
    config = model.config
    config.assume(head_dim=128, rope_theta=5e5, rms_norm_eps=1e-5, attn_temperature_tuning=True)
    hugging_face.describe_decoder(model)
    has_rope = [int(i % _PERIOD > 0) for i in range(1, model.metadata["block_count"] + 1)]
    config.values["no_rope_layers"] = config.values.get("no_rope_layers") or has_rope
    config.require(hidden_act="silu", no_rope_layers=has_rope, no_rope_layer_interval=_PERIOD)
    model.metadata |= {
        "feed_forward_length": config.count("intermediate_size_mlp"),
        "expert_feed_forward_length": config.count("intermediate_size"),
        "interleave_moe_layer_step": config.count("interleave_moe_layer_step", 1),
        "attention.sliding_window": config.count("attention_chunk_size"),
        "attention.temperature_length": config.count("floor_scale", 8192),
        "attention.temperature_scale": config.real("attn_scale", 0.1) * bool(config.values["attn_temperature_tuning"]),
        "use_qk_norm": config.get("use_qk_norm", bool, True),
    }
    model.rearrange(r"\.experts\.\w+_proj$", lambda matrices: matrices.swapaxes(1, 2))
    hugging_face.gather_experts(model, config.count("num_local_experts"))


@from_ollama("llama4")
def translate(file: Translation) -> None:
    file.set_aside(*VISION)
