"""GPT-2: learned positions and layer norms."""

import numpy as np

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights


@family("gpt2")
def gpt2(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch) + nn.embed_positions(w.position_embd, batch)
    for layer in w.layers:
        x += nn.self_attention(layer, nn.layer_norm(layer.attn_norm, x), batch)
        x += nn.mlp(layer, nn.layer_norm(layer.ffn_norm, x), nn.gelu)
    return nn.logits(w, nn.layer_norm(w.output_norm, x))


@converts("gpt2", "GPT2LMHeadModel")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.require(activation_function="gelu_new", scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    model.metadata |= {
        "block_count": hugging_face.layer_count(model, "n_layer"),
        "context_length": config.count("n_positions"),
        "embedding_length": config.count("n_embd"),
        "feed_forward_length": config.count("n_inner", 4 * config.count("n_embd")),
        "attention.head_count": config.count("n_head"),
        "attention.layer_norm_epsilon": config.real("layer_norm_epsilon", 1e-5),
    }
    model.drop(r"\.attn\.bias$")  # The causal mask, which old checkpoints keep.
    model.rearrange(r"\.c_(attn|proj|fc)\.weight$", np.transpose)
