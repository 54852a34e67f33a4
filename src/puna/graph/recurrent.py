"""Operations that keep a state of fixed size in a sequence's slot."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from puna.graph.ops import Joint


@dataclass(frozen=True, eq=False)
class Convolve(Joint):
    """A causal filter along each column, with `taps` [tap, column], oldest first. The slot keeps the last inputs."""

    taps: NDArray[np.float32]
    slot_offset: int


@dataclass(frozen=True)
class Recur(Joint):
    """Inputs (queries, keys, values, decays, strengths), the last two with a column for each head.

    Each head keeps a matrix S [key, value] in the slot. A token does S *= decay, then S += key x strength * value,
    and yields query @ S. With `delta`, value is first reduced by key @ S. Consecutive heads share a query and key.
    """

    key_width: int
    delta: bool
    slot_offset: int
