"""Latent attention: all heads' keys and values come from one short vector a token, and only that is cached.

Each head's key projection is applied to its query instead, and its value projection to the attended vector.
"""

import numpy as np
from numpy.typing import NDArray

from puna.gguf import Tensor, fetch
from puna.graph.value import Value, require
from puna.nn.attention import attend, write_kv_cache
from puna.nn.batch import Batch
from puna.nn.functions import side_by_side
from puna.nn.layers import linear, products, rms_norm
from puna.nn.rope import Rope
from puna.nn.weights import Weights
from puna.quant import FORMATS


def latent_attention(
    layer: Weights, x: Value, batch: Batch, rope: Rope | None = None, attention_temperature: Value | float = 1
) -> Value:
    """Multi-head latent attention (MLA). Besides the latent, all heads share a part of their key, which gets RoPE."""
    c = layer.config
    heads = c.heads
    rank = c.count("attention.kv_lora_rank")
    shared = c.count("rope.dimension_count")
    key_width = c.count("attention.key_length_mla", 0, low=0) or c.key_width
    value_width = c.count("attention.value_length_mla", 0, low=0) or c.value_width
    own = key_width - shared
    require(own > 0, f"heads {key_width} wide cannot share {shared} numbers")
    to_latent, from_latent = _projections(layer, rank, own, value_width)

    q_own, q_shared = _queries(layer, x, heads * key_width).split(heads * own, heads * shared, groups=heads)
    latent, k_shared = linear(layer.attn_kv_a_mqa, x, rank + shared).split(rank, shared)
    if rope:
        q_shared = rope(q_shared, shared)
        k_shared = rope(k_shared, shared)
    q = side_by_side([products(to_latent, q_own), q_shared], heads)
    keys = write_kv_cache(side_by_side([rms_norm(layer.attn_kv_a_norm, latent), k_shared]), rank, 1, batch)
    attended = attend(q * attention_temperature, keys, key_width**-0.5)
    return linear(layer.attn_output, products(from_latent, attended), x.width)


def _queries(layer: Weights, x: Value, width: int) -> Value:
    if not layer.attn_q_a:
        return linear(layer.attn_q, x, width)
    short = linear(layer.attn_q_a, x, layer.config.count("attention.q_lora_rank"))
    return linear(layer.attn_q_b, rms_norm(layer.attn_q_a_norm, short), width)


def _projections(layer: Weights, rank: int, own: int, value_width: int) -> tuple[Tensor, Tensor]:
    """For each head, the matrix that takes a query to the latent, and the one that takes the latent to a value."""
    heads = layer.config.heads
    if layer.attn_k_b and (layer.config.count("attention.key_length_mla", 0, low=0) or not layer.attn_kv_b):
        layer.attn_kv_b.discard()  # some files keep both layouts
        return layer.attn_k_b.matrix(heads, rank, own), layer.attn_v_b.matrix(heads, value_width, rank)
    layer.attn_k_b.discard()
    layer.attn_v_b.discard()
    # Early files have one matrix. Its key part must be transposed, which a quantized format does not survive.
    whole = layer.attn_kv_b.matrix(heads * (own + value_width), rank)
    keys, values = (
        np.ascontiguousarray(x) for x in np.hsplit(fetch(whole.data).reshape(heads, own + value_width, -1), [own])
    )
    return (
        _floats(whole, whole.format.decode(keys).reshape(heads, own, rank).swapaxes(1, 2)),
        Tensor(whole.name, (heads, value_width, rank), whole.format, values.ravel()),
    )


def _floats(source: Tensor, values: NDArray[np.float32]) -> Tensor:
    name, dtype = ("F32", np.float32) if source.format.name == "F32" else ("F16", np.float16)
    return Tensor(source.name, values.shape, FORMATS[name], np.ascontiguousarray(values, dtype).ravel().view(np.uint8))
