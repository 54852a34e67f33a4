"""The layers of a vision transformer (ViT), under the tensor names of llama.cpp's projector files."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.gguf import Tensor
from puna.graph.ops import Gather, MatMul
from puna.graph.value import Value, constant, derive, require
from puna.nn.attention import attend, self_attention, write_kv_cache
from puna.nn.batch import Batch
from puna.nn.config import Config
from puna.nn.functions import Activation, concat, gelu
from puna.nn.layers import batched_matmul, gated_mlp, layer_norm, mlp
from puna.nn.rope import Rope, base_frequencies
from puna.nn.weights import Weights
from puna.quant import FORMATS

_MASKED = -3e4  # an attention score that masks a key, and still fits in float16


class AttentionBias(NamedTuple):
    """An attention bias in factored form: each score gains the dot product of a query head's part and a key's row."""

    queries: Value
    keys: Value


def convolution(w: Weights, x: Value, width: int, size: int, name: str = "weight") -> Value:
    """A convolution as a matrix product. Each row of x is a square patch of this size, channels first.

    Only the kernel named "weight" takes the bias.
    """
    kernel = w.matrix(width, x.width // size**2, size, size, name=name)
    y = derive(MatMul(replace(kernel, shape=(width, x.width))), x, width=width)
    return y + w.vector(width, name="bias") if "bias" in w and name == "weight" else y


def block(
    layer: Weights,
    x: Value,
    batch: Batch,
    activation: Activation,
    rope: Rope | None = None,
    *,
    norm: Callable[[Weights, Value], Value] = layer_norm,
    windowed: bool = False,
) -> Value:
    """A pre-norm transformer layer. Its MLP is gated if the file has a gate."""
    x += self_attention(layer, norm(layer.ln1, x), batch, rope, spans=windowed, output="attn_out")
    inner = layer.ffn_up.height  # some files omit the intermediate size, or state it wrongly
    return x + (gated_mlp if layer.ffn_gate else mlp)(layer, norm(layer.ln2, x), activation, inner)


def siglip(v: Weights, batch: Batch, patches: Value, positions: Value, normed: bool = True) -> Value:
    """The whole SigLIP encoder. With `v` bound, it can be passed to `VisionEncoder.trace`."""
    x = convolution(v.patch_embd, patches, positions.width, math.isqrt(patches.width // 3)) + positions
    for layer in v.layers:
        x = block(layer, x, batch, gelu)
    return layer_norm(v.post_ln, x) if normed else x


def mask_bias(keys: Value, queries: Value, heads: int) -> AttentionBias:
    """A bias that masks the marked keys from the marked queries. Each value is 1 for a marked row, and otherwise 0."""
    return AttentionBias(queries.columns([0] * heads), keys * _MASKED)


def relative_position_scores(q: Value, table: NDArray[np.float32], entries: Value) -> Value:
    """The dot products of each query head with the rows of a table that the token's `entries` name."""
    heads = q.width // table.shape[1]
    name = "a table of relative positions"
    tables = Tensor(name, (heads, *table.shape), FORMATS["F32"], np.tile(table.ravel(), heads).view(np.uint8))
    wanted = concat([entries] * heads) + constant(np.repeat(np.arange(heads) * len(table), entries.width))
    return derive(Gather(), batched_matmul(tables, q), wanted, width=wanted.width)


def biased_attention(
    q: Value, k: Value, v: Value, heads: int, batch: Batch, biases: Sequence[AttentionBias], windowed: bool = False
) -> Value:
    """Attention with biases, which are appended to each head as extra columns, so that no score matrix is stored."""
    q = concat([q * (q.width // heads) ** -0.5, *(bias.queries for bias in biases)], heads)
    k = concat([k, *(bias.keys.columns(np.tile(np.arange(bias.keys.width), heads)) for bias in biases)], heads)
    return attend(q, write_kv_cache(k, v, heads, batch, spans=windowed), scale=1)


def axis_frequencies(c: Config, base: float, staggered: bool = False) -> NDArray[np.float64]:
    """The frequencies of 2-D RoPE, as [axis, pair].

    Both axes take a head's even frequencies, unless `staggered`: then the second takes the odd ones.
    """
    require(c.key_width % 4 == 0, "rope cannot turn an image's heads on two axes")
    frequencies = base_frequencies(c.key_width, c.positive("rope.freq_base", base))
    return np.stack([frequencies[::2], frequencies[staggered::2]])


def rope_2d_table(places: NDArray[np.integer], frequencies: NDArray[np.float64]) -> NDArray[np.float32]:
    """The cosines and sines of 2-D RoPE for patches at these positions.

    They are a graph input, to be given to `Rope`.
    """
    angles = np.hstack([np.outer(*axis) for axis in zip(places, frequencies)])
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
