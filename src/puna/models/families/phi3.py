"""Phi-3 and Phi-4: fused projections, and LongRoPE."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights


@family("phi3")
def phi3(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch)
    for layer in w.layers:
        x += nn.self_attention(
            layer, nn.rms_norm(layer.attn_norm, x), batch, rope, window=layer.config.sliding_window()
        )
        x += nn.fused_mlp(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu)
    return nn.lm_head(w, x, batch)


@converts("phi3", "Phi3ForCausalLM", "Phi4ForCausalLMV")
def convert(model: Checkpoint) -> None:
    model.drop(r"^model\.(vision_tower|mm_projector)\.")
    model.config.assume(rms_norm_eps=1e-5)
    model.config.require(hidden_act="silu")
    hugging_face.describe_decoder(model)
    hugging_face.describe_windows(model)
