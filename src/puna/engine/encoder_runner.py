"""The encoder runner turns multimodal items into rows of embeddings, and caches the latest of them.

It knows no medium. An item comes as views, such as the crops of an image, and the model's encoder turns each view into
rows by running its own graphs. Each view is a long task, so encoding holds up no other request.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from puna.backends import Backend, Memory
from puna.engine.long_tasks import LongTask, Resumable, awaiting, compiling, in_thread, run_in_slices
from puna.engine.memory_plan import ENCODED_BYTES
from puna.engine.messages import MultimodalItem
from puna.engine.multimodal import EncoderOutput, MultimodalInputs
from puna.errors import ModelFileError
from puna.graph.layout import PAGE
from puna.graph.step import NONE, Step
from puna.nn.vision import EncoderGraph, Floats, VisionEncoder
from puna.system import Reserved


class _CompiledGraph:
    def __init__(self, encoder: EncoderGraph, backend: Backend) -> None:
        self._widths = encoder.widths
        self._step = Step(encoder.layout, encoder.most_rows, encoder.most_rows, 0)
        count = math.ceil(encoder.most_rows / PAGE)
        pages = [Reserved(count * cache.page_bytes).bytes.reshape(count, -1) for cache in encoder.layout.caches]
        for table in self._step.pages:
            table[0] = np.arange(count)
        self._program = backend.compile(encoder.graph, self._step, Memory(pages, np.zeros((1, 0), np.float32)))

    def run(self, inputs: Sequence[ArrayLike], windows: ArrayLike | None) -> Resumable[Floats]:
        step = self._step
        count = len(np.asarray(inputs[0]))
        lengths = np.asarray([count] if windows is None else windows)
        assert 0 < count <= step.capacity and lengths.sum() == count  # native code checks nothing
        for columns, values in zip(
            np.hsplit(step.input_embeddings[:count], np.cumsum(self._widths[:-1])), inputs, strict=True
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
    """The encoder's graphs are compiled when the first item needs them."""

    def __init__(self, encoder: VisionEncoder, backend: Backend) -> None:
        self._encoder = encoder
        self._backend = backend
        self._compiled: dict[EncoderGraph, _CompiledGraph] = {}
        self._cache: OrderedDict[bytes, EncoderOutput] = OrderedDict()  # the least recently used is first

    def task_for(self, inputs: MultimodalInputs, start: int, end: int, salt: bytes) -> LongTask | None:
        """Make a prompt hold just the items of these tokens. Returns the task for the first that is not yet encoded."""
        items = {placeholder.item.digest: placeholder.item for placeholder in inputs.within(start, end)}
        inputs.held = {digest: inputs.held.get(digest) or self._output(item, salt) for digest, item in items.items()}
        for digest, output in inputs.held.items():
            if not output.ready:
                return LongTask("multimodal encoder", output, partial(self.encode_next_view, items[digest], output))
        return None

    def encode_next_view(self, item: MultimodalItem, output: EncoderOutput) -> Resumable[None]:
        """The family's own code runs in another thread, since it may have to decode the item's file again."""
        view = output.views
        rows = yield from in_thread(lambda compute: self._encoder.encode(item.views[view], compute), self._compute)
        end = output.filled + len(rows)
        last = view + 1 == len(item.views)
        if rows.shape[1] != self._encoder.width or end > item.rows or last != (end == item.rows):
            raise ModelFileError("the image encoder's results do not fit the model; use the projector made for it")
        output.rows[output.filled : end] = rows
        output.filled = end
        output.views += 1

    def _output(self, item: MultimodalItem, salt: bytes) -> EncoderOutput:
        """The cached one, or else an empty one. Requests with different salts share none."""
        output = self._cache.pop(salt + item.digest, None) or EncoderOutput(item, self._encoder.width)
        while self._cache and sum(each.rows.nbytes for each in (*self._cache.values(), output)) > ENCODED_BYTES:
            self._cache.popitem(last=False)
        self._cache[salt + item.digest] = output
        return output

    def _compute(self, graph: EncoderGraph, *inputs: ArrayLike, windows: ArrayLike | None = None) -> Resumable[Floats]:
        if graph not in self._compiled:
            make = partial(_CompiledGraph, graph, self._backend)
            self._compiled[graph] = yield from awaiting(compiling(self._backend, make))
        return (yield from self._compiled[graph].run(inputs, windows))
