"""RWKV-7 (Goose): a recurrent model with a generalized delta rule, which erases and writes along different keys."""

import math

import numpy as np

from puna import nn
from puna.graph.recurrent import recur
from puna.graph.value import apply, constant
from puna.models import recurrence
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.nn import Batch, Config, Value, Weights, recurrent, rwkv
from puna.nn.functions import Activation, identity

_PROJECTIONS = "rwkvag"  # receptance (the query), decay, key, value, learning rate and gate
_RANKS = {"w": "decay", "a": "iclr", "v": "value_residual_mix", "g": "gate"}


@family("rwkv7")
def rwkv7(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.layer_norm(w.token_embd_norm, nn.embed(w.token_embd, batch))
    first_values = None
    for layer in w.layers:
        mixed, first_values = _time_mix(layer, nn.layer_norm(layer.attn_norm, x), first_values, batch)
        x += mixed
        x += rwkv.channel_mix(layer, nn.layer_norm(layer.attn_norm_2, x), batch, gated=False)
    return nn.logits(w, nn.layer_norm(w.output_norm, x))


def _time_mix(layer: Weights, x: Value, first_values: Value | None, batch: Batch) -> tuple[Value, Value]:
    """Returns the layer's output and the first layer's values, which every later layer mixes with its own."""
    size = rwkv.head_width(layer.config)
    delta = rwkv.token_shift_delta(x, batch)
    shares = layer.time_mix_lerp_fused.array(len(_PROJECTIONS), x.width)
    blends = {projection: x + delta * constant(share) for projection, share in zip(_PROJECTIONS, shares)}

    def vector(name: str) -> Value:
        return layer[f"time_mix_{name}"].vector(x.width)

    def low_rank(projection: str, activation: Activation = identity) -> Value:
        rank = layer.config.count(f"attention.{_RANKS[projection]}_lora_rank")
        return rwkv.low_rank(layer, projection, blends[projection], rank, activation)

    q, k, v = (
        nn.linear(layer[f"time_mix_{name}"], blends[name[0]], x.width) for name in ("receptance", "key", "value")
    )
    if first_values is None:
        first_values = v
        for i in range(3):
            layer[f"time_mix_v{i}"].discard()  # files hold placeholders here
    else:
        v += (first_values - v) * nn.sigmoid(low_rank("v") + vector("v0"))
    decays = apply("exp", nn.sigmoid(low_rank("w", nn.tanh) + vector("w0")) * -math.exp(-0.5))
    rates = nn.sigmoid(low_rank("a") + vector("a0"))
    probes = recurrent.l2_normalize_heads(k * vector("k_k"), size, 1e-24)
    k *= (rates - 1) * vector("k_a") + 1
    y = recur(batch.layout, size, q, k, v, decays, constant(np.ones(x.width // size)), probes, probes * rates * -1)
    y = rwkv.norm_heads(layer, y) + v * rwkv.head_totals(q * k * vector("r_k"), size)
    return nn.linear(layer.time_mix_output, y * low_rank("g", nn.sigmoid), x.width), first_values


@converts("rwkv7", "Rwkv7ForCausalLM", "RWKV7ForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    first = "model.layers.0."
    _unify_names(model)
    recurrence.describe_without_attention(model, recurrence.outputs(model, first + "feed_forward.key.weight"))
    model.rename(r"^model\.layers\.(\d+)\.attention\.x_x$", r"blk.\1.time_mix_lerp_fused.weight")  # stacked already
    recurrence.stack_shares(model, r"\.attention\.x_", _PROJECTIONS)
    model.rearrange(r"\.([wav]0|k_k|k_a|r_k|x_k)$", np.ravel)
    model.rename(r"\.([wavg][012]|k_k|k_a|r_k|x_k)$", r"\g<0>.weight")
    # The first layer has no use for these, but llama.cpp expects them there, with this shape.
    model.drop(r"\.0\.attention\.v[012]\.")
    for i in range(3):
        model.add(f"{first}attention.v{i}.weight", model.tensor(f"{first}attention.a{i}.weight"))

    last = f"model.layers.{model.metadata['block_count'] - 1}.attention."
    for projection, name in _RANKS.items():
        model.metadata[f"attention.{name}_lora_rank"] = recurrence.outputs(model, f"{last}{projection}1.weight")
    model.metadata |= {
        "attention.layer_norm_epsilon": config.real("layer_norm_epsilon", config.real("norm_eps", 1e-5)),
        "wkv.head_size": config.count("head_size" if "head_size" in config else "head_dim"),
    }


def _unify_names(model: Checkpoint) -> None:
    """Checkpoints follow either the original code or the flash-linear-attention library."""
    model.rearrange(r"\.[wavg][12]$", np.transpose)
    for pattern, replacement in {
        r"\.blocks\.": ".layers.",
        r"\.attn\.": ".attention.",
        r"\.ffn\.": ".feed_forward.",
        r"\.attn_norm\.": ".ln1.",
        r"\.ffn_norm\.": ".ln2.",
        r"\.g_norm\.": ".ln_x.",
        r"_lora\.lora\.0\.weight$": "1",
        r"_lora\.lora\.2\.weight$": "2",
        r"_lora\.lora\.2\.bias$": "0",
    }.items():
        model.rename(pattern, replacement)
