"""Gemma 2: soft caps, norms on both sides of each block, and a sliding window on every other layer."""

from puna import nn
from puna.models.checkpoint import Checkpoint
from puna.models.families import gemma
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights

_LARGEST = 46  # layers in the 27B model


@family("gemma2")
def gemma2(w: Weights, c: Config, batch: Batch) -> Value:
    x = gemma.embed(w, batch)
    rope = nn.rope(w, batch)
    scale = gemma.query_scalar(c.depth, c.width, c.heads, c.key_width, largest=_LARGEST) ** -0.5
    softcap = c.positive("attn_logit_softcapping", 50)
    for i, layer in enumerate(w.layers):
        window = c.count("attention.sliding_window", 4096) if i % 2 == 0 else None
        normed = nn.rms_norm(layer.attn_norm, x)
        attended = nn.self_attention(layer, normed, batch, rope, scale=scale, window=window, softcap=softcap)
        x += nn.rms_norm(layer.post_attention_norm, attended)
        x += nn.rms_norm(layer.post_ffw_norm, nn.gated_mlp(layer, nn.rms_norm(layer.ffn_norm, x), nn.gelu))
    return gemma.lm_head(w, x, batch, cap=30)


@converts("gemma2", "Gemma2ForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    config.assume(attn_logit_softcapping=50, final_logit_softcapping=30)
    gemma.describe(model)
    gemma.add_one_to_norms(model)
    layers = model.metadata["block_count"]
    config.require(
        tie_word_embeddings=True,
        use_bidirectional_attention=False,
        layer_types=["full_attention" if i % 2 else "sliding_attention" for i in range(layers)],
    )
    model.metadata |= {
        "attn_logit_softcapping": config.real("attn_logit_softcapping"),
        "attention.sliding_window": config.count("sliding_window", 4096),
    }
    gemma.fold_query_scalar(model, r"\.q_proj\.", _LARGEST)
