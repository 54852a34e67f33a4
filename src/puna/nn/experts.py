"""Mixtures of experts."""

import numpy as np

from puna.graph.ops import ExpertMatMul, Mix, Softmax, Take, TopK
from puna.graph.value import Value, derive
from puna.nn.functions import Activation, sigmoid
from puna.nn.layers import gated_mlp, linear, second_scale
from puna.nn.weights import Weights


def experts(layer: Weights, x: Value, activation: Activation) -> Value:
    """The best experts, weighted by the softmax of their scores, plus a shared expert if the file has one."""
    c = layer.config
    used, width = c.count("expert_used_count", high=c.experts), c.count("expert_feed_forward_length", c.ffn_width)
    scores = linear(layer.ffn_gate_inp, x, c.experts)
    choices = derive(TopK(), scores, width=used)
    weights = derive(Softmax(), derive(Take(), scores, choices, width=used))
    if layer.ffn_gate_up_exps:
        both = _project(layer.ffn_gate_up_exps, x, choices, 2 * width, x.width)
        gate, up = both.split(used * width, used * width, groups=used)
    else:
        gate, up = (_project(w, x, choices, width, x.width) for w in (layer.ffn_gate_exps, layer.ffn_up_exps))
    results = _project(layer.ffn_down_exps, activation(gate) * up, choices, x.width, width)
    mixed = derive(Mix(), results, weights, width=x.width)
    return mixed + _shared(layer, x, activation) if layer.ffn_up_shexp else mixed


def _project(w: Weights, x: Value, choices: Value, width: int, depth: int) -> Value:
    y = derive(ExpertMatMul(w.matrix(w.config.experts, width, depth)), x, choices, width=choices.width * width)
    if (scales := second_scale(w, w.config.experts)) is not None:
        y *= derive(Take(), scales, choices, width=choices.width).columns(np.arange(y.width) // width)
    return y


def _shared(layer: Weights, x: Value, activation: Activation) -> Value:
    c = layer.config
    y = gated_mlp(layer, x, activation, c.count("expert_shared_feed_forward_length", c.ffn_width), "_shexp")
    return y * sigmoid(linear(layer.ffn_gate_inp_shexp, x, 1)) if layer.ffn_gate_inp_shexp else y
