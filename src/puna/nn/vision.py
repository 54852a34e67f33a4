"""What a vision family is: it cuts an image into views, and turns each view into rows that stand for tokens.

The heavy work is in stages, which are ordinary graphs from rows to rows. What moves rows about, such as a pixel
shuffle, and what depends on an image's size, such as position embeddings, is NumPy before and between them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from puna.graph.build import Graph, build
from puna.graph.layout import Layout
from puna.graph.value import Value, require
from puna.nn.batch import Batch, Outcome
from puna.nn.config import Config
from puna.nn.ends import input_embeddings
from puna.nn.weights import Weights

Pixels = NDArray[np.uint8]  # [row, column, red green blue]
Floats = NDArray[np.float32]

_MOST_ROWS = 1 << 17


class PlaceholderTokens(NamedTuple):
    """Consecutive tokens of a prompt, whose embeddings are an image's next rows."""

    length: int
    token: str  # the control token that they count as, for penalties and for tables other than the main one
    columns: int = 0  # if given, they lie in a grid for rope, and use up only as many positions as its longer side
    both_ways: bool = False  # they see each other, in layers that allow it
    attended: int = 0  # if given, there is one token, and so many rows go to the source that later text attends to

    @property
    def rows(self) -> int:
        return self.attended or self.length


class ProcessedImage(NamedTuple):
    """An image made ready. The rows of its views, in order, fill its slots."""

    views: Sequence[NDArray[Any]]
    parts: Sequence[
        str | int | PlaceholderTokens
    ]  # what the prompt holds for it: text, which may spell control tokens, and ids


@dataclass(frozen=True, eq=False)
class EncoderGraph:
    graph: Graph
    layout: Layout
    most_rows: int
    widths: tuple[int, ...]  # of its inputs


class Compute(Protocol):
    def __call__(self, stage: EncoderGraph, *inputs: ArrayLike, windows: ArrayLike | None = None) -> Floats:
        """Run a stage. The first input has a row for each token, and the others may be broadcast.

        `windows` are the lengths of the groups of consecutive rows within which attention with `spans` stays.
        """


class VisionEncoder(ABC):
    """An image encoder, traced but not compiled. A family's `__init__` reads its settings and declares its stages."""

    placeholder: str  # what the family's chat templates write for an image
    longest_span = 0  # the most slots in a row that see each other

    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        """A family whose images can have fewer slots keeps them to `most_tokens`, if that is given."""
        c = w.config
        self.patch = c.count("patch_size", high=1024)
        self.mean = c.metadata.numbers(c.key("image_mean"), low=-1e3, high=1e3)
        self.deviation = c.metadata.numbers(c.key("image_std"), low=1e-6, high=1e3)
        require(len(self.mean) == len(self.deviation) == 3, "an image does not have three colours")
        self.width = text.width  # of its rows; wider ones also hold what later layers add
        self.stages: list[EncoderGraph] = []

    def patches_along(self, size: int, group: int) -> int:
        """Of a side of so many pixels, whose patches are to be merged in groups this wide."""
        require(size % (self.patch * group) == 0, "an image's patches do not form whole groups")
        return size // self.patch

    def stage(self, function: Callable[..., Value], most_rows: int, *widths: int) -> EncoderGraph:
        """Trace a function of a batch, whose rows all see each other, and of inputs that are this wide."""
        require(most_rows <= _MOST_ROWS, f"an image has {most_rows} patches")
        batch = Batch(Layout(input_embedding_width=sum(widths)), Outcome(), False, "step")
        inputs = [input_embeddings(batch, first, width) for first, width in zip(accumulate(widths, initial=0), widths)]
        self.stages.append(EncoderGraph(build(function(batch, *inputs)), batch.layout, most_rows, widths))
        return self.stages[-1]

    @abstractmethod
    def preprocess(self, image: Pixels) -> ProcessedImage:
        """Runs in the caller's thread. Its views are kept for later requests, so they should be bytes, not floats."""

    @abstractmethod
    def encode(self, view: NDArray[Any], compute: Compute) -> Floats:
        """Runs in a thread of its own. The engine's thread runs each stage for it, in slices between steps."""
