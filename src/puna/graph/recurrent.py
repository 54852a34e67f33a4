"""Operations that keep a state of fixed size in a sequence's slot."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from puna.graph.layout import Layout
from puna.graph.ops import SequenceOp
from puna.graph.value import Value, derive, require

_WIDEST_HEAD = 4096


@dataclass(frozen=True, eq=False)
class CausalConv(SequenceOp):
    """A depthwise causal convolution, with `taps` [tap, column], oldest first. The slot keeps the last inputs."""

    taps: NDArray[np.float32]
    slot_offset: int


@dataclass(frozen=True, eq=False)
class LinearRecurrence(SequenceOp):
    """The recurrence of Mamba, delta nets and RWKV.

    Inputs (queries, keys, values, decays, strengths). `strengths` (beta or dt) has a column for each head.

    Each head keeps a matrix S [key, value] in the slot. A token does S *= decay, then S += key x strength * value, and
    yields query @ S. With `delta`, value is first reduced by key @ S. Consecutive heads share a query and key.

    Decays have a column for each head, or for each row of each head's S. With `rates` [head, key, value] they have one
    for each value, and an element's decay is exp(that * its rate).

    Two more inputs, (probes, erasers), are shaped like the keys and add eraser x (probe @ S), of S before its decay.
    """

    key_width: int
    delta: bool
    slot_offset: int
    rates: NDArray[np.float32] | None = None


def recur(
    layout: Layout, key_width: int, *inputs: Value, delta: bool = False, rates: NDArray[np.float32] | None = None
) -> Value:
    """The result of `LinearRecurrence`, with its sizes checked and its state declared."""
    queries, keys, values, decays, strengths, *erasing = inputs
    heads = strengths.width
    value_width = values.width // strengths.width
    require(values.width % heads == 0, f"{values.width} values do not form {heads} recurrent heads")
    require(max(key_width, value_width) <= _WIDEST_HEAD, f"a recurrent head is more than {_WIDEST_HEAD} wide")
    shared = keys.width % key_width == 0 and heads * key_width % keys.width == 0
    require(shared, f"{heads} recurrent heads cannot share {keys.width} numbers as keys of {key_width}")
    assert len(erasing) in (0, 2) and all(x.width == keys.width for x in (queries, *erasing))
    if rates is None:
        assert decays.width in (heads, heads * key_width)
    else:
        assert decays.width == values.width and rates.shape == (heads, key_width, value_width)
    op = LinearRecurrence(key_width, delta, layout.add_to_slot(key_width * values.width), rates)
    return derive(op, *inputs, width=values.width)
