"""Falcon and Falcon 2: attention in parallel with the MLP. Falcon 3 uses the Llama architecture."""

import numpy as np

from puna import nn
from puna.gguf.lazy_tensor import Array
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights


@family("falcon")
def falcon(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch)
    for layer in w.layers:
        normed = nn.layer_norm(layer.attn_norm, x)
        attending = nn.layer_norm(layer.attn_norm_2, x) if layer.attn_norm_2 else normed
        x += nn.self_attention(layer, attending, batch, rope) + nn.mlp(layer, normed, nn.exact_gelu)
    return nn.logits(w, nn.layer_norm(w.output_norm, x))


@converts("falcon", "FalconForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.require(activation="gelu", alibi=False, parallel_attn=True, bias=False)
    width = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    if config.get("new_decoder_architecture", bool, False):
        groups = config.count("num_kv_heads", heads)
    else:
        groups = 1 if config.get("multi_query", bool, True) else heads
    config.assume(tie_word_embeddings=True, max_position_embeddings=2048, num_key_value_heads=groups)
    config.assume(intermediate_size=config.count("ffn_hidden_size", 4 * width))
    hugging_face.describe_layer_normed_decoder(model, "layer_norm_epsilon")

    def ungroup(rows: Array) -> Array:
        """Each group of query heads is followed by its key and value."""
        parts = np.split(rows.reshape(groups, -1, width // heads, width), [-2, -1], axis=1)
        return np.concat([part.reshape(-1, width) for part in parts])

    model.rearrange(r"\.query_key_value\.weight$", ungroup)
