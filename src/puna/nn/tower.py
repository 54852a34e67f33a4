"""The layers of an image encoder, under the names that llama.cpp's projector files give them."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from puna.graph.ops import MatMul
from puna.graph.value import Value, derive, require
from puna.nn.attention import self_attention
from puna.nn.batch import Batch
from puna.nn.config import Config
from puna.nn.functions import Activation, gelu
from puna.nn.layers import gated_mlp, layer_norm, mlp
from puna.nn.rope import Rope, base_frequencies
from puna.nn.weights import Weights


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
    inner = math.prod(layer.ffn_up.shape_of()) // x.width  # some files state none, or a wrong one
    return x + (gated_mlp if layer.ffn_gate else mlp)(layer, norm(layer.ln2, x), activation, inner)


def siglip(v: Weights, batch: Batch, patches: Value, positions: Value) -> Value:
    """A whole encoder. With its weights given, it is a stage."""
    x = convolution(v.patch_embd, patches, positions.width, math.isqrt(patches.width // 3)) + positions
    for layer in v.layers:
        x = block(layer, x, batch, gelu)
    return layer_norm(v.post_ln, x)


def turns(angles: ArrayLike) -> NDArray[np.float32]:
    """From each patch's angle for each pair of a head's numbers, the input of a stage that `Rope` takes."""
    exact = np.asarray(angles, np.float64)
    return np.hstack([np.cos(exact), np.sin(exact)]).astype(np.float32)


def axis_frequencies(c: Config, base: float, staggered: bool = False) -> NDArray[np.float64]:
    """[axis, pair], for rope on two axes. Both have every other frequency of a head: the same, unless `staggered`."""
    require(c.key_width % 4 == 0, "rope cannot turn an image's heads on two axes")
    frequencies = base_frequencies(c.key_width, c.positive("rope.freq_base", base))
    return np.stack([frequencies[::2], frequencies[staggered::2]])


def grid_turns(places: NDArray[np.integer], frequencies: NDArray[np.float64]) -> NDArray[np.float32]:
    """`turns` for patches at these places on each of two axes."""
    return turns(np.hstack([np.outer(*axis) for axis in zip(places, frequencies)]))
