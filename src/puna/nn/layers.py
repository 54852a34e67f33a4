"""Projections, norms and feed-forward layers. Each adds its bias if the file has one."""

import numpy as np
from numpy.typing import NDArray

from puna.gguf import Tensor
from puna.graph.ops import ExpertMatMul, MatMul, Norm
from puna.graph.value import Value, constant, derive, require
from puna.nn.config import Config
from puna.nn.functions import Activation, clip
from puna.nn.weights import Weights


def matmul(w: Weights, x: Value, width: int) -> Value:
    """x times the weight matrix, with no bias or scale."""
    return w.applied(x, derive(MatMul(w.matrix(width, x.width)), x, width=width))


def batched_matmul(matrices: Tensor, x: Value) -> Value:
    """x times each matrix of a stack, concatenated. x is one input for all, or has a part for each matrix."""
    count, width, depth = matrices.shape
    require(x.width in (depth, count * depth), f"{x.width} columns do not suit {matrices.name}")
    return derive(ExpertMatMul(matrices), x, constant(np.arange(count)), width=count * width)


def linear(w: Weights, x: Value, width: int) -> Value:
    y = _clipped(w, matmul(w, _clipped(w, x, "input"), width), "output")
    if (scale := second_scale(w, 1)) is not None:
        y *= constant(scale)
    return y + w.vector(width, name="bias") if "bias" in w else y


def _clipped(w: Weights, x: Value, end: str) -> Value:
    """Clip a matrix's input or output, if the file has bounds for it, as models trained for phones do."""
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
    """RMSNorm. With `group`, each group of columns (such as a head) is normalized separately, with a shared weight."""
    return w.applied(x, _affine(w, unweighted_rms_norm(w.config, x, group), group or x.width))


def unweighted_rms_norm(c: Config, x: Value, group: int | None = None) -> Value:
    """An RMS norm without a weight."""
    return normalize(x, group or x.width, c.epsilon("layer_norm_rms_epsilon"))


def layer_norm(w: Weights, x: Value) -> Value:
    normed = normalize(x, x.width, w.config.epsilon("layer_norm_epsilon"), centred=True)
    return w.applied(x, _affine(w, normed, x.width))


def grouped_layer_norm(w: Weights, x: Value, group: int) -> Value:
    """LayerNorm of each group of columns separately, with a weight for each group."""
    return normalize(x, group, w.config.epsilon("layer_norm_epsilon"), centred=True) * w.vector(x.width // group, group)


def mlp(layer: Weights, x: Value, activation: Activation, width: int | None = None, suffix: str = "") -> Value:
    up = linear(layer["ffn_up" + suffix], x, width or layer.config.ffn_width)
    return linear(layer["ffn_down" + suffix], activation(up), x.width)


def gated_mlp(layer: Weights, x: Value, activation: Activation, width: int | None = None, suffix: str = "") -> Value:
    gate, up = (linear(layer[name + suffix], x, width or layer.config.ffn_width) for name in ("ffn_gate", "ffn_up"))
    return linear(layer["ffn_down" + suffix], activation(gate) * up, x.width)


def fused_mlp(layer: Weights, x: Value, activation: Activation) -> Value:
    """A gated MLP whose gate and up projections are one matrix, with the gate's rows first."""
    width = layer.config.ffn_width
    gate, up = linear(layer.ffn_up, x, 2 * width).split(width, width)
    return linear(layer.ffn_down, activation(gate) * up, x.width)
