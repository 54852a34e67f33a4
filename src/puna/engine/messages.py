"""What goes to the engine and what comes back. All of it is plain data, already checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.engine.sampler import Tables
from puna.nn.vision import PlaceholderTokens
from puna.options.generation import Options
from puna.results import Piece, Usage
from puna.state.saved import Arrays, SavedState
from puna.text.guide import Guidance


@dataclass(frozen=True, eq=False)
class MultimodalItem:
    """An input for a multimodal encoder, such as an image, as the model's family has preprocessed it."""

    digest: bytes  # SHA-256 of its content
    views: Sequence[NDArray[Any]]
    rows: int  # that all its views give


@dataclass(frozen=True)
class MultimodalPlaceholder:
    """The tokens from `start` on take an item's rows from `first_row` on."""

    start: int
    tokens: PlaceholderTokens
    item: MultimodalItem
    first_row: int

    @property
    def end(self) -> int:
        return self.start + self.tokens.length


@dataclass(frozen=True)
class TokenizedPrompt:
    """Tokens for the model, and for an encoder-decoder model the `source` that its encoder reads.

    `checkpoints` are lengths at which later prompts are likely to part from this one. `placeholders`, in order, are in
    the source if there is one.
    """

    tokens: list[int]
    source: list[int] = field(default_factory=list)
    checkpoints: tuple[int, ...] = ()
    placeholders: tuple[MultimodalPlaceholder, ...] = ()


@dataclass(frozen=True)
class AdapterScales:
    """The scale of each of the model's adapters, for one request."""

    scales: tuple[float, ...] = ()
    digest: bytes = b""  # SHA-256 of those that are not zero and of their adapters, if there are any


@dataclass(frozen=True, kw_only=True)
class _Request:
    adapter_scales: AdapterScales = AdapterScales()
    cache_salt: str = ""  # only requests with the same one share a prefix
    group: int | None = None  # requests with the same one count as one when the engine is shared out


@dataclass(frozen=True)
class Generate(_Request):
    prompt: TokenizedPrompt
    options: Options
    continues: bool  # whether the reply goes on from the prompt's text, rather than starting a message
    guidance: Guidance = field(default_factory=Guidance)
    written: dict[int, list[int]] | None = None  # to go on with only these choices, each after these tokens
    tables: Tables = field(kw_only=True)


@dataclass(frozen=True)
class Score(_Request):
    """Asks for the logits after every token from index `start` on."""

    text: TokenizedPrompt
    start: int = 0
    cache: bool = False  # whether the tokens before `start` may come from the cache, and all go into it
    most_rows: int | None = None  # of logits in one event


@dataclass(frozen=True)
class Read(_Request):
    """Asks for values of the model's unfused graph, side by side, at each token or else at each of the source's."""

    text: TokenizedPrompt
    numbers: tuple[int, ...]


@dataclass(frozen=True)
class Encode(_Request):
    texts: list[list[int]]
    pooling: str
    segments: list[list[int]] | None = None
    placeholders: list[tuple[MultimodalPlaceholder, ...]] | None = None


@dataclass(frozen=True)
class Save(_Request):
    """Asks for a copy of the state after a text."""

    text: TokenizedPrompt


@dataclass(frozen=True)
class Restore(_Request):
    state: SavedState


@dataclass(frozen=True)
class ResizeCache(_Request):
    """Holds the KV cache to a share of its planned budget, and ends once it is within that."""

    share: float


Request = Generate | Score | Read | Encode | Save | Restore | ResizeCache


@dataclass(frozen=True)
class Activity:
    """What an engine is doing. The KV cache is given in shares of its planned budget."""

    busy: bool
    steps: int
    cache_used: float
    cache_needs: list[float]  # of each job


@dataclass(frozen=True)
class Rows:
    """Results for one of a request's texts."""

    index: int
    values: NDArray[np.float32]


@dataclass(frozen=True)
class State:
    arrays: Arrays
    usage: Usage


Event = State | Piece | Rows | Usage | Exception | None  # None, or an exception, is the last
