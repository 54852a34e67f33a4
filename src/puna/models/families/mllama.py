"""Llama 3.2 Vision's language model: Llama, with extra layers of cross-attention to the latest images.

llama.cpp lacks this family, so the GGUF names are Ollama's. As in Meta's code, the cross-attention layers do not change
the text before the first image.
"""

import numpy as np

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Change, Checkpoint
from puna.models.ollama import VISION, Translation
from puna.models.registry import converts, family, from_ollama
from puna.models.settings import Whole
from puna.nn import Batch, Config, Value, Weights
from puna.nn.image_attention import ImageCrossAttention


@family("mllama")
def mllama(w: Weights, c: Config, batch: Batch) -> Value:
    cross_layers = c.metadata.integers(c.key("attention.cross_attention_layers"))
    images = ImageCrossAttention(batch, c.width) if batch.layout.input_embedding_width else None
    x = nn.embed(w.token_embd, batch, c.width)
    rope = nn.rope(w, batch, interleaved=True)
    marker = w.image_embd.vector(c.width)  # the image token's embedding; the LM head has no row for it
    if images:
        x = images.marked(x, marker)
    for i, layer in enumerate(w.layers):
        if i not in cross_layers:
            x += nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, rope)
            x += nn.gated_mlp(layer, nn.rms_norm(layer.ffn_norm, x), nn.silu)
        elif images:
            x = images.added(x, _cross_attention_layer(layer, x, images))
        else:
            layer.discard()
    return nn.lm_head(w, x, batch)


def _cross_attention_layer(layer: Weights, x: Value, images: ImageCrossAttention) -> Value:
    """What a cross-attention layer adds to the residual stream."""
    c = layer.config
    first, second = (float(np.tanh(layer.array(1, name=f"cross_attn_{name}_gate")[0])) for name in ("attn", "mlp"))
    q = nn.linear(layer.cross_attn_q_proj, nn.rms_norm(layer.attn_norm, x), c.heads * c.key_width)
    k, v = (nn.linear(layer[f"cross_attn_{name}_proj"], images.rows, c.kv_heads * c.key_width) for name in "kv")
    q = nn.rms_norm(layer.cross_attn_q_norm, q, c.key_width)
    k = nn.rms_norm(layer.cross_attn_k_norm, k, c.key_width)
    seen = nn.linear(layer.cross_attn_o_proj, images.attend(q, k, v, c.kv_heads), c.width) * first
    return seen + nn.gated_mlp(layer, nn.rms_norm(layer.ffn_norm, x + seen), nn.silu) * second


@converts("mllama", "MllamaForConditionalGeneration", "MllamaForCausalLM")
def convert(model: Checkpoint) -> None:
    size = model.config.section("text_config").count("vocab_size", model.config.count("vocab_size", 128256))
    model.config.require(image_token_index=size)
    hugging_face.keep_text_model(model)
    config = model.config
    config.assume(vocab_size=size, rope_theta=5e5, rms_norm_eps=1e-5)
    config.require(hidden_act="silu")
    hugging_face.describe_decoder(model)
    model.metadata["attention.cross_attention_layers"] = config.get("cross_attention_layers", list[Whole])
    model.rename(r"^model\.layers\.(\d+)\.cross_attn[._]", r"blk.\1.cross_attn_")
    hugging_face.interleave_rope(model)
    parts: dict[str, Change] = {r"\g<0>": lambda rows: rows[:size], "image_embd.": lambda rows: rows[size]}
    model.split(r"^model\.embed_tokens\.", parts)


@from_ollama("mllama")
def translate(file: Translation) -> None:
    """The embeddings go on past the head's rows, and the first of the rest is for the token of an image."""
    file.set_aside(*VISION)
    file.default_pretokenizer("llama-bpe")
    size = file.rows("output.weight")
    rows = file.rows("token_embd.weight")
    if size and rows and size < rows:
        file.take_rows("token_embd.weight", size, size + 1, "image_embd.weight")
        file.take_rows("token_embd.weight", 0, size, "token_embd.weight")
        file.trim_vocabulary(size)
