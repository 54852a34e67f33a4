"""Tensors that are still to be written, and whose values are computed only then."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose values are loaded on demand, so that a file's header can be written before any weight is read."""

    shape: tuple[int, ...]
    load: Callable[[], Array]
    encoded: str | None = None  # The GGUF type, if `load` gives its bytes instead of numbers.
    codes: "Codes | None" = None  # The checkpoint's own quantized form, if GGUF has that format too.


@dataclass(frozen=True)
class Codes:
    """Four-bit weights as one integer each (the group's scale byte above the code), so that they can be reordered."""

    format: str
    group: int  # consecutive weights that share a scale
    load: Callable[[], Array]
    factors: dict[str, LazyTensor]  # one number for each matrix, by the suffix of its GGUF name
