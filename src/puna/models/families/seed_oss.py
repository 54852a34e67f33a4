"""Seed-OSS."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights


@family("seed_oss")
def seed_oss(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch)
    for layer in w.layers:
        x += nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope)
        x += nn.gated_mlp(layer, nn.rms_norm(layer.post_attention_norm, x), nn.silu)
    return nn.lm_head(w, x, batch)


@converts("seed_oss", "SeedOssForCausalLM")
def convert(model: Checkpoint) -> None:
    model.config.assume(head_dim=128)
    model.config.require(hidden_act="silu")
    hugging_face.describe_decoder(model)
