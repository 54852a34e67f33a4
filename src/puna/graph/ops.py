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
    """Embedding lookup by a field of each token. An index past the end gives the last row."""

    table: Tensor
    field: Literal["id", "position", "segment"]


@dataclass(frozen=True, eq=False)
class MatMul(Op):
    """x times the transpose of a weight."""

    weight: Tensor


@dataclass(frozen=True, eq=False)
class ExpertMatMul(Op):
    """Inputs (x, choices). The products with each chosen expert's weight, concatenated.

    x is as wide as the weight, or has one such part for each choice.
    """

    weight: Tensor


@dataclass(frozen=True)
class Norm(Op):
    """RMSNorm of each group of columns, or LayerNorm if `centred`, without a weight or a bias."""

    group: int
    epsilon: float
    centred: bool = False


@dataclass(frozen=True)
class Hadamard(Op):
    """The orthonormal Walsh-Hadamard transform of each block of `size` columns, which is a power of two."""

    size: int


class Concat(Op):
    """The columns of the inputs, concatenated."""


class Softmax(Op):
    pass


class TopK(Op):
    """The indices of the largest columns, largest first. Ties go to the lowest index."""


class Gather(Op):
    """Inputs (x, indices). x is split into equal parts, and the parts with these indices are concatenated."""


class WeightedSum(Op):
    """Inputs (concatenated parts, a weight for each). Their weighted sum, added in order."""


@dataclass(frozen=True, eq=False)
class RopeAngles(SequenceOp):
    """The cosines, then the sines, of each token's position times each frequency, all times `magnitude`.

    For M-RoPE, `axes` says for each frequency what is added to the position: 0 for nothing, 1 for `mrope_height` and 2
    for `mrope_width`.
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
    """Inputs (x, angles).

    Rotates the first columns of each head in pairs: adjacent ones, or one from each half (NeoX).
    """

    head_width: int
    interleaved: bool


@dataclass(frozen=True)
class WriteKVCache(SequenceOp):
    """Inputs (keys, values), or keys alone for MLA. Writes them to the KV cache.

    The result has no columns. It only makes attention depend on the write.
    """

    region: Region


@dataclass(frozen=True)
class AttentionMask:
    """Which keys a query attends to. A sliding window counts the query's own token.

    If `chunked`, the window does not slide: it starts at the last multiple of its length. With `spans`, "earlier"
    extends to the end of the token's span if it has one, while "all" and "source" are limited to its span. A query with
    no keys gives zeros.
    """

    keys: Literal["earlier", "all", "source"] = "earlier"
    window: int | None = None
    chunked: bool = False
    spans: bool = False


@dataclass(frozen=True, eq=False)
class Attention(SequenceOp):
    """Inputs (queries, the `WriteKVCache` of their keys). Consecutive query heads share a KV head (GQA).

    `relative_bias` is [head, 2 * reach + 1], indexed by key position minus query position, clamped at both ends.
    `sinks` has for each head the score of one extra key, whose value is zero.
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
