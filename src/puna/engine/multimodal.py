"""Images in a prompt: what they make of its tokens and its cache key, and when they are encoded."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from puna.backends import Backend, Memory
from puna.engine.memory_plan import ENCODED_BYTES
from puna.engine.messages import MultimodalItem, MultimodalPlaceholder
from puna.engine.tasks import Need, Slices, awaiting, compiling, in_thread, run_in_slices
from puna.errors import ModelFileError
from puna.graph.layout import PAGE
from puna.graph.step import NONE, TOKEN, Step
from puna.nn.image_attention import MARKS, SEES
from puna.nn.vision import EncoderGraph, Floats, VisionEncoder
from puna.state.kv_cache import content_keys
from puna.system import Reserved


class EncoderOutput:
    """An image's rows, made a view at a time."""

    def __init__(self, picture: MultimodalItem, width: int) -> None:
        self.rows: Floats = np.empty((picture.rows, width), np.float32)
        self.filled = self.views = 0

    @property
    def ready(self) -> bool:
        return self.filled == len(self.rows)


class MultimodalInputs:
    """The images of one text. It holds on to the rows of those that it is about to read."""

    def __init__(self, placeholders: Sequence[MultimodalPlaceholder]) -> None:
        self._placeholders = placeholders
        self.held = dict[bytes, EncoderOutput]()
        # The fields of the tokens up to the end of the last image, and how far later positions are from their indices.
        self._tokens = np.zeros(placeholders[-1].end if placeholders else 0, TOKEN)
        self._shift = 0
        self._tokens["position"] = np.arange(len(self._tokens))
        for placeholder in placeholders:
            self._describe(placeholder)
        # The part of the source that text sees, before any image that is attended to and then after each.
        self._sights = [(0, 0)]
        for before, placeholder in zip([None, *placeholders], placeholders):
            first, end = self._sights[-1]
            self._sights.append(
                (first if before and before.end == placeholder.start else end, end + placeholder.slots.attended)
            )
        self.attended = self._sights[-1][1]

    def __bool__(self) -> bool:
        return bool(self._placeholders)

    def _describe(self, placeholder: MultimodalPlaceholder) -> None:
        own = self._tokens[placeholder.start : placeholder.end]
        slots = placeholder.slots
        own["has_embeddings"] = 1
        if slots.both_ways:
            own["span_start"] = placeholder.start
            own["span_end"] = placeholder.end
        if slots.columns:
            own["mrope_height"], own["mrope_width"] = np.divmod(np.arange(slots.length), slots.columns)
            own["position"] = own["position"][0]
            saved = slots.length - max(slots.columns, math.ceil(slots.length / slots.columns))
            self._tokens["position"][placeholder.end :] -= saved
            self._shift -= saved

    def keys(self, tokens: list[int]) -> list[int]:
        """The first tokens of the text as the prefix tree knows them."""
        keys = list(tokens)
        for placeholder in self.within(0, len(tokens)):
            end = min(placeholder.end, len(tokens))
            keys[placeholder.start : end] = content_keys(
                placeholder.picture.digest, placeholder.first_row, end - placeholder.start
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
        """How much of the source belongs to the images among so many first tokens."""
        return self._sights[len(self.within(0, length))][1]

    def next_attended(self, source_length: int) -> MultimodalPlaceholder | None:
        """The first image that a source of this length lacks."""
        if source_length >= self.attended:
            return None
        return next(
            placeholder for placeholder, (_, end) in zip(self._placeholders, self._sights[1:]) if end > source_length
        )

    def stops_around(self, length: int) -> tuple[int, int]:
        """The nearest lengths on each side at which a run may end, since tokens that see each other go together."""
        if 0 < length < len(self._tokens) and (token := self._tokens[length - 1])["span_end"] > length:
            return int(token["span_start"]), int(token["span_end"])
        return length, length

    def write(self, step: Step, first: int, start: int, end: int) -> None:
        """Complete the step's rows from `first` on, which hold the tokens from `start` to `end` as if all were text."""
        if self.attended:
            self._write_sights(step, slice(first, first + end - start), np.arange(start, end))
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
            rows = self.held[placeholder.picture.digest].rows[placeholder.first_row + low - placeholder.start :]
            step.input_embeddings[first + low - start : first + high - start] = rows[: high - low]

    def _write_sights(self, step: Step, rows: slice, indices: NDArray[np.int64]) -> None:
        tokens = step.tokens[rows]
        starts = [placeholder.start for placeholder in self._placeholders]
        images = np.searchsorted(starts, indices, "right")
        tokens["span_start"], tokens["span_end"] = np.array(self._sights)[images].T
        tokens["has_embeddings"] = images > 0
        step.input_embeddings[rows, SEES] = 1
        step.input_embeddings[rows, MARKS] = np.isin(indices, starts)


class _CompiledStage:
    def __init__(self, stage: EncoderGraph, backend: Backend) -> None:
        self._stage = stage
        self._step = Step(stage.layout, stage.most_rows, stage.most_rows, 0)
        count = math.ceil(stage.most_rows / PAGE)
        pages = [Reserved(count * cache.page_bytes).bytes.reshape(count, -1) for cache in stage.layout.caches]
        for table in self._step.pages:
            table[0] = np.arange(count)
        self._program = backend.compile(stage.graph, self._step, Memory(pages, np.zeros((1, 0), np.float32)))

    def run(self, inputs: Sequence[ArrayLike], windows: ArrayLike | None) -> Slices[Floats]:
        step = self._step
        count = len(np.asarray(inputs[0]))
        widths = self._stage.widths
        lengths = np.asarray([count] if windows is None else windows)
        assert 0 < count <= step.capacity and lengths.sum() == count  # native code checks nothing
        for columns, values in zip(
            np.hsplit(step.input_embeddings[:count], np.cumsum(widths[:-1])), inputs, strict=True
        ):
            columns[:] = values
        tokens = step.tokens[:count]
        ends = np.cumsum(lengths)
        tokens["index"] = tokens["position"] = step.outputs["token"][:count] = np.arange(count)
        tokens["has_embeddings"] = 1
        tokens["save"] = NONE
        tokens["span_start"] = np.repeat(ends - lengths, lengths)
        tokens["span_end"] = np.repeat(ends, lengths)
        step.runs["length"][0] = count
        step.runs["slot"][0] = NONE
        step.token_count[0] = count
        step.output_count[0] = count
        step.run_count[0] = 1
        return (yield from run_in_slices(self._program, count))[:count].copy()


class EncoderRunner:
    """Runs the image encoder, which is compiled when the first image comes, and keeps its latest results."""

    def __init__(self, vision: VisionEncoder, backend: Backend) -> None:
        self._vision = vision
        self._backend = backend
        self._stages: dict[EncoderGraph, _CompiledStage] = {}
        self._latest: OrderedDict[bytes, EncoderOutput] = OrderedDict()

    def need(self, placeholders: MultimodalInputs, start: int, end: int, salt: bytes) -> Need | None:
        """Make a text hold just the images of these tokens. Returns the task for the first that is not yet encoded."""
        pictures = {placeholder.picture.digest: placeholder.picture for placeholder in placeholders.within(start, end)}
        placeholders.held = {
            digest: placeholders.held.get(digest) or self._recall(p, salt) for digest, p in pictures.items()
        }
        for digest, encoded in placeholders.held.items():
            if not encoded.ready:
                return Need("encoder_runner", encoded, partial(self.encode_next_view, pictures[digest], encoded))
        return None

    def encode_next_view(self, picture: MultimodalItem, encoded: EncoderOutput) -> Slices[None]:
        """The family's own code runs in another thread, since it may have to decode the image again."""
        view = encoded.views
        rows = yield from in_thread(lambda compute: self._vision.encode(picture.views[view], compute), self._compute)
        end = encoded.filled + len(rows)
        last = encoded.views + 1 == len(picture.views)
        if rows.shape[1] != self._vision.width or end > picture.rows or last != (end == picture.rows):
            raise ModelFileError("the image encoder's results do not fit the model; use the projector made for it")
        encoded.rows[encoded.filled : end] = rows
        encoded.filled, encoded.views = end, encoded.views + 1

    def _recall(self, picture: MultimodalItem, salt: bytes) -> EncoderOutput:
        encoded = self._latest.pop(salt + picture.digest, None) or EncoderOutput(picture, self._vision.width)
        while self._latest and sum(e.rows.nbytes for e in (*self._latest.values(), encoded)) > ENCODED_BYTES:
            self._latest.popitem(last=False)
        self._latest[salt + picture.digest] = encoded
        return encoded

    def _compute(self, stage: EncoderGraph, *inputs: ArrayLike, windows: ArrayLike | None = None) -> Slices[Floats]:
        if stage not in self._stages:
            make = partial(_CompiledStage, stage, self._backend)
            self._stages[stage] = yield from awaiting(compiling(self._backend, make))
        return (yield from self._stages[stage].run(inputs, windows))
