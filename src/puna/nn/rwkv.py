"""What the versions of RWKV have in common."""

import numpy as np

from puna.graph.value import Value, require
from puna.nn.batch import Batch
from puna.nn.config import Config
from puna.nn.functions import Activation, identity, relu, sigmoid, total
from puna.nn.layers import linear, normalize
from puna.nn.recurrent import causal_conv
from puna.nn.weights import Weights

_HEAD_NORM_EPSILON = 64e-5  # GGUF has no key for it


def head_width(c: Config) -> int:
    width = c.count("wkv.head_size")
    require(c.width % width == 0, f"{c.width} columns do not form heads of {width}")
    return width


def token_shift(x: Value, batch: Batch, own: float = 0) -> Value:
    """The previous token's row, which is zero at the start, plus `own` times this token's."""
    return causal_conv(x, np.array([[1], [own]], np.float32).repeat(x.width, axis=1), batch)


def token_shift_delta(x: Value, batch: Batch) -> Value:
    """The previous token's row minus this token's. Each projection reads x plus a learned fraction of it."""
    return token_shift(x, batch, own=-1)


def low_rank(layer: Weights, name: str, x: Value, rank: int, activation: Activation = identity) -> Value:
    return linear(layer[f"time_mix_{name}2"], activation(linear(layer[f"time_mix_{name}1"], x, rank)), x.width)


def head_totals(x: Value, width: int) -> Value:
    """The sum of each head, in each of its columns."""
    columns = np.arange(x.width)
    return total(x.columns(columns.reshape(-1, width).T), x.width // width).columns(columns // width)


def norm_heads(layer: Weights, x: Value) -> Value:
    w = layer.time_mix_ln
    normed = normalize(x, head_width(layer.config), _HEAD_NORM_EPSILON, centred=True)
    return normed * w.vector(x.width) + w.vector(x.width, name="bias")


def channel_mix(layer: Weights, x: Value, batch: Batch, gated: bool) -> Value:
    delta = token_shift_delta(x, batch)

    def project(w: Weights, share: Weights, width: int) -> Value:
        return linear(w, x + delta * share.vector(x.width), width)

    hidden = relu(project(layer.channel_mix_key, layer.channel_mix_lerp_k, layer.config.ffn_width))
    y = linear(layer.channel_mix_value, hidden * hidden, x.width)
    return y * sigmoid(project(layer.channel_mix_receptance, layer.channel_mix_lerp_r, x.width)) if gated else y
