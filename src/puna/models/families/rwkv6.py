"""RWKV-6 (Finch): a recurrent model whose decay depends on the token."""

from functools import partial

import numpy as np

from puna import nn
from puna.graph.recurrent import recur
from puna.graph.value import apply, constant
from puna.models import recurrence
from puna.models.checkpoint import Checkpoint
from puna.models.registry import converts, family
from puna.models.settings import Whole
from puna.nn import Batch, Config, Value, Weights, rwkv

_PROJECTIONS = "wkvrg"  # decay, key, value, receptance (the query) and gate


@family("rwkv6")
def rwkv6(w: Weights, c: Config, batch: Batch) -> Value:
    x = nn.layer_norm(w.token_embd_norm, nn.embed(w.token_embd, batch))
    period = c.count("rescale_every_n_layers", 0, low=0)
    for i, layer in enumerate(w.layers, 1):
        x += _time_mix(layer, nn.layer_norm(layer.attn_norm, x), batch)
        x += rwkv.channel_mix(layer, nn.layer_norm(layer.attn_norm_2, x), batch, gated=True)
        if period and i % period == 0:
            x *= 0.5
    return nn.logits(w, nn.layer_norm(w.output_norm, x))


def _time_mix(layer: Weights, x: Value, batch: Batch) -> Value:
    size = rwkv.head_width(layer.config)
    heads = x.width // size
    (for_decay, *others) = _blends(layer, x, batch)
    names = "key", "value", "receptance", "gate"
    k, v, q, gate = (nn.linear(layer[f"time_mix_{name}"], blend, x.width) for name, blend in zip(names, others))
    rates = rwkv.low_rank(layer, "decay_w", for_decay, layer.config.count("time_decay_extra_dim"), nn.tanh)
    decays = apply("exp", apply("exp", rates + layer.time_mix_decay.vector(x.width)) * -1)
    # A token reads the state before its own update, and its own value is added separately with a bonus weight.
    earlier = (rwkv.token_shift(part, batch) for part in (k, v, decays))
    y = recur(batch.layout, size, q, *earlier, constant(np.ones(heads)))
    y += v * rwkv.head_totals(q * k * layer.time_mix_first.vector(heads, size), size)
    return nn.linear(layer.time_mix_output, rwkv.norm_heads(layer, y) * nn.silu(gate), x.width)


def _blends(layer: Weights, x: Value, batch: Batch) -> list[Value]:
    """The data-dependent token shift: for each projection, an interpolation of this token and the previous one."""
    delta = rwkv.token_shift_delta(x, batch)
    count = len(_PROJECTIONS)
    rank = layer.config.count("time_mix_extra_dim")
    short = nn.tanh(nn.linear(layer.time_mix_w1, x + delta * layer.time_mix_lerp_x.vector(x.width), count * rank))
    shares = nn.batched_matmul(layer.time_mix_w2.matrix(count, x.width, rank), short).split(*[x.width] * count)
    if layer.time_mix_lerp_fused:
        usual = list(layer.time_mix_lerp_fused.array(count, x.width))
    else:  # early files
        usual = [layer[f"time_mix_lerp_{projection}"].array(x.width) for projection in _PROJECTIONS]
    return [x + delta * (share + constant(row)) for share, row in zip(shares, usual)]


@converts("rwkv6", "Rwkv6ForCausalLM")
def convert(model: Checkpoint) -> None:
    config = model.config
    first = "rwkv.blocks.0."
    recurrence.describe_without_attention(model, recurrence.outputs(model, first + "feed_forward.key.weight"))
    recurrence.stack_shares(model, r"\.attention\.time_maa_", _PROJECTIONS)
    model.rearrange(r"_w[12]$", lambda columns: columns.swapaxes(-1, -2))
    model.rearrange(r"\.time_(maa_[xkr]|decay)$", np.ravel)
    model.rename(r"\.time_\w+$", r"\g<0>.weight")
    period = config.get("rescale_every", Whole, 0)
    model.metadata |= {
        "attention.layer_norm_epsilon": config.real("layer_norm_epsilon", 1e-5),
        "wkv.head_size": config.count("head_size"),
        "time_mix_extra_dim": recurrence.outputs(model, first + "attention.time_maa_w1.weight") // len(_PROJECTIONS),
        "time_decay_extra_dim": recurrence.outputs(model, first + "attention.time_decay_w1.weight"),
        "rescale_every_n_layers": period,
    }
    # The residual is halved every `period` layers to stay within float16, so the output projections are scaled to
    # match.
    for i in range(model.metadata["block_count"] if period else 0):
        scale = partial(np.multiply, 0.5 ** (i // period))
        model.compute(rf"\.{i}\.(attention\.output|feed_forward\.value)\.", scale)
