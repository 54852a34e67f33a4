"""Mixture-of-experts (MoE) layers and their routers. Biases, gates and shared experts are used if the file has them."""

from typing import NamedTuple

import numpy as np

from puna.gguf import Tensor, fetch
from puna.graph.ops import ExpertMatMul, Gather, Softmax, TopK
from puna.graph.value import Value, constant, derive, require
from puna.nn.config import Config
from puna.nn.functions import Activation, concat, identity, sigmoid, total, weighted_sum
from puna.nn.layers import gated_mlp, linear, mlp, second_scale
from puna.nn.weights import Weights

SOFTMAX, SIGMOID = 1, 2  # the values of GGUF's expert_gating_func
_MOST_EXPERTS = 1 << 16
_MOST_USED = 256
_MOST_GROUPS = 64


class Route(NamedTuple):
    """The experts that each token uses, and their weights."""

    choices: Value
    weights: Value


def route(layer: Weights, x: Value, gating: int = SOFTMAX, normalized: bool = True) -> Route:
    """The MoE router.

    `gating` and `normalized` (the weights sum to 1) are defaults for files that do not state them.
    """
    return route_by(layer, linear(layer.ffn_gate_inp, x, layer.config.count("expert_count")), gating, normalized)


def route_by(layer: Weights, scores: Value, gating: int = SOFTMAX, normalized: bool = True) -> Route:
    """Choose the top experts and their weights from the router's logits."""
    c = layer.config
    gating = c.count("expert_gating_func", 0, low=0, high=SIGMOID) or gating
    normalized = c.flag("expert_weights_norm", normalized)
    count = c.count("expert_count", high=_MOST_EXPERTS)
    probabilities = derive(Softmax(), scores) if gating == SOFTMAX else sigmoid(scores)
    ranking = scores  # logits rank as the probabilities do, without the ties that rounding causes
    if "bias" in layer.exp_probs_b:
        ranking = probabilities + layer.exp_probs_b.vector(count, name="bias")
    elif gating == SIGMOID and _groups(c) > 1:
        ranking = probabilities
    choices = _choose(c, ranking, top_per_group=1 if gating == SOFTMAX else 2)
    weights = _gather(probabilities, choices)
    if normalized:
        weights /= total(weights) + 1e-20
    return Route(choices, weights * c.positive("expert_weights_scale", 1))


def _groups(c: Config) -> int:
    return c.count("expert_group_count", 1, low=0, high=_MOST_GROUPS)


def _choose(c: Config, ranking: Value, top_per_group: int) -> Value:
    """Group-limited top-k routing: the best experts of the best groups.

    A group's score is the sum of its `top_per_group` highest scores.
    """
    used = c.count("expert_used_count", high=_MOST_USED)
    groups = _groups(c)
    if groups <= 1:
        return _top_k(ranking, used)
    size = ranking.width // groups
    group_scores = [total(_gather(group, _top_k(group, top_per_group))) for group in ranking.split(*[size] * groups)]
    kept = _top_k(concat(group_scores), c.count("expert_group_used_count"))
    indices = _gather(constant(np.arange(ranking.width)), kept, size)
    return _gather(indices, _top_k(_gather(ranking, kept, size), used))


def _top_k(x: Value, count: int) -> Value:
    require(count <= x.width, f"a token cannot use {count} of {x.width} experts or groups")
    return derive(TopK(), x, width=count)


def _gather(x: Value, indices: Value, width: int = 1) -> Value:
    return derive(Gather(), x, indices, width=indices.width * width)


def feed_forward(
    layer: Weights, x: Value, activation: Activation, gating: int = SOFTMAX, normalized: bool = True
) -> Value:
    """An MoE if the layer has a router, and otherwise a gated MLP."""
    if layer.ffn_gate_inp:
        return experts(layer, x, activation, route(layer, x, gating, normalized))
    return gated_mlp(layer, x, activation)


def experts(layer: Weights, x: Value, activation: Activation, chosen: Route | None = None) -> Value:
    """The routed experts plus the shared one. By default `x` is also the router's input."""
    mixed = routed_experts(layer, x, activation, chosen or route(layer, x))
    return mixed + shared_expert(layer, x, activation) if layer.ffn_up_shexp else mixed


def routed_experts(
    layer: Weights, x: Value, activation: Activation, chosen: Route, adjust_up: Activation = identity
) -> Value:
    results = expert_results(layer, x, x.width, activation, chosen.choices, adjust_up)
    return weighted_sum(results, chosen.weights)


def ungated_experts(layer: Weights, x: Value, activation: Activation, chosen: Route) -> Value:
    """Routed experts that have only an up and a down projection."""
    inner = _inner_width(layer)
    hidden = activation(_project(layer.ffn_up_exps, x, chosen.choices, inner, x.width))
    return weighted_sum(_project(layer.ffn_down_exps, hidden, chosen.choices, x.width, inner), chosen.weights)


def expert_results(
    layer: Weights, x: Value, width: int, activation: Activation, choices: Value, adjust_up: Activation = identity
) -> Value:
    """The outputs of the chosen experts, concatenated. x is `width` wide, or has one such part for each choice."""
    used = choices.width
    inner = _inner_width(layer)
    if layer.ffn_gate_up_exps:
        both = _project(layer.ffn_gate_up_exps, x, choices, 2 * inner, width)
        gate, up = both.split(used * inner, used * inner, groups=used)
    else:
        gate, up = (_project(w, x, choices, inner, width) for w in (layer.ffn_gate_exps, layer.ffn_up_exps))
    return _project(layer.ffn_down_exps, activation(gate) * adjust_up(up), choices, width, inner)


def _inner_width(layer: Weights) -> int:
    """An expert's intermediate size. If the file does not state it, the tensors tell, since families differ."""
    if stated := layer.config.count("expert_feed_forward_length", 0, low=0):
        return stated
    return layer.ffn_gate_up_exps.height // 2 if layer.ffn_gate_up_exps else layer.ffn_up_exps.height


def _project(w: Weights, x: Value, choices: Value, width: int, depth: int) -> Value:
    count = w.config.experts
    y = derive(ExpertMatMul(_matrices(w, count, width, depth)), x, choices, width=choices.width * width)
    if (scales := second_scale(w, count)) is not None:
        y *= _gather(constant(scales.repeat(width)), choices, width)
    return y + _gather(w.vector(count, width, name="bias"), choices, width) if "bias" in w else y


def _matrices(w: Weights, count: int, width: int, depth: int) -> Tensor:
    """The experts' stacked matrices. The MTP heads of Ollama's files have a separate tensor for each expert."""
    if w or not w["0"]:
        return w.matrix(count, width, depth)
    first, *_ = parts = [w[str(i)].matrix(width, depth) for i in range(count)]
    require(all(part.format == first.format for part in parts), f"{first.name} and its fellows differ in format")
    return Tensor(first.name, (count, width, depth), first.format, np.concat([fetch(part.data) for part in parts]))


def shared_expert(layer: Weights, x: Value, activation: Activation, gated: bool = True) -> Value:
    width = layer.config.count("expert_shared_feed_forward_length", 0, low=0) or layer.ffn_up_shexp.height
    y = (gated_mlp if gated else mlp)(layer, x, activation, width, "_shexp")
    return y * sigmoid(linear(layer.ffn_gate_inp_shexp, x, 1)) if layer.ffn_gate_inp_shexp else y
