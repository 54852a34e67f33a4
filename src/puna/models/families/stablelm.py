"""StableLM and Stable Code. The largest has a QK norm for each head, and attention in parallel with the MLP."""

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint, stacked
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights


@family("stablelm")
def stablelm(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    rope = nn.rope(w, batch)
    for layer in w.layers:
        normed = nn.layer_norm(layer.attn_norm, x)
        x += nn.self_attention(layer, normed, batch, rope, head_norm=nn.grouped_layer_norm)
        x += nn.gated_mlp(layer, nn.layer_norm(layer.ffn_norm, x) if layer.ffn_norm else normed, nn.silu)
    return nn.logits(w, nn.layer_norm(w.output_norm, x))


@converts("stablelm", "StableLmForCausalLM")
def convert(model: Checkpoint) -> None:
    model.config.assume(partial_rotary_factor=0.25)
    model.config.require(hidden_act="silu")
    hugging_face.describe_layer_normed_decoder(model)
    for first in model.matching(r"\.norms\.0\.weight$"):
        stem = first.removesuffix("norms.0.weight")
        heads = model.metadata["attention.head_count" if stem.endswith("q_layernorm.") else "attention.head_count_kv"]
        model.add(f"{stem}weight", stacked([model.tensor(f"{stem}norms.{head}.weight") for head in range(heads)]))
    model.drop(r"_layernorm\.norms\.")
