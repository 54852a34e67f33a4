"""The first Gemma, and what its successors share with it."""

import math

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights


@family("gemma")
def gemma(w: Weights, c: Config, batch: Batch) -> Value:
    x = embed(w, batch)
    rope = nn.rope(w, batch)
    for layer in w.layers:
        x += nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope)
        x += nn.gated_mlp(layer, nn.rms_norm(layer.ffn_norm, x), nn.gelu)
    return nn.head(w, x, batch)


def embed(w: Weights, batch: Batch) -> Value:
    return nn.embed(w.token_embd, batch, scale=math.sqrt(w.config.width))


def head(w: Weights, x: Value, batch: Batch, cap: float | None = None) -> Value:
    """`cap` is for files that do not state a soft cap."""
    return nn.head(w, x, batch, lambda logits: nn.softcap(logits, w.config.positive("final_logit_softcapping", cap)))


@converts("gemma", "GemmaForCausalLM")
def convert(model: Checkpoint) -> None:
    model.config.require(use_bidirectional_attention=False)
    describe(model)
    raise_gains(model)


def describe(model: Checkpoint) -> None:
    config = model.config
    config.assume(tie_word_embeddings=True, head_dim=256)
    config.require(hidden_activation="gelu_pytorch_tanh")
    hugging_face.describe_decoder(model)
    if config.get("tie_word_embeddings", bool, True):
        model.drop(r"^lm_head\.")
    if "final_logit_softcapping" in config:
        model.metadata["final_logit_softcapping"] = config.real("final_logit_softcapping")


def query_scalar(layers: int, width: int, heads: int, head_width: int, *, largest: int) -> int:
    """Attention divides by the root of this. GGUF lacks it; only the 27B model, of `largest` layers, differs."""
    return max(1, width // heads) if layers == largest else head_width


def fold_query_scalar(model: Checkpoint, pattern: str, largest: int) -> None:
    """Where a config states another than GGUF implies, make up for it in these tensors."""
    sizes = map(model.config.count, ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim"))
    if (ratio := query_scalar(*sizes, largest=largest) / model.config.real("query_pre_attn_scalar", 256)) != 1:
        model.compute(pattern, lambda values: values * math.sqrt(ratio))


def raise_gains(model: Checkpoint) -> None:
    """Up to Gemma 3, a norm's weight is kept as its distance from 1."""
    model.compute(r"norm\.weight$", lambda gain: gain + 1)
