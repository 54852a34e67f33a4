"""Recurrent layers, whose state has a fixed size: Mamba, Mamba2 and gated delta nets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.errors import UnsupportedError
from puna.graph.recurrent import CausalConv, recur
from puna.graph.value import Value, apply, constant, derive, require
from puna.nn.batch import Batch
from puna.nn.config import Config
from puna.nn.functions import sigmoid, silu
from puna.nn.layers import linear, normalize, rms_norm, unweighted_rms_norm
from puna.nn.weights import Weights

_MAMBA_CHANNELS = 64  # Mamba 1's channels are grouped into heads of this many
_MOST_SHARING = 64


class SsmSizes(NamedTuple):
    heads: int
    groups: int  # the heads in a group share a key
    key_width: int
    inner: int  # the width of all heads' values

    @classmethod
    def of(cls, c: Config) -> "SsmSizes":
        s = cls(*(c.count(f"ssm.{name}") for name in ("time_step_rank", "group_count", "state_size", "inner_size")))
        require(s.inner % s.heads == 0 and s.heads % s.groups == 0, f"recurrent layers have {s}")
        return s

    @property
    def keys(self) -> int:
        return self.groups * self.key_width

    @property
    def qkv(self) -> tuple[int, int, int]:
        return self.keys, self.keys, self.inner


def causal_conv(x: Value, taps: NDArray[np.float32], batch: Batch) -> Value:
    """A depthwise causal convolution. `taps` is [tap, column], oldest first."""
    if not batch.causal:
        raise UnsupportedError("the model has recurrent layers that look ahead; puna runs only causal ones")
    return derive(CausalConv(np.ascontiguousarray(taps), batch.layout.add_to_slot((len(taps) - 1) * x.width)), x)


def convolve(w: Weights, x: Value, batch: Batch, length_key: str = "ssm.conv_kernel") -> Value:
    y = causal_conv(x, w.array(x.width, w.config.count(length_key, low=2, high=16)).T, batch)
    return y + w.vector(x.width, name="bias") if "bias" in w else y


def l2_normalize_heads(x: Value, width: int, epsilon: float) -> Value:
    """L2-normalize each head. `epsilon` is added to the squared norm."""
    return normalize(x, width, epsilon / width) * width**-0.5


def steps_and_decays(layer: Weights, rates: Value, heads: int) -> tuple[Value, Value]:
    """The time steps (dt) and the decays exp(dt * A). `rates` has one or several columns for each head."""
    steps = apply("softplus", rates + layer.ssm_dt.vector(rates.width, name="bias"))
    return steps, apply("exp", steps * constant(layer.array(heads, name="ssm_a").repeat(rates.width // heads)))


def mamba(layer: Weights, x: Value, batch: Batch) -> Value:
    """Mamba 1's selective scan, in which each element of the state has its own decay rate."""
    c = layer.config
    inner, key_width, rank = (c.count(f"ssm.{name}") for name in ("inner_size", "state_size", "time_step_rank"))
    mixed, gate = linear(layer.ssm_in, x, 2 * inner).split(inner, inner)
    v = silu(convolve(layer.ssm_conv1d, mixed, batch))
    parts = linear(layer.ssm_x, v, rank + 2 * key_width).split(rank, key_width, key_width)
    if layer.ssm_dt_norm:
        parts = [rms_norm(layer[f"ssm_{name}_norm"], part) for name, part in zip(("dt", "b", "c"), parts)]
    elif c.flag("ssm.dt_b_c_rms", False):
        parts = [unweighted_rms_norm(c, part) for part in parts]
    short, k, q = parts
    steps = apply("softplus", linear(layer.ssm_dt, short, inner))
    heads = inner // math.gcd(inner, _MAMBA_CHANNELS)
    rates = layer.array(inner, key_width, name="ssm_a").reshape(heads, -1, key_width).swapaxes(1, 2).copy()
    y = recur(batch.layout, key_width, q, k, v * steps, steps, constant(np.ones(heads)), rates=rates)
    return linear(layer.ssm_out, (y + v * layer.vector(inner, name="ssm_d")) * silu(gate), x.width)


def mamba2(layer: Weights, x: Value, batch: Batch) -> Value:
    s = SsmSizes.of(layer.config)
    widths = s.inner, sum(s.qkv), s.heads
    gate, mixed, rates = linear(layer.ssm_in, x, sum(widths)).split(*widths)
    v, k, q = silu(convolve(layer.ssm_conv1d, mixed, batch)).split(s.inner, s.keys, s.keys)
    steps, decays = steps_and_decays(layer, rates, s.heads)
    skip = constant(layer.array(s.heads, name="ssm_d").repeat(s.inner // s.heads))
    y = (recur(batch.layout, s.key_width, q, k, v, decays, steps) + v * skip) * silu(gate)
    if layer.ssm_norm:
        y = unweighted_rms_norm(layer.config, y, s.inner // s.groups) * layer.ssm_norm.vector(
            s.groups, s.inner // s.groups
        )
    return linear(layer.ssm_out, y, x.width)


def delta_rule(layer: Weights, key_width: int, qkv: Sequence[Value], betas: Value, rates: Value, batch: Batch) -> Value:
    """The gated delta rule, followed by an RMS norm of each head."""
    (q, k, v) = qkv
    heads = betas.width
    q = l2_normalize_heads(q, key_width, 1e-6) * key_width**-0.5
    k = l2_normalize_heads(k, key_width, 1e-6)
    _, decays = steps_and_decays(layer, rates, heads)
    y = recur(batch.layout, key_width, q, k, v, decays, sigmoid(betas), delta=True)
    return rms_norm(layer.ssm_norm, y, y.width // heads)


def gated_delta_net(
    layer: Weights, qkv: Value, gate: Value, betas: Value, rates: Value, batch: Batch, tiled: bool = False
) -> Value:
    """A gated delta net after its input projections, whose layout differs between families.

    Consecutive value heads share a query and a key, unless `tiled`: then head i uses key head i % groups.
    """
    s = SsmSizes.of(layer.config)
    q, k, v = silu(convolve(layer.ssm_conv1d, qkv, batch)).split(*s.qkv)
    if tiled:
        require(s.heads // s.groups <= _MOST_SHARING, f"more than {_MOST_SHARING} recurrent heads share a key")
        q, k = (x.columns(np.tile(np.arange(s.keys), s.heads // s.groups)) for x in (q, k))
    y = delta_rule(layer, s.key_width, (q, k, v), betas, rates, batch)
    return linear(layer.ssm_out, y * silu(gate), layer.config.width)
