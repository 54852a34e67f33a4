"""The KV cache and attention, in NumPy."""

import math
from typing import Any

import numpy as np

from puna.backends.reference.operations import Array, OpContext, compute, softmax
from puna.graph import ops
from puna.graph.layout import KV_GROUP, PAGE


def _write(planes: dict[str, Array], name: str, at: int, x: Array, bits: int) -> None:
    largest = np.finfo(np.float16).max
    x = x.clip(-largest, largest)
    if bits == 16:
        planes[name][at] = x
        return
    groups = x.reshape(len(x), -1, KV_GROUP)
    extreme = np.where(groups.max(-1) >= -groups.min(-1), groups.max(-1), groups.min(-1))
    scales = (extreme / np.float32(-(2 ** (bits - 1)))).astype(np.float16)
    inverse = np.divide(1, scales, out=np.zeros(scales.shape, np.float32), where=scales != 0, dtype=np.float32)
    codes = np.rint(groups * inverse[..., None]).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).astype(int)
    if bits == 4:
        codes = codes[..., : KV_GROUP // 2] + 8 | codes[..., KV_GROUP // 2 :] + 8 << 4
    planes[name][at] = codes.reshape(len(x), -1).astype(np.uint8)
    planes[f"{name} scales"][at] = scales


def _read(planes: dict[str, Array], name: str, bits: int) -> Array:
    if bits == 16:
        return planes[name].astype(np.float32)
    scales = planes[f"{name} scales"].astype(np.float32)
    stored = planes[name].reshape(*scales.shape, -1)
    codes = stored.astype(np.int8) if bits == 8 else np.concatenate([stored & 15, stored >> 4], -1).astype(np.int8) - 8
    with np.errstate(invalid="ignore"):  # the unused end of a page may hold anything
        return np.reshape(codes * scales[..., None], (*scales.shape[:2], -1))


@compute.register
def _write_kv_cache(op: ops.WriteKVCache, context: OpContext, *inputs: Array) -> Array:
    for token, *rows in zip(context.tokens, *inputs):
        planes = context.cached(op.region, token["run"], token["index"] // PAGE)
        for name, x in zip(("keys", "values"), rows):
            _write(planes, name, token["index"] % PAGE, x.reshape(op.region.heads, -1), op.region.head.bits)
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
        keys, values = (
            np.concatenate([_read(page, name, region.head.bits) for page in pages])[indices - indices[0] // PAGE * PAGE]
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
