"""The KV cache and attention, in NumPy."""

import math
from typing import Any

import numpy as np

from puna.backends.reference.operations import Array, OpContext, compute, softmax
from puna.graph import ops
from puna.graph.kv_encoding import decode, encode
from puna.graph.layout import PAGE


@compute.register
def _write_kv_cache(op: ops.WriteKVCache, context: OpContext, *inputs: Array) -> Array:
    for token, *rows in zip(context.tokens, *inputs):
        planes = context.cached(op.region, token["run"], token["index"] // PAGE)
        for name, x in zip(("keys", "values"), rows):
            encode(planes, name, token["index"] % PAGE, x.reshape(op.region.heads, -1), op.region.head.bits)
    return inputs[0][:, :0]


def _visible(attention_mask: ops.AttentionMask, context: OpContext, token: Any) -> Array:
    run = context.step.runs[token["run"]]
    last = context.tokens[context.rows_of(run)[-1]]
    ends = {"earlier": token["index"] + 1, "all": last["index"] + 1, "source": run["source_length"]}
    indices = np.arange(ends[attention_mask.keys])
    if attention_mask.spans and attention_mask.keys != "earlier":
        return indices[token["span_start"] : token["span_end"]]
    if attention_mask.window and attention_mask.chunked:
        indices = indices[indices >= token["index"] // attention_mask.window * attention_mask.window]
    indices = indices[abs(indices - token["index"]) < (attention_mask.window or math.inf)]
    return np.append(indices, np.arange(token["index"] + 1, token["span_end"])) if attention_mask.spans else indices


@compute.register
def _attention(op: ops.Attention, context: OpContext, queries: Array, *stored: Array) -> Array:
    region = op.region
    result = np.zeros((len(queries), context.width))
    for row, token in enumerate(context.tokens):
        indices = _visible(op.attention_mask, context, token)
        if not len(indices):
            continue
        pages = [context.cached(region, token["run"], page) for page in np.unique(indices // PAGE)]
        places = indices - indices[0] // PAGE * PAGE
        keys, values = (
            np.concatenate([decode(page, name, region.head.bits) for page in pages])[places]
            for name in ("keys", "keys" if region.head.latent else "values")
        )
        scores = np.einsum("hgd,thd->hgt", queries[row].reshape(region.heads, -1, keys.shape[-1]), keys) * op.scale
        if op.softcap:
            scores = np.tanh(scores / op.softcap) * op.softcap
        if op.relative_bias is not None:
            reach = op.relative_bias.shape[1] // 2
            scores += op.relative_bias[:, (indices - token["index"]).clip(-reach, reach) + reach].reshape(scores.shape)
        if op.sinks is not None:
            scores = np.dstack([scores, op.sinks.reshape(region.heads, -1)])
        weights = softmax(scores)[..., : len(indices)]
        result[row] = np.einsum("hgt,thd->hgd", weights, values[..., : region.head.value_width]).ravel()
    return result
