"""Multimodal placeholders: the tokens of a prompt that stand for an item, such as an image.

The encoder runner turns an item into rows. Most models take them as the embeddings of the placeholder's tokens. Others
have one token for each item, and attend to its rows by cross-attention: those are then the sequence's source. In the
prefix cache, a placeholder's tokens are known by the item's digest.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from puna.engine.messages import MultimodalItem, MultimodalPlaceholder
from puna.graph.step import TOKEN, Step
from puna.nn.image_attention import ATTENDS, IS_MARKER
from puna.state.kv_cache import content_keys


class EncoderOutput:
    """An item's rows, which are made a view at a time."""

    def __init__(self, item: MultimodalItem, width: int) -> None:
        self.rows = np.empty((item.rows, width), np.float32)
        self.filled = 0
        self.views = 0

    @property
    def ready(self) -> bool:
        return self.filled == len(self.rows)


class MultimodalInputs:
    """The placeholders of one prompt. `held` has the encoder's output for those that its next step can reach."""

    def __init__(self, placeholders: Sequence[MultimodalPlaceholder]) -> None:
        self._placeholders = placeholders
        self.held = dict[bytes, EncoderOutput]()
        # The fields of the tokens up to the last placeholder's end, and how far later positions are from their indices.
        self._tokens = np.zeros(placeholders[-1].end if placeholders else 0, TOKEN)
        self._shift = 0
        self._tokens["position"] = np.arange(len(self._tokens))
        for placeholder in placeholders:
            self._describe(placeholder)
        # The range of the source that text attends to, before the first placeholder and then after each.
        self._attended_ranges = [(0, 0)]
        for before, placeholder in zip([None, *placeholders], placeholders):
            first, end = self._attended_ranges[-1]
            self._attended_ranges.append(
                (first if before and before.end == placeholder.start else end, end + placeholder.tokens.attended)
            )
        self.attended = self._attended_ranges[-1][1]

    def __bool__(self) -> bool:
        return bool(self._placeholders)

    def _describe(self, placeholder: MultimodalPlaceholder) -> None:
        own = self._tokens[placeholder.start : placeholder.end]
        shape = placeholder.tokens
        own["has_embeddings"] = 1
        if shape.bidirectional:
            own["span_start"] = placeholder.start
            own["span_end"] = placeholder.end
        if shape.columns:
            own["mrope_height"], own["mrope_width"] = np.divmod(np.arange(shape.length), shape.columns)
            own["position"] = own["position"][0]
            saved = shape.length - max(shape.columns, math.ceil(shape.length / shape.columns))
            self._tokens["position"][placeholder.end :] -= saved
            self._shift -= saved

    def keys(self, tokens: list[int]) -> list[int]:
        """The first tokens of the text as the prefix cache knows them."""
        keys = list(tokens)
        for placeholder in self.within(0, len(tokens)):
            end = min(placeholder.end, len(tokens))
            keys[placeholder.start : end] = content_keys(
                placeholder.item.digest, placeholder.first_row, end - placeholder.start
            )
        return keys

    @property
    def ends(self) -> list[int]:
        return [placeholder.end for placeholder in self._placeholders]

    def within(self, start: int, end: int) -> list[MultimodalPlaceholder]:
        return [
            placeholder for placeholder in self._placeholders if placeholder.start < end and start < placeholder.end
        ]

    def attended_before(self, length: int) -> int:
        """How much of the source belongs to the items among so many first tokens."""
        return self._attended_ranges[len(self.within(0, length))][1]

    def next_attended(self, source_length: int) -> MultimodalPlaceholder | None:
        """The first whose rows are not all in a source of this length."""
        if source_length >= self.attended:
            return None
        return next(
            placeholder
            for placeholder, (_, end) in zip(self._placeholders, self._attended_ranges[1:])
            if end > source_length
        )

    def attended_rows(self, source_length: int) -> NDArray[np.float32]:
        """The rest of the rows of that one, which must be held."""
        placeholder = self.next_attended(source_length)
        assert placeholder
        return self.held[placeholder.item.digest].rows[source_length - self.attended_before(placeholder.end) :]

    def chunk_ends_around(self, length: int) -> tuple[int, int]:
        """The nearest lengths on each side at which a run may end, since tokens that see each other go together."""
        if 0 < length < len(self._tokens) and (token := self._tokens[length - 1])["span_end"] > length:
            return int(token["span_start"]), int(token["span_end"])
        return length, length

    def write(self, step: Step, first: int, start: int, end: int) -> None:
        """Complete the step's rows from `first` on, which hold the tokens from `start` to `end` as if all were text."""
        if self.attended:
            self._write_attended_ranges(step, slice(first, first + end - start), np.arange(start, end))
            return
        tokens = step.tokens[first : first + end - start]
        known = self._tokens[start:end]
        tokens["position"][len(known) :] += self._shift
        if not len(known):
            return
        for field in ("position", "mrope_height", "mrope_width", "has_embeddings", "span_start", "span_end"):
            tokens[field][: len(known)] = known[field]
        for placeholder in self.within(start, end):
            low = max(start, placeholder.start)
            high = min(end, placeholder.end)
            rows = self.held[placeholder.item.digest].rows[placeholder.first_row + low - placeholder.start :]
            step.input_embeddings[first + low - start : first + high - start] = rows[: high - low]

    def _write_attended_ranges(self, step: Step, rows: slice, indices: NDArray[np.int64]) -> None:
        tokens = step.tokens[rows]
        starts = [placeholder.start for placeholder in self._placeholders]
        seen = np.searchsorted(starts, indices, "right")
        tokens["span_start"], tokens["span_end"] = np.array(self._attended_ranges)[seen].T
        tokens["has_embeddings"] = seen > 0
        step.input_embeddings[rows, ATTENDS] = 1
        step.input_embeddings[rows, IS_MARKER] = np.isin(indices, starts)
