"""The interface of a vision family: it cuts an image into views (tiles), and encodes each into token embeddings.

The heavy work is in a few ordinary graphs. Reordering of rows, such as a pixel shuffle, and whatever
depends on the image's size, such as position embeddings, is done in NumPy before and between the graphs.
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
from puna.nn.embeddings_and_heads import input_embeddings
from puna.nn.weights import Weights

Pixels = NDArray[np.uint8]  # [row, column, red green blue]
Floats = NDArray[np.float32]

_MOST_ROWS = 1 << 17


class PlaceholderTokens(NamedTuple):
    """Consecutive tokens of a prompt, whose embeddings are an image's next rows."""

    length: int
    token: str  # the token that they count as, for penalties and for embedding tables other than the main one
    columns: int = 0  # if set, they form an M-RoPE grid, and advance the position by only its longer side
    bidirectional: bool = False  # they attend to each other in both directions, in layers that allow it
    attended: int = 0  # if set, there is one token, and this many rows go to the source for cross-attention

    @property
    def rows(self) -> int:
        return self.attended or self.length


class ProcessedImage(NamedTuple):
    """A preprocessed image. The embeddings of its views, in order, fill its placeholder tokens."""

    views: Sequence[NDArray[Any]]
    # Its part of the prompt: text (which may spell control tokens), ids and placeholders.
    parts: Sequence[str | int | PlaceholderTokens]


@dataclass(frozen=True, eq=False)
class EncoderGraph:
    graph: Graph
    layout: Layout
    most_rows: int
    widths: tuple[int, ...]  # the width of each input


class Compute(Protocol):
    def __call__(self, graph: EncoderGraph, *inputs: ArrayLike, windows: ArrayLike | None = None) -> Floats:
        """Run a graph. The first input has a row for each token, and the others may be broadcast.

        `windows` are the lengths of consecutive groups of rows. Attention with `spans` stays within a group.
        """


class VisionEncoder(ABC):
    """An image encoder, traced but not compiled. A family's `__init__` reads its settings and declares its graphs."""

    placeholder: str  # what the family's chat templates write for an image
    longest_span = 0  # the most consecutive tokens that attend to each other in both directions

    def __init__(self, w: Weights, text: Config, most_tokens: int | None) -> None:
        """A family with a variable number of tokens for an image keeps within `most_tokens`, if that is given."""
        c = w.config
        self.patch = c.count("patch_size", high=1024)
        self.mean = c.metadata.numbers(c.key("image_mean"), low=-1e3, high=1e3)
        self.deviation = c.metadata.numbers(c.key("image_std"), low=1e-6, high=1e3)
        require(len(self.mean) == len(self.deviation) == 3, "an image does not have three colours")
        self.width = text.width  # of its embeddings, including any DeepStack features
        self.graphs: list[EncoderGraph] = []

    def patches_along(self, size: int, group: int) -> int:
        """The number of patches along a side of `size` pixels, which must be a multiple of `group`."""
        require(size % (self.patch * group) == 0, "an image's patches do not form whole groups")
        return size // self.patch

    def trace(self, function: Callable[..., Value], most_rows: int, *widths: int) -> EncoderGraph:
        """Trace a function of a bidirectional batch and of inputs of these widths."""
        require(most_rows <= _MOST_ROWS, f"an image has {most_rows} patches")
        batch = Batch(Layout(input_embedding_width=sum(widths)), Outcome(), False, "step")
        inputs = [input_embeddings(batch, first, width) for first, width in zip(accumulate(widths, initial=0), widths)]
        self.graphs.append(EncoderGraph(build(function(batch, *inputs)), batch.layout, most_rows, widths))
        return self.graphs[-1]

    @abstractmethod
    def preprocess(self, image: Pixels) -> ProcessedImage:
        """Resize and tile an image, in the caller's thread.

        Views are cached, so they should be uint8 and not floats.
        """

    @abstractmethod
    def encode(self, view: NDArray[Any], compute: Compute) -> Floats:
        """Runs in a thread of its own. The engine's thread runs each graph for it, in slices between steps."""
