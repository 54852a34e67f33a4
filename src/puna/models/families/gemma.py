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
    return nn.lm_head(w, x, batch)


def embed(w: Weights, batch: Batch) -> Value:
    return nn.embed(w.token_embd, batch, scale=math.sqrt(w.config.width))


def lm_head(w: Weights, x: Value, batch: Batch, cap: float | None = None) -> Value:
    """The LM head with logit soft-capping. `cap` is the default for files that do not state one."""
    return nn.lm_head(w, x, batch, lambda logits: nn.softcap(logits, w.config.positive("final_logit_softcapping", cap)))


@converts("gemma", "GemmaForCausalLM")
def convert(model: Checkpoint) -> None:
    model.config.require(use_bidirectional_attention=False)
    describe(model)
    add_one_to_norms(model)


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
    """`query_pre_attn_scalar`, whose square root divides the attention scores.

    GGUF does not store it. It is the head size except in the 27B model, which has `largest` layers.
    """
    return max(1, width // heads) if layers == largest else head_width


def fold_query_scalar(model: Checkpoint, pattern: str, largest: int) -> None:
    """If the config's `query_pre_attn_scalar` is not the one that GGUF implies, fold the ratio into these tensors."""
    sizes = map(model.config.count, ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim"))
    if (ratio := query_scalar(*sizes, largest=largest) / model.config.real("query_pre_attn_scalar", 256)) != 1:
        model.compute(pattern, lambda values: values * math.sqrt(ratio))


def add_one_to_norms(model: Checkpoint) -> None:
    """Add 1 to the norm weights, which checkpoints up to Gemma 3 store as offsets from 1."""
    model.compute(r"norm\.weight$", lambda gain: gain + 1)
