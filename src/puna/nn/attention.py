"""Attention layers: multi-head, grouped-query (GQA), sliding-window and cross-attention.

They differ only in the options that they give to the one attention operation.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.graph.layout import Holds, Region
from puna.graph.ops import Attention, AttentionMask, Hadamard, WriteKVCache
from puna.graph.value import Value, derive, require
from puna.nn.batch import Batch
from puna.nn.functions import sigmoid
from puna.nn.layers import linear, rms_norm
from puna.nn.rope import Rope
from puna.nn.weights import Weights

_WIDEST_HEAD = 4096


class CachedKeys(NamedTuple):
    """A layer's keys and values in the KV cache, and the mask of those that a query attends to."""

    stored: Value | None  # None if another graph writes them
    region: Region
    attention_mask: AttentionMask

    def written(self, *keys_and_values: Value) -> "CachedKeys":
        """The same part of the cache, once these have been written to it for the step's tokens."""
        head = self.region.head
        rotated = map(_rotate, keys_and_values, (head.key_rotation, head.value_rotation))
        return self._replace(stored=derive(WriteKVCache(self.region), *rotated, width=0))


def self_attention(
    layer: Weights,
    x: Value,
    batch: Batch,
    rope: Rope | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    spans: bool = False,
    softcap: float | None = None,
    bias: NDArray[np.float32] | None = None,
    gated: bool = False,
    attention_temperature: Value | float = 1,
    head_norm: Callable[[Weights, Value, int], Value] = rms_norm,
    output: str = "attn_output",
) -> Value:
    """Standard self-attention, with GQA. QK norms and attention sinks are applied if the file has them.

    With `gated`, each query head comes with a gate for its output. `attention_temperature` multiplies each token's
    queries. With `spans`, an image's tokens attend to each other in both directions, and in an image encoder attention
    stays within windows.
    """
    c = layer.config
    q, k, v = project_qkv(layer, x, gated)
    if gated:
        q, gate = q.split(q.width // 2, q.width // 2, groups=c.heads)
    if layer.attn_q_norm:
        q = head_norm(layer.attn_q_norm, q, c.key_width)
        k = head_norm(layer.attn_k_norm, k, c.key_width)
    if rope:
        q = rope(q, c.key_width)
        k = rope(k, c.key_width)
    sinks = layer.attn_sinks.array(c.heads) if layer.attn_sinks else None
    keys = write_kv_cache(k, v, c.kv_heads, batch, window, spans=spans)
    attended = attend(q * attention_temperature, keys, scale, softcap, bias, sinks)
    return linear(layer[output], attended * sigmoid(gate) if gated else attended, x.width)


def cross_attention(layer: Weights, x: Value, memory: Value, batch: Batch, scale: float | None = None) -> Value:
    c = layer.config
    q = linear(layer.cross_attn_q, x, c.heads * c.key_width)
    k = linear(layer.cross_attn_k, memory, c.kv_heads * c.key_width)
    v = linear(layer.cross_attn_v, memory, c.kv_heads * c.value_width)
    return linear(layer.cross_attn_o, attend(q, write_cross_kv_cache(k, v, c.kv_heads, batch), scale), x.width)


def project_qkv(layer: Weights, x: Value, gated: bool = False) -> list[Value]:
    """Queries, keys and values, from one matrix or three."""
    c = layer.config
    widths = c.heads * c.key_width * (1 + gated), c.kv_heads * c.key_width, c.kv_heads * c.value_width
    if layer.attn_qkv:
        return linear(layer.attn_qkv, x, sum(widths)).split(*widths)
    return [linear(layer[f"attn_{name}"], x, width) for name, width in zip("qkv", widths)]


def write_kv_cache(
    k: Value,
    v: Value | int,
    heads: int,
    batch: Batch,
    window: int | None = None,
    chunked: bool = False,
    spans: bool = False,
) -> CachedKeys:
    """Write keys and values to the KV cache. For MLA `v` is a number: the values are the first `v` key columns."""
    attention_mask = AttentionMask("earlier" if batch.causal else "all", window, chunked, spans)
    return _write_cache(k, v, heads, batch, batch.holds, attention_mask)


def write_cross_kv_cache(k: Value, v: Value, heads: int, batch: Batch, spans: bool = False) -> CachedKeys:
    """Write the KV cache for cross-attention to the source. With `spans`, a token attends to only part of it."""
    return _write_cache(k, v, heads, batch, "source", AttentionMask("source", spans=spans))


def _write_cache(
    k: Value, v: Value | int, heads: int, batch: Batch, holds: Holds, attention_mask: AttentionMask
) -> CachedKeys:
    require(heads, "a layer has attention, but no key heads")
    inputs, value_width = ((k,), v) if isinstance(v, int) else ((k, v), v.width // heads)
    key_width = k.width // heads
    latent = isinstance(v, int)
    require(all(x.width % heads == 0 for x in inputs), f"keys or values do not form {heads} heads")
    require(min(key_width, value_width) > 0 and not (latent and value_width > key_width), "a head has no room")
    require(max(key_width, value_width) <= _WIDEST_HEAD, f"a head is more than {_WIDEST_HEAD} wide")
    region = batch.layout.add_region(holds, attention_mask.window, heads, key_width, value_width, latent)
    return CachedKeys(None, region, attention_mask).written(*inputs)


def _rotate(x: Value, size: int) -> Value:
    return x if size == 1 else derive(Hadamard(size), x)


def attend(
    q: Value,
    keys: CachedKeys,
    scale: float | None = None,
    softcap: float | None = None,
    bias: NDArray[np.float32] | None = None,
    sinks: NDArray[np.float32] | None = None,
) -> Value:
    """Scaled dot-product attention over cached keys, which may be another layer's.

    The scale defaults to 1 / sqrt(head size).
    """
    region = keys.region
    head = keys.region.head
    heads, rest = divmod(q.width, head.key_width)
    require(heads and not rest and heads % region.heads == 0, f"{heads} query heads cannot share {region.heads} keys")
    require(bias is None or len(bias) == heads, "layers that share a position bias differ in their heads")
    op = Attention(region, scale or head.key_width**-0.5, keys.attention_mask, softcap, bias, sinks)
    inputs = filter(None, (_rotate(q, head.key_rotation), keys.stored))
    attended = Value(op, tuple(inputs), heads * head.value_width, q.rows)
    return _rotate(attended, head.value_rotation)
