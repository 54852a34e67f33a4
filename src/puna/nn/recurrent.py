"""Layers whose state has a fixed size."""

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
from puna.nn.layers import linear, normalize, plain_norm, rms_norm
from puna.nn.weights import Weights

_MAMBA_CHANNELS = 64  # that run together as one head
_MOST_SHARING = 64


class StateSizes(NamedTuple):
    heads: int
    groups: int  # of heads that share a key
    key_width: int
    inner: int  # the width of all heads' values

    @classmethod
    def of(cls, c: Config) -> "StateSizes":
        s = cls(*(c.count(f"ssm.{name}") for name in ("time_step_rank", "group_count", "state_size", "inner_size")))
        require(s.inner % s.heads == 0 and s.heads % s.groups == 0, f"recurrent layers have {s}")
        return s

    @property
    def keys(self) -> int:
        return self.groups * self.key_width

    @property
    def qkv(self) -> tuple[int, int, int]:
        return self.keys, self.keys, self.inner


def filtered(x: Value, taps: NDArray[np.float32], batch: Batch) -> Value:
    """Each column through a causal filter. `taps` is [tap, column], oldest first."""
    if not batch.causal:
        raise UnsupportedError("the model has recurrent layers that look ahead; puna runs only causal ones")
    return derive(CausalConv(np.ascontiguousarray(taps), batch.layout.add_to_slot((len(taps) - 1) * x.width)), x)


def convolve(w: Weights, x: Value, batch: Batch, length_key: str = "ssm.conv_kernel") -> Value:
    y = filtered(x, w.array(x.width, w.config.count(length_key, low=2, high=16)).T, batch)
    return y + w.vector(x.width, name="bias") if "bias" in w else y


def unit_heads(x: Value, width: int, epsilon: float) -> Value:
    """Each head over its length. `epsilon` is added to the square of that."""
    return normalize(x, width, epsilon / width) * width**-0.5


def steps_and_decays(layer: Weights, rates: Value, heads: int) -> tuple[Value, Value]:
    """`rates` has a column for each head, or several."""
    steps = apply("softplus", rates + layer.ssm_dt.vector(rates.width, name="bias"))
    return steps, apply("exp", steps * constant(layer.array(heads, name="ssm_a").repeat(rates.width // heads)))


def mamba(layer: Weights, x: Value, batch: Batch) -> Value:
    """The first Mamba, in which each number of the state has its own rate of decay."""
    c = layer.config
    inner, key_width, rank = (c.count(f"ssm.{name}") for name in ("inner_size", "state_size", "time_step_rank"))
    mixed, gate = linear(layer.ssm_in, x, 2 * inner).split(inner, inner)
    v = silu(convolve(layer.ssm_conv1d, mixed, batch))
    parts = linear(layer.ssm_x, v, rank + 2 * key_width).split(rank, key_width, key_width)
    if layer.ssm_dt_norm:
        parts = [rms_norm(layer[f"ssm_{name}_norm"], part) for name, part in zip(("dt", "b", "c"), parts)]
    elif c.flag("ssm.dt_b_c_rms", False):
        parts = [plain_norm(c, part) for part in parts]
    short, k, q = parts
    steps = apply("softplus", linear(layer.ssm_dt, short, inner))
    heads = inner // math.gcd(inner, _MAMBA_CHANNELS)
    rates = layer.array(inner, key_width, name="ssm_a").reshape(heads, -1, key_width).swapaxes(1, 2).copy()
    y = recur(batch.layout, key_width, q, k, v * steps, steps, constant(np.ones(heads)), rates=rates)
    return linear(layer.ssm_out, (y + v * layer.vector(inner, name="ssm_d")) * silu(gate), x.width)


def mamba2(layer: Weights, x: Value, batch: Batch) -> Value:
    s = StateSizes.of(layer.config)
    widths = s.inner, sum(s.qkv), s.heads
    gate, mixed, rates = linear(layer.ssm_in, x, sum(widths)).split(*widths)
    v, k, q = silu(convolve(layer.ssm_conv1d, mixed, batch)).split(s.inner, s.keys, s.keys)
    steps, decays = steps_and_decays(layer, rates, s.heads)
    skip = constant(layer.array(s.heads, name="ssm_d").repeat(s.inner // s.heads))
    y = (recur(batch.layout, s.key_width, q, k, v, decays, steps) + v * skip) * silu(gate)
    if layer.ssm_norm:
        y = plain_norm(layer.config, y, s.inner // s.groups) * layer.ssm_norm.vector(s.groups, s.inner // s.groups)
    return linear(layer.ssm_out, y, x.width)


def delta_rule(
    layer: Weights, key_width: int, qkv: Sequence[Value], strengths: Value, rates: Value, batch: Batch
) -> Value:
    """The normed results of heads that correct what they recall for each key."""
    (q, k, v) = qkv
    heads = strengths.width
    q = unit_heads(q, key_width, 1e-6) * key_width**-0.5
    k = unit_heads(k, key_width, 1e-6)
    _, decays = steps_and_decays(layer, rates, heads)
    y = recur(batch.layout, key_width, q, k, v, decays, sigmoid(strengths), delta=True)
    return rms_norm(layer.ssm_norm, y, y.width // heads)


def gated_delta_net(
    layer: Weights, qkv: Value, gate: Value, strengths: Value, rates: Value, batch: Batch, in_turn: bool = False
) -> Value:
    """All that follows the input projections, whose layout differs between families.

    Consecutive heads share a query and key, unless the heads take them `in_turn`.
    """
    s = StateSizes.of(layer.config)
    q, k, v = silu(convolve(layer.ssm_conv1d, qkv, batch)).split(*s.qkv)
    if in_turn:
        require(s.heads // s.groups <= _MOST_SHARING, f"more than {_MOST_SHARING} recurrent heads share a key")
        q, k = (x.columns(np.tile(np.arange(s.keys), s.heads // s.groups)) for x in (q, k))
    y = delta_rule(layer, s.key_width, (q, k, v), strengths, rates, batch)
    return linear(layer.ssm_out, y * silu(gate), layer.config.width)
