"""The coarse operations. `backends.reference` gives the exact meaning of each."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from puna.gguf import Tensor
from puna.graph.layout import Region
from puna.graph.value import Op


class SequenceOp(Op):
    """An operation whose rows depend on one another, or on the tokens that they belong to."""

    independent = False


@dataclass(frozen=True, eq=False)
class Embed(SequenceOp):
    """The row of a table that a field of each token names, or the last row if there are too few."""

    table: Tensor
    field: Literal["id", "position", "segment"]


@dataclass(frozen=True, eq=False)
class MatMul(Op):
    """x times the transpose of a weight."""

    weight: Tensor


@dataclass(frozen=True, eq=False)
class ExpertMatMul(Op):
    """Inputs (x, choices). The products with each chosen expert's weight, side by side.

    x is as wide as the weight, or has one such part for each choice.
    """

    weight: Tensor


@dataclass(frozen=True)
class Norm(Op):
    """Each group of columns over its root mean square, after taking away its mean if `centred`."""

    group: int
    epsilon: float
    centred: bool = False


class Concat(Op):
    """The inputs side by side."""


class Softmax(Op):
    pass


class TopK(Op):
    """The numbers of the largest columns, largest first, and the earliest among equals."""


class Gather(Op):
    """Inputs (x, numbers). The equal parts of x that have these numbers, side by side."""


class WeightedSum(Op):
    """Inputs (parts side by side, a weight for each). Their weighted sum, added in order."""


@dataclass(frozen=True, eq=False)
class RopeAngles(SequenceOp):
    """The cosines, then the sines, of each token's position times each frequency, all times `magnitude`.

    `axes` says for each frequency what is added to the position: 0 for nothing, 1 for `mrope_height` and 2 for
    `mrope_width`.
    """

    frequencies: NDArray[np.float32]
    magnitude: float
    axes: NDArray[np.int32] | None = None


@dataclass(frozen=True, eq=False)
class PositionLookup(SequenceOp):
    """Entry (position + offset) // period of a table, or the last entry if there are too few."""

    table: NDArray[np.float32]
    period: int
    offset: int


@dataclass(frozen=True)
class ApplyRope(Op):
    """Inputs (x, angles). Turns pairs of the first columns of each head: neighbours, or one from each half."""

    head_width: int
    interleaved: bool


@dataclass(frozen=True)
class WriteKVCache(SequenceOp):
    """Inputs (keys, values), or keys alone for latent heads. Writes them to the cache.

    The result has no columns and only orders its readers.
    """

    region: Region


@dataclass(frozen=True)
class AttentionMask:
    """Which keys a query sees. A window counts the query's own token.

    If `chunked`, the window does not slide: it starts at the last multiple of its length.
    With `spans`, "earlier" goes on to the end of the token's span if it has one, and the others are its span alone.
    A query that sees no key gives zeros.
    """

    keys: Literal["earlier", "all", "source"] = "earlier"
    window: int | None = None
    chunked: bool = False
    spans: bool = False


@dataclass(frozen=True, eq=False)
class Attention(SequenceOp):
    """Inputs (queries, the store of their keys). Consecutive query heads share a key head.

    `relative_bias` is [head, 2 * reach + 1], by key index less query index, and its ends extend for ever.
    `sinks` has for each head the score of one more key, whose value is zero.
    """

    region: Region
    scale: float
    attention_mask: AttentionMask
    softcap: float | None = None
    relative_bias: NDArray[np.float32] | None = None
    sinks: NDArray[np.float32] | None = None


class SelectOutputs(SequenceOp):
    """The rows of the tokens whose results were asked for."""


@dataclass(frozen=True)
class InputEmbeddings(SequenceOp):
    """For each token that has one, its row of the step's `input_embeddings`, from column `first` on.

    The others get their row of the input, or zeros if there is none.
    """

    first: int


@dataclass(frozen=True)
class GraphInput(SequenceOp):
    """The step's `states`, or the `scales` of its adapters, from a column on."""

    column: int = 0
    array: Literal["states", "scales"] = "states"


@dataclass(frozen=True)
class GraphOutput(SequenceOp):
    """Writes its input to the step's `states`, from a column on. The result has no columns."""

    column: int = 0


class Sample(SequenceOp):
    """Picks a token from each row of logits, by the step's sampling settings, and writes it to the step."""
