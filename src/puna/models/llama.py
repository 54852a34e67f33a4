"""Llama, and the models that share its layout, such as Mistral and SmolLM."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights


@family("llama")
def llama(w: Weights, c: Config, batch: Batch) -> Value:
    x, rope = nn.embed(w.token_embd, batch), nn.rope(w, batch, neighbours=True)
    for layer in w.layers:
        x += nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope)
        x += nn.gated_mlp(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu)
    return nn.head(w, x, batch)


@converts("llama", "LlamaForCausalLM", "MistralForCausalLM")
def convert(model: Checkpoint) -> None:
    model.config.require(hidden_act="silu")
    hugging_face.describe_decoder(model)
    hugging_face.interleave_rope(model)
    # This architecture has no window in GGUF, so early Mistral models are exact only within theirs.
    context = model.metadata["context_length"]
    model.metadata["context_length"] = min(context, model.config.count("sliding_window", context))
