"""Attention layers. They differ only in the options that they give to the one attention operation."""

import numpy as np
from numpy.typing import NDArray

from puna.graph.layout import Holds
from puna.graph.ops import Attention, Store, Visibility
from puna.graph.value import Value, derive, require
from puna.nn.batch import Batch
from puna.nn.config import Config
from puna.nn.functions import sigmoid
from puna.nn.layers import linear, rms_norm
from puna.nn.rope import Rope
from puna.nn.weights import Weights

_WIDEST_HEAD = 4096


def self_attention(
    layer: Weights,
    x: Value,
    batch: Batch,
    rope: Rope | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    bias: NDArray[np.float32] | None = None,
    gated: bool = False,
    output: str = "attn_output",
) -> Value:
    """With `gated`, each query head comes with a gate for its result. Head norms are applied if the file has them."""
    c = layer.config
    widths = c.heads * c.key_width * (1 + gated), c.kv_heads * c.key_width, c.kv_heads * c.value_width
    if layer.attn_qkv:
        q, k, v = linear(layer.attn_qkv, x, sum(widths)).split(*widths)
    else:
        q, k, v = (linear(layer[f"attn_{name}"], x, width) for name, width in zip("qkv", widths))
    if gated:
        q, gate = q.split(q.width // 2, q.width // 2, groups=c.heads)
    if layer.attn_q_norm:
        q, k = rms_norm(layer.attn_q_norm, q, c.key_width), rms_norm(layer.attn_k_norm, k, c.key_width)
    if rope:
        q, k = rope(q, c.key_width), rope(k, c.key_width)
    visibility = Visibility("earlier" if batch.causal else "all", window)
    attended = _attend(c, q, _store(c, k, v, batch, batch.holds, window), visibility, scale, softcap, bias)
    return linear(layer[output], attended * sigmoid(gate) if gated else attended, x.width)


def cross_attention(layer: Weights, x: Value, memory: Value, batch: Batch, scale: float | None = None) -> Value:
    c = layer.config
    q = linear(layer.cross_attn_q, x, c.heads * c.key_width)
    k = linear(layer.cross_attn_k, memory, c.kv_heads * c.key_width)
    v = linear(layer.cross_attn_v, memory, c.kv_heads * c.value_width)
    attended = _attend(c, q, _store(c, k, v, batch, "source", None), Visibility("source"), scale)
    return linear(layer.cross_attn_o, attended, x.width)


def _store(c: Config, k: Value, v: Value, batch: Batch, holds: Holds, window: int | None) -> Value:
    require(c.kv_heads and c.heads % c.kv_heads == 0, f"{c.heads} query heads cannot share {c.kv_heads} key heads")
    require(max(c.key_width, c.value_width) <= _WIDEST_HEAD, f"a head is more than {_WIDEST_HEAD} wide")
    return derive(Store(batch.layout.add_region(holds, window, c.kv_heads, c.key_width, c.value_width)), k, v, width=0)


def _attend(
    c: Config,
    q: Value,
    stored: Value,
    visibility: Visibility,
    scale: float | None,
    softcap: float | None = None,
    bias: NDArray[np.float32] | None = None,
) -> Value:
    assert isinstance(stored.op, Store)
    require(bias is None or len(bias) == c.heads, "layers that share a position bias differ in their heads")
    op = Attention(stored.op.region, scale or c.key_width**-0.5, visibility, softcap, bias)
    return Value(op, (q, stored), c.heads * c.value_width, q.rows)
