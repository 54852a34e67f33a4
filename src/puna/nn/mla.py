"""Multi-head latent attention (MLA): all heads' keys and values come from one latent vector, which alone is cached.

The up-projections are absorbed: each head's key projection is applied to its query, and its value projection to the
attention output.
"""

import numpy as np
from numpy.typing import NDArray

from puna.gguf import Tensor, fetch
from puna.graph.value import Value, require
from puna.nn.attention import attend, write_kv_cache
from puna.nn.batch import Batch
from puna.nn.functions import concat
from puna.nn.layers import batched_matmul, linear, rms_norm
from puna.nn.rope import Rope
from puna.nn.weights import Weights
from puna.quant import FORMATS


def latent_attention(
    layer: Weights, x: Value, batch: Batch, rope: Rope | None = None, attention_temperature: Value | float = 1
) -> Value:
    """Besides the latent, all heads share one part of their key, which is the only part that gets RoPE."""
    c = layer.config
    heads = c.heads
    rank = c.count("attention.kv_lora_rank")
    rope_width = c.count("rope.dimension_count")
    key_width = c.count("attention.key_length_mla", 0, low=0) or c.key_width
    value_width = c.count("attention.value_length_mla", 0, low=0) or c.value_width
    nope_width = key_width - rope_width
    require(nope_width > 0, f"heads {key_width} wide cannot share {rope_width} numbers")
    to_latent, from_latent = _projections(layer, rank, nope_width, value_width)

    q_nope, q_rope = _queries(layer, x, heads * key_width).split(heads * nope_width, heads * rope_width, groups=heads)
    latent, k_rope = linear(layer.attn_kv_a_mqa, x, rank + rope_width).split(rank, rope_width)
    if rope:
        q_rope = rope(q_rope, rope_width)
        k_rope = rope(k_rope, rope_width)
    q = concat([batched_matmul(to_latent, q_nope), q_rope], heads)
    keys = write_kv_cache(concat([rms_norm(layer.attn_kv_a_norm, latent), k_rope]), rank, 1, batch)
    attended = attend(q * attention_temperature, keys, key_width**-0.5)
    return linear(layer.attn_output, batched_matmul(from_latent, attended), x.width)


def _queries(layer: Weights, x: Value, width: int) -> Value:
    if not layer.attn_q_a:
        return linear(layer.attn_q, x, width)
    compressed = linear(layer.attn_q_a, x, layer.config.count("attention.q_lora_rank"))
    return linear(layer.attn_q_b, rms_norm(layer.attn_q_a_norm, compressed), width)


def _projections(layer: Weights, rank: int, nope_width: int, value_width: int) -> tuple[Tensor, Tensor]:
    """For each head, the matrix that takes a query to the latent, and the one that takes the latent to a value."""
    heads = layer.config.heads
    if layer.attn_k_b and (layer.config.count("attention.key_length_mla", 0, low=0) or not layer.attn_kv_b):
        layer.attn_kv_b.discard()  # some files keep both layouts
        return layer.attn_k_b.matrix(heads, rank, nope_width), layer.attn_v_b.matrix(heads, value_width, rank)
    layer.attn_k_b.discard()
    layer.attn_v_b.discard()
    # Early files have one matrix for both. Its key part must be transposed, which needs it dequantized.
    whole = layer.attn_kv_b.matrix(heads * (nope_width + value_width), rank)
    keys, values = (
        np.ascontiguousarray(x)
        for x in np.hsplit(fetch(whole.data).reshape(heads, nope_width + value_width, -1), [nope_width])
    )
    return (
        _floats(whole, whole.format.decode(keys).reshape(heads, nope_width, rank).swapaxes(1, 2)),
        Tensor(whole.name, (heads, value_width, rank), whole.format, values.ravel()),
    )


def _floats(source: Tensor, values: NDArray[np.float32]) -> Tensor:
    name, dtype = ("F32", np.float32) if source.format.name == "F32" else ("F16", np.float16)
    return Tensor(source.name, values.shape, FORMATS[name], np.ascontiguousarray(values, dtype).ravel().view(np.uint8))
