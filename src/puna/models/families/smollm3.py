"""SmolLM3: Llama without RoPE in every fourth layer."""

from puna import nn
from puna.models.checkpoint import Checkpoint
from puna.models.families import llama
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights

_PERIOD = 4  # GGUF does not state it


@family("smollm3")
def smollm3(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch, interleaved=True)
    for i, layer in enumerate(w.layers, 1):
        x += nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope if i % _PERIOD else None)
        x += nn.gated_mlp(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu)
    return nn.lm_head(w, x, batch)


@converts("smollm3", "SmolLM3ForCausalLM")
def convert(model: Checkpoint) -> None:
    model.config.assume(tie_word_embeddings=True, rope_theta=2e6)
    llama.convert(model)
    has_rope = [int(i % _PERIOD > 0) for i in range(1, model.metadata["block_count"] + 1)]
    model.config.require(no_rope_layers=has_rope, no_rope_layer_interval=_PERIOD, use_sliding_window=False)
