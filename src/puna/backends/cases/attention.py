"""Cases for each option of attention."""

from collections.abc import Callable
from functools import partial

from puna.backends.cases.harness import Case, CaseBuilder
from puna.graph import ops
from puna.graph.layout import KV_BITS
from puna.graph.value import Value, derive


def _attention(
    builder: CaseBuilder,
    attention_mask: ops.AttentionMask,
    group: int = 3,
    widths: tuple[int, int] = (20, 83),
    kv_type: str = "f16",
    softcap: float | None = None,
    reach: int = 0,
    sinks: bool = False,
    latent: bool = False,
) -> Value:
    heads = builder.size(2, 8)
    key_width, value_width = (builder.size(width, 128) for width in widths)
    builder.layout.kv_type = kv_type
    region = builder.layout.add_region("tokens", None, heads, key_width, value_width, latent)
    inputs = [builder.input(heads * width) for width in ([key_width] if latent else [key_width, value_width])]
    stored = derive(ops.WriteKVCache(region), *inputs, width=0)
    builder.stores.append(stored)
    bias = builder.normal(heads * group, 2 * reach + 1) if reach else None
    attention = ops.Attention(
        region, key_width**-0.5, attention_mask, softcap, bias, builder.normal(heads * group) * 3 if sinks else None
    )
    return derive(attention, builder.input(heads * group * key_width), stored, width=heads * group * value_width)


_CAUSAL = ops.AttentionMask()
_ATTENTIONS: dict[str, Callable[[CaseBuilder], Value]] = {
    "causal": partial(_attention, attention_mask=_CAUSAL),
    "one query a key head": partial(_attention, attention_mask=_CAUSAL, group=1, widths=(64, 64)),
    "many queries a key head": partial(_attention, attention_mask=_CAUSAL, group=13),
    "window": partial(_attention, attention_mask=ops.AttentionMask(window=70)),
    "chunks": partial(_attention, attention_mask=ops.AttentionMask(window=70, chunked=True)),
    "sinks": partial(_attention, attention_mask=_CAUSAL, sinks=True),
    "latent": partial(_attention, attention_mask=_CAUSAL, widths=(83, 45), latent=True),
    "latent q4_0 cache": partial(_attention, attention_mask=_CAUSAL, widths=(96, 64), kv_type="q4_0", latent=True),
    "bidirectional": partial(_attention, attention_mask=ops.AttentionMask("all")),
    "bidirectional window": partial(_attention, attention_mask=ops.AttentionMask("all", window=9)),
    "bidirectional within spans": partial(_attention, attention_mask=ops.AttentionMask("all", spans=True)),
    "bidirectional spans in a causal window": partial(
        _attention, attention_mask=ops.AttentionMask(window=9, spans=True)
    ),
    "source": partial(_attention, attention_mask=ops.AttentionMask("source")),
    "soft cap": partial(_attention, attention_mask=_CAUSAL, softcap=1.5),
    "relative bias": partial(_attention, attention_mask=ops.AttentionMask("all"), reach=11),
    **{
        f"{kv_type} cache": partial(_attention, attention_mask=_CAUSAL, widths=(64, 96), kv_type=kv_type)
        for kv_type in list(KV_BITS)[1:]
    },
}

CASES = [Case("Attention", name, make) for name, make in _ATTENTIONS.items()]
