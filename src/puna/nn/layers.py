"""Projections, norms and feed-forward layers. Each adds its bias if the file has one."""

import numpy as np
from numpy.typing import NDArray

from puna.graph.ops import MatMul, Norm
from puna.graph.value import Value, constant, derive, require
from puna.nn.functions import Activation
from puna.nn.weights import Weights


def linear(w: Weights, x: Value, width: int) -> Value:
    y = derive(MatMul(w.matrix(width, x.width)), x, width=width)
    if (scale := second_scale(w, 1)) is not None:
        y *= constant(scale)
    return y + w.vector(width, name="bias") if "bias" in w else y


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
    group = group or x.width
    return _affine(w, normalize(x, group, w.config.epsilon("layer_norm_rms_epsilon")), group)


def layer_norm(w: Weights, x: Value) -> Value:
    return _affine(w, normalize(x, x.width, w.config.epsilon("layer_norm_epsilon"), centred=True), x.width)


def mlp(layer: Weights, x: Value, activation: Activation, width: int | None = None, suffix: str = "") -> Value:
    up = linear(layer["ffn_up" + suffix], x, width or layer.config.ffn_width)
    return linear(layer["ffn_down" + suffix], activation(up), x.width)


def gated_mlp(layer: Weights, x: Value, activation: Activation, width: int | None = None, suffix: str = "") -> Value:
    gate, up = (linear(layer[name + suffix], x, width or layer.config.ffn_width) for name in ("ffn_gate", "ffn_up"))
    return linear(layer["ffn_down" + suffix], activation(gate) * up, x.width)
