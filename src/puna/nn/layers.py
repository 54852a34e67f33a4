"""Projections, norms and feed-forward layers. Each adds its bias if the file has one."""

import numpy as np
from numpy.typing import NDArray

from puna.gguf import Tensor
from puna.graph.ops import ExpertMatMul, MatMul, Norm
from puna.graph.value import Value, constant, derive, require
from puna.nn.config import Config
from puna.nn.functions import Activation, clip
from puna.nn.weights import Weights


def product(w: Weights, x: Value, width: int) -> Value:
    """With the matrix alone."""
    return w.applied(x, derive(MatMul(w.matrix(width, x.width)), x, width=width))


def products(matrices: Tensor, x: Value) -> Value:
    """With each of a stack of matrices, side by side. x is as wide as one, or has such a part for each."""
    count, width, depth = matrices.shape
    require(x.width in (depth, count * depth), f"{x.width} columns do not suit {matrices.name}")
    return derive(ExpertMatMul(matrices), x, constant(np.arange(count)), width=count * width)


def linear(w: Weights, x: Value, width: int) -> Value:
    y = _bounded(w, product(w, _bounded(w, x, "input"), width), "output")
    if (scale := second_scale(w, 1)) is not None:
        y *= constant(scale)
    return y + w.vector(width, name="bias") if "bias" in w else y


def _bounded(w: Weights, x: Value, end: str) -> Value:
    """A matrix that was trained for phones may have bounds on what goes into it, and on what comes out."""
    if f"{end}_min" not in w:
        return x
    return clip(x, w.vector(1, name=f"{end}_min"), w.vector(1, name=f"{end}_max"))


def second_scale(w: Weights, count: int) -> NDArray[np.float32] | None:
    """NVFP4 weights have a scale for the whole matrix, or for each expert's."""
    if "input_scale" in w:
        w.array(count, name="input_scale")  # for engines that also round activations to four bits
    return w.array(count, name="scale") if "scale" in w else None


def normalize(x: Value, group: int, epsilon: float, centred: bool = False) -> Value:
    require(x.width % group == 0, f"{x.width} columns do not form groups of {group}")
    return derive(Norm(group, epsilon, centred), x)


def _affine(w: Weights, x: Value, group: int) -> Value:
    def repeated(name: str) -> Value:
        return constant(np.tile(w.array(group, name=name), x.width // group))

    return x * repeated("weight") + repeated("bias") if "bias" in w else x * repeated("weight")


def rms_norm(w: Weights, x: Value, group: int | None = None) -> Value:
    """With `group`, each so many columns are normed apart, and share the weight."""
    return w.applied(x, _affine(w, plain_norm(w.config, x, group), group or x.width))


def plain_norm(c: Config, x: Value, group: int | None = None) -> Value:
    """An RMS norm without a weight."""
    return normalize(x, group or x.width, c.epsilon("layer_norm_rms_epsilon"))


def layer_norm(w: Weights, x: Value) -> Value:
    normed = normalize(x, x.width, w.config.epsilon("layer_norm_epsilon"), centred=True)
    return w.applied(x, _affine(w, normed, x.width))


def grouped_layer_norm(w: Weights, x: Value, group: int) -> Value:
    """Each so many columns are normed apart, and have a weight of their own."""
    return normalize(x, group, w.config.epsilon("layer_norm_epsilon"), centred=True) * w.vector(x.width // group, group)


def mlp(layer: Weights, x: Value, activation: Activation, width: int | None = None, suffix: str = "") -> Value:
    up = linear(layer["ffn_up" + suffix], x, width or layer.config.ffn_width)
    return linear(layer["ffn_down" + suffix], activation(up), x.width)


def gated_mlp(layer: Weights, x: Value, activation: Activation, width: int | None = None, suffix: str = "") -> Value:
    gate, up = (linear(layer[name + suffix], x, width or layer.config.ffn_width) for name in ("ffn_gate", "ffn_up"))
    return linear(layer["ffn_down" + suffix], activation(gate) * up, x.width)


def fused_mlp(layer: Weights, x: Value, activation: Activation) -> Value:
    """A gated layer whose one matrix holds the gate's rows and then the others."""
    width = layer.config.ffn_width
    gate, up = linear(layer.ffn_up, x, 2 * width).split(width, width)
    return linear(layer.ffn_down, activation(gate) * up, x.width)
