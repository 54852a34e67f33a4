"""Cohere's Command R and Aya.

From Command R7B on, three layers in four use a sliding window, and only those use RoPE.
"""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights

_PERIOD = 4


@family("command-r")
@family("cohere2")
def command_r(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch, interleaved=True)
    for layer in w.layers:
        normed = nn.layer_norm(layer.attn_norm, x)
        window = layer.config.sliding_window(_PERIOD)
        layer_rope = rope if c.architecture == "command-r" or layer.config.is_sliding(_PERIOD) else None
        attended = nn.self_attention(layer, normed, batch, layer_rope, window=window, head_norm=nn.grouped_layer_norm)
        x += attended + nn.gated_mlp(layer, normed, nn.silu)
    return nn.logits(w, nn.layer_norm(w.output_norm, x)) * c.positive("logit_scale", 1)


@converts("command-r", "CohereForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.assume(tie_word_embeddings=True)
    config.require(hidden_act="silu")
    hugging_face.describe_layer_normed_decoder(model)
    model.metadata |= {
        "context_length": config.count("model_max_length", model.metadata["context_length"]),
        "logit_scale": config.real("logit_scale", 0.0625),
    }


@converts("cohere2", "Cohere2ForCausalLM")
def convert_windowed(model: Checkpoint) -> None:
    model.config.assume(sliding_window=4096)
    convert(model)
    hugging_face.describe_windows(model, _PERIOD)
