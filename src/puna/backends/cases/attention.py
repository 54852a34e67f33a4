"""Each option of attention."""

from collections.abc import Callable
from functools import partial

from puna.backends.cases.rig import Case, Rig
from puna.graph import ops
from puna.graph.layout import KV_BITS
from puna.graph.value import Value, derive


def _attention(
    rig: Rig,
    visibility: ops.Visibility,
    group: int = 3,
    widths: tuple[int, int] = (20, 83),
    kv_type: str = "f16",
    softcap: float | None = None,
    reach: int = 0,
) -> Value:
    heads, (key_width, value_width) = rig.size(2, 8), (rig.size(width, 128) for width in widths)
    rig.layout.kv_type = kv_type
    region = rig.layout.add_region("tokens", None, heads, key_width, value_width)
    stored = derive(ops.Store(region), rig.input(heads * key_width), rig.input(heads * value_width), width=0)
    rig.stores.append(stored)
    bias = rig.normal(heads * group, 2 * reach + 1) if reach else None
    attention = ops.Attention(region, key_width**-0.5, visibility, softcap, bias)
    return derive(attention, rig.input(heads * group * key_width), stored, width=heads * group * value_width)


_CAUSAL = ops.Visibility()
_ATTENTIONS: dict[str, Callable[[Rig], Value]] = {
    "causal": partial(_attention, visibility=_CAUSAL),
    "one query a key head": partial(_attention, visibility=_CAUSAL, group=1, widths=(64, 64)),
    "many queries a key head": partial(_attention, visibility=_CAUSAL, group=13),
    "window": partial(_attention, visibility=ops.Visibility(window=70)),
    "bidirectional": partial(_attention, visibility=ops.Visibility("all")),
    "bidirectional window": partial(_attention, visibility=ops.Visibility("all", window=9)),
    "source": partial(_attention, visibility=ops.Visibility("source")),
    "soft cap": partial(_attention, visibility=_CAUSAL, softcap=1.5),
    "relative bias": partial(_attention, visibility=ops.Visibility("all"), reach=11),
    **{
        f"{kv_type} cache": partial(_attention, visibility=_CAUSAL, widths=(64, 96), kv_type=kv_type)
        for kv_type in list(KV_BITS)[1:]
    },
}

CASES = [Case("Attention", name, make) for name, make in _ATTENTIONS.items()]
