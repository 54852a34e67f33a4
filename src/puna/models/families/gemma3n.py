"""Gemma 3n: AltUp keeps several residual streams. One runs through each layer, and its result corrects the others."""

import math
import re
from statistics import NormalDist
from typing import Annotated

import msgspec
import numpy as np

from puna import nn
from puna.models import hugging_face
from puna.models.checkpoint import Checkpoint
from puna.models.families import gemma, gemma4
from puna.models.ollama import TOKENIZER, VISION, Translation
from puna.models.registry import converts, family, from_ollama
from puna.models.settings import Count
from puna.nn import Batch, Config, Value, Weights

_PERIOD = 5
_LAUREL_RANK = 64  # GGUF does not state it
_TINY = 1e-20
_NORMAL_TOKEN = 1
_BYTE_TOKEN = 6


@family("gemma3n")
def gemma3n(w: Weights, c: Config, batch: Batch) -> Value:
    x = gemma.embed(w, batch)
    attention = gemma4.SharedAttention(w, batch, _PERIOD)
    others = c.count("altup.num_inputs", low=2, high=16) - 1
    c.count("altup.active_idx", 0, low=0, high=0)
    streams = [x, *_match_rms(x, nn.batched_matmul(w.altup_proj.matrix(others, c.width, c.width), x))]
    for layer, extra in zip(w.layers, gemma4.layer_inputs(w, x, batch)):
        predictions = _predict(layer, streams)
        x = _layer(layer, predictions[0], attention)
        gains = (_coefficients(layer, layer.altup_correct_coef, x, len(streams)) + 1).split(*[1] * len(streams))
        error = x - predictions[0]
        x, *rest = (prediction + error * gain for prediction, gain in zip(predictions, gains))
        added = gemma4.gated_input(layer, x * layer.altup_correct_scale.vector(c.width), extra)
        streams = [x, *(stream + added for stream in rest)]
    back = nn.batched_matmul(w.altup_unembd_proj.matrix(others, c.width, c.width), nn.concat(streams[1:]))
    return gemma.lm_head(w, sum(_match_rms(x, back), x) / len(streams), batch, cap=30)


def _match_rms(x: Value, parts: Value) -> list[Value]:
    """Split `parts` into vectors as wide as x, each rescaled to the RMS of x."""
    root_mean_square = nn.mean(x * nn.normalize(x, x.width, _TINY))
    return (nn.normalize(parts, x.width, _TINY) * root_mean_square).split(*[x.width] * (parts.width // x.width))


def _predict(layer: Weights, streams: list[Value]) -> list[Value]:
    count = len(streams)
    joined = nn.concat(streams)
    shares = _coefficients(layer, layer.altup_predict_coef, streams[0], count * count).split(*[count] * count)
    return [stream + nn.weighted_sum(joined, share) for stream, share in zip(streams, shares)]


def _coefficients(layer: Weights, matrix: Weights, x: Value, count: int) -> Value:
    normed = nn.rms_norm(layer.altup_router_norm, x) / x.width
    return nn.linear(
        matrix, nn.tanh(nn.linear(layer.altup_router, normed, layer.config.count("altup.num_inputs"))), count
    )


def _layer(layer: Weights, x: Value, attention: gemma4.SharedAttention) -> Value:
    normed = nn.rms_norm(layer.attn_norm, x)
    low_rank = nn.linear(layer.laurel_r, nn.linear(layer.laurel_l, normed, _LAUREL_RANK), x.width)
    x += nn.rms_norm(layer.post_attention_norm, attention(layer, normed))
    x = (x + normed + nn.rms_norm(layer.laurel_post_norm, low_rank)) / math.sqrt(2)
    ffn_output = nn.gated_mlp(layer, nn.rms_norm(layer.ffn_norm, x), lambda gate: nn.gelu(_sparse(layer.config, gate)))
    return x + nn.rms_norm(layer.post_ffw_norm, ffn_output)


def _sparse(c: Config, x: Value) -> Value:
    """Activation sparsity: keep what exceeds the mean by a stated number of standard deviations.

    A cutoff of minus infinity marks a layer that keeps everything.
    """
    key = c.key("activation_sparsity_scale")
    cuts = c.metadata.get(key)
    nn.require(isinstance(cuts, np.ndarray) and c.layer < len(cuts), f"{key} has no number for layer {c.layer}")
    cut = float(np.asarray(cuts)[c.layer])
    if cut == -math.inf:
        return x
    nn.require(abs(cut) < 100, f"the activation sparsity is {cut} deviations")
    standard = nn.normalize(x, x.width, _TINY, centred=True)
    return nn.relu(standard - cut) * nn.mean(x * standard)  # this mean is the standard deviation


@converts("gemma3n", "Gemma3nForCausalLM", "Gemma3nForConditionalGeneration")
def convert(model: Checkpoint) -> None:
    hugging_face.keep_text_model(model)
    config = model.config
    config.assume(final_logit_softcapping=30, num_kv_shared_layers=15)
    config.require(laurel_rank=_LAUREL_RANK, altup_active_idx=0, altup_correct_scale=True)
    widths = config.get("intermediate_size", Count | Annotated[list[Count], msgspec.Meta(min_length=1)])
    config.values["intermediate_size"] = int(np.max(widths))
    gemma4.describe_sharing(model, _PERIOD)
    streams = config.count("altup_num_inputs", 4)
    shares = config.get("activation_sparsity_pattern", list[Annotated[float, msgspec.Meta(ge=0, lt=1)]])
    model.metadata |= {
        "feed_forward_length": widths,
        "altup.active_idx": 0,
        "altup.num_inputs": streams,
        "activation_sparsity_scale": [NormalDist().inv_cdf(share) if share else -math.inf for share in shares],
    }
    model.rename(r"_scale$", "_scale.weight")
    model.rename(r"\.altup(_unembed)?_projections(?=\.\d)", r"\g<0>.experts")
    model.stack_experts(streams - 1)
    model.rename(r"\.experts\.", ".")


@from_ollama("gemma3n")
def translate(file: Translation) -> None:
    file.set_aside("a.", *VISION)
    size = file.rows("per_layer_token_embd.weight")
    rows = file.rows("token_embd.weight")
    if not size or not rows or size >= rows:
        return
    file.take_rows("token_embd.weight", 0, size, "token_embd.weight")
    file.trim_vocabulary(size)
    tokens = file.metadata.texts(TOKENIZER + "tokens")
    kinds = file.metadata.integers(TOKENIZER + "token_type")
    for id, token in enumerate(tokens[: len(kinds)]):
        if re.fullmatch("<0x..>", token):
            kinds[id] = _BYTE_TOKEN
        elif token.startswith("<unused"):
            kinds[id] = _NORMAL_TOKEN
    file.values |= {TOKENIZER + "model": "llama", TOKENIZER + "token_type": kinds}
