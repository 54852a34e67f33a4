"""The layers of an image encoder, under the names that llama.cpp's projector files give them."""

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
from puna.nn.functions import Activation, gelu, side_by_side
from puna.nn.layers import gated_mlp, layer_norm, mlp, products
from puna.nn.rope import Rope, base_frequencies
from puna.nn.weights import Weights
from puna.quant import FORMATS

_HIDDEN = -3e4  # a score that gives no weight, and that a key's 16 bits can hold


class Bias(NamedTuple):
    """Adds to each score the product of a query's part for that head with a key's row."""

    queries: Value
    keys: Value


def convolution(w: Weights, x: Value, width: int, size: int, name: str = "weight") -> Value:
    """Each row of x is a square of this size, with its channels first. A second kernel has no bias."""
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
    """The usual layer, with its norms first. Its feed-forward part is gated if the file has a gate."""
    x += self_attention(layer, norm(layer.ln1, x), batch, rope, spans=windowed, output="attn_out")
    inner = layer.ffn_up.height  # some files state none, or a wrong one
    return x + (gated_mlp if layer.ffn_gate else mlp)(layer, norm(layer.ln2, x), activation, inner)


def siglip(v: Weights, batch: Batch, patches: Value, positions: Value, normed: bool = True) -> Value:
    """A whole encoder. With its weights given, it is a stage."""
    x = convolution(v.patch_embd, patches, positions.width, math.isqrt(patches.width // 3)) + positions
    for layer in v.layers:
        x = block(layer, x, batch, gelu)
    return layer_norm(v.post_ln, x) if normed else x


def hiding(keys: Value, queries: Value, heads: int) -> Bias:
    """Hides some keys from some queries. Each value is 1 for the rows that are meant, and 0 for the others."""
    return Bias(queries.columns([0] * heads), keys * _HIDDEN)


def chosen_products(q: Value, table: NDArray[np.float32], entries: Value) -> Value:
    """Of each head with the rows of a table that its token names."""
    heads = q.width // table.shape[1]
    name = "a table of relative positions"
    tables = Tensor(name, (heads, *table.shape), FORMATS["F32"], np.tile(table.ravel(), heads).view(np.uint8))
    wanted = side_by_side([entries] * heads) + constant(np.repeat(np.arange(heads) * len(table), entries.width))
    return derive(Gather(), products(tables, q), wanted, width=wanted.width)


def biased_attention(
    q: Value, k: Value, v: Value, heads: int, batch: Batch, biases: Sequence[Bias], windowed: bool = False
) -> Value:
    """The biases are more columns of each head, so no score is ever stored."""
    q = side_by_side([q * (q.width // heads) ** -0.5, *(bias.queries for bias in biases)], heads)
    k = side_by_side([k, *(bias.keys.columns(np.tile(np.arange(bias.keys.width), heads)) for bias in biases)], heads)
    return attend(q, write_kv_cache(k, v, heads, batch, spans=windowed), scale=1)


def axis_frequencies(c: Config, base: float, staggered: bool = False) -> NDArray[np.float64]:
    """[axis, pair], for rope on two axes. Both have every other frequency of a head: the same, unless `staggered`."""
    require(c.key_width % 4 == 0, "rope cannot turn an image's heads on two axes")
    frequencies = base_frequencies(c.key_width, c.positive("rope.freq_base", base))
    return np.stack([frequencies[::2], frequencies[staggered::2]])


def grid_turns(places: NDArray[np.integer], frequencies: NDArray[np.float64]) -> NDArray[np.float32]:
    """For patches at these places on each of two axes, the input of a stage that `Rope` takes."""
    angles = np.hstack([np.outer(*axis) for axis in zip(places, frequencies)])
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
