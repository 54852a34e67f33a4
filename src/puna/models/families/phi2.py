"""Phi-1.5 and Phi-2: attention in parallel with the MLP, after one layer norm."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights


@family("phi2")
def phi2(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch)
    for layer in w.layers:
        normed = nn.layer_norm(layer.attn_norm, x)
        x += nn.self_attention(layer, normed, batch, rope) + nn.mlp(layer, normed, nn.gelu)
    return nn.logits(w, nn.layer_norm(w.output_norm, x))


@converts("phi2", "PhiForCausalLM")
def convert(model: Checkpoint) -> None:
    model.config.assume(partial_rotary_factor=0.5)
    model.config.require(hidden_act="gelu_new", qk_layernorm=False)
    hugging_face.describe_layer_normed_decoder(model)
