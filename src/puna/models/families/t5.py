"""T5 and its encoder alone: relative position buckets, and a decoder that attends to the encoder."""

import math

import numpy as np
from numpy.typing import NDArray

from puna import nn
from puna.models import hugging_face, pooling
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.models.settings import Whole
from puna.nn import Batch, Config, Value, Weights

_REACH = 128  # greater distances share the last bucket; GGUF does not state it


@family("t5encoder")
def t5encoder(w: Weights, c: Config, batch: Batch) -> Value:
    return nn.encoder_head(w, _encode(w, batch.bidirectional()), batch)


@family("t5")
def t5(w: Weights, c: Config, batch: Batch) -> Value:
    memory = _encode(w, batch.source())
    x = nn.embed(w.token_embd, batch)
    layers = w.dec.stack(c.count("decoder_block_count", len(w.layers)))
    bias = _relative_bias(layers[0], causal=True)
    for layer in layers:
        x += nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, scale=1, bias=bias, output="attn_o")
        x += nn.cross_attention(layer, nn.rms_norm(layer.cross_attn_norm, x), memory, batch, scale=1)
        x += _feed_forward(layer, x)
        layer.cross_attn_rel_b.discard()  # early checkpoints hold it, but it was never used
    return nn.logits(w, nn.rms_norm(w.dec.output_norm, x) * (1 if w.output else c.width**-0.5))


def _encode(w: Weights, batch: Batch) -> Value:
    x = nn.embed(w.token_embd, batch)
    layers = w.enc.layers
    bias = _relative_bias(layers[0], causal=False)
    for layer in layers:
        x += nn.self_attention(layer, nn.rms_norm(layer.attn_norm, x), batch, scale=1, bias=bias, output="attn_o")
        x += _feed_forward(layer, x)
    return nn.rms_norm(w.enc.output_norm, x)


def _feed_forward(layer: Weights, x: Value) -> Value:
    x = nn.rms_norm(layer.ffn_norm, x)
    return nn.gated_mlp(layer, x, nn.gelu) if layer.ffn_gate else nn.mlp(layer, x, nn.relu)


def _relative_bias(layer: Weights, causal: bool) -> NDArray[np.float32]:
    """Near distances have a bucket each, and far ones share buckets that widen geometrically."""
    count = layer.config.count("attention.relative_buckets_count", low=4, high=_REACH)
    ahead = np.arange(-_REACH, _REACH + 1)
    each_way, distance = (count, np.maximum(-ahead, 0)) if causal else (count // 2, abs(ahead))
    near = each_way // 2
    share = np.log(np.maximum(distance, 1) / near, dtype=np.float32) / math.log(_REACH / near)
    buckets = np.where(
        distance < near, distance, np.minimum(near + (share * (each_way - near)).astype(int), each_way - 1)
    )
    return layer.attn_rel_b.array(count, layer.config.heads)[buckets + (0 if causal else each_way) * (ahead > 0)].T


@converts("t5encoder", "T5EncoderModel")
def convert_encoder(model: Checkpoint) -> None:
    _convert_common(model)
    pooling.describe(model)


@converts("t5", "T5ForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    config = model.config
    _convert_common(model)
    depth = "num_decoder_layers" if "num_decoder_layers" in config else "num_layers"
    model.metadata |= {
        "decoder_block_count": hugging_face.layer_count(model, depth),
        "decoder_start_token_id": config.get("decoder_start_token_id", Whole, 0),
    }
    model.drop(r"\.EncDecAttention\.relative_attention_bias\.")  # Early checkpoints hold it; nothing reads it.

    # In GGUF, a tied head divides the logits by the root of the width and a separate head does not.
    scaled = config.get("scale_decoder_outputs", bool, config.get("tie_word_embeddings", bool, True))
    if scaled:
        model.compute(r"^lm_head\.weight$", lambda head: head / math.sqrt(config.count("d_model")))
    elif "lm_head.weight" not in model.tensors:
        config.require(tie_word_embeddings=True)
        model.add("lm_head.weight", model.tensor("shared.weight"))


def _convert_common(model: Checkpoint) -> None:
    config = model.config
    # GGUF states neither the distance nor the activation, which follows from whether there is a gate.
    config.require(relative_attention_max_distance=128)
    if model.matching(r"\.wi(_\d)?\."):  # An adapter may not have these tensors.
        config.require(feed_forward_proj="gated-gelu" if model.matching(r"\.wi_\d\.") else "relu")
    epsilon = config.real("layer_norm_epsilon", 1e-6)
    model.metadata |= {
        "block_count": hugging_face.layer_count(model, "num_layers"),
        "context_length": config.count("n_positions", 512),
        "embedding_length": config.count("d_model"),
        "feed_forward_length": config.count("d_ff"),
        "attention.head_count": config.count("num_heads"),
        "attention.key_length": config.count("d_kv"),
        "attention.value_length": config.count("d_kv"),
        "attention.layer_norm_epsilon": epsilon,
        "attention.layer_norm_rms_epsilon": epsilon,
        "attention.relative_buckets_count": config.count("relative_attention_num_buckets", 32),
    }
    # One embedding table is saved under any or all of three names.
    copies = [model.tensors.pop(name) for name in model.matching(r"^(shared|(en|de)coder\.embed_tokens)\.weight$")]
    if copies:
        model.add("shared.weight", copies[0])
