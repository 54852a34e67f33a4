"""Layers whose state has a fixed size."""

from typing import NamedTuple

import numpy as np

from puna.graph.recurrent import Convolve, Recur
from puna.graph.value import Value, apply, constant, derive, require
from puna.nn.batch import Batch
from puna.nn.config import Config
from puna.nn.functions import sigmoid, silu
from puna.nn.layers import linear, normalize, rms_norm
from puna.nn.weights import Weights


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


def convolve(w: Weights, x: Value, batch: Batch) -> Value:
    length = w.config.count("ssm.conv_kernel", low=2, high=16)
    taps = np.ascontiguousarray(w.array(x.width, length).T)
    y = derive(Convolve(taps, batch.layout.add_to_slot((length - 1) * x.width)), x)
    return y + w.vector(x.width, name="bias") if "bias" in w else y


def _recur(s: StateSizes, batch: Batch, *inputs: Value, delta: bool) -> Value:
    return derive(Recur(s.key_width, delta, batch.layout.add_to_slot(s.key_width * s.inner)), *inputs, width=s.inner)


def _steps_and_decays(layer: Weights, rates: Value) -> tuple[Value, Value]:
    steps = apply("softplus", rates + layer.ssm_dt.vector(rates.width, name="bias"))
    return steps, apply("exp", steps * layer.vector(rates.width, name="ssm_a"))


def mamba2(layer: Weights, x: Value, batch: Batch) -> Value:
    s = StateSizes.of(layer.config)
    widths = s.inner, sum(s.qkv), s.heads
    gate, mixed, rates = linear(layer.ssm_in, x, sum(widths)).split(*widths)
    v, k, q = silu(convolve(layer.ssm_conv1d, mixed, batch)).split(s.inner, s.keys, s.keys)
    steps, decays = _steps_and_decays(layer, rates)
    skip = constant(layer.array(s.heads, name="ssm_d").repeat(s.inner // s.heads))
    y = (_recur(s, batch, q, k, v, decays, steps, delta=False) + v * skip) * silu(gate)
    if layer.ssm_norm:
        y = normalize(y, s.inner // s.groups, layer.config.epsilon("layer_norm_rms_epsilon"))
        y *= layer.ssm_norm.vector(s.groups, s.inner // s.groups)
    return linear(layer.ssm_out, y, x.width)


def gated_delta_net(layer: Weights, qkv: Value, gate: Value, strengths: Value, rates: Value, batch: Batch) -> Value:
    """All that follows the input projections, whose layout differs between families."""
    s = StateSizes.of(layer.config)
    q, k, v = silu(convolve(layer.ssm_conv1d, qkv, batch)).split(*s.qkv)
    # Keys have length 1, and queries that over the root of their width.
    q, k = (normalize(x, s.key_width, 1e-6 / s.key_width) * s.key_width**power for x, power in ((q, -1), (k, -0.5)))
    y = _recur(s, batch, q, k, v, _steps_and_decays(layer, rates)[1], sigmoid(strengths), delta=True)
    return linear(layer.ssm_out, rms_norm(layer.ssm_norm, y, s.inner // s.heads) * silu(gate), layer.config.width)
