"""The step's descriptor on the device: one block with its tokens, runs and page tables, uploaded once a step."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.backends.gpu.device import Heap
from puna.backends.gpu.workgroup import power_of_two
from puna.backends.shared.calls import Buffer
from puna.graph.step import MAX_RUNS, OUTPUT, RUN, SAMPLING, TOKEN, Step
from puna.graph.value import RowKind
from puna.kernels.threads import Fields, Words
from puna.kernels.values import Index, Value

PARTIALS = 512  # partial results of attention that a step may have, unless it has more tokens
_MAX_SPLITS = 32

_HEADER = np.dtype([(name, "i4") for name in ("tokens", "outputs", "runs", "splits", "table_width", "padding")])
# Where the arrays that a run's sampler needs start, after the page tables.
_EXTRAS = np.dtype([(name, "i4") for name in ("bias_ids", "bias_values", "history", "breakers", "masks")])


def bucket(count: int, capacity: int) -> int:
    """Round a number of rows up to a size for which launches are recorded. Surplus workgroups do nothing."""
    return min(power_of_two(count), -(-capacity // 16) * 16) if count else 0


def splits(tokens: int) -> int:
    """How many workgroups share a token's pages in attention, in a step of this bucket."""
    return max(1, min(_MAX_SPLITS, PARTIALS // tokens))


@cache
def _fixed(capacity: int) -> np.dtype[Any]:
    sizes = {"tokens": (TOKEN, capacity), "outputs": (OUTPUT, capacity), "runs": (RUN, MAX_RUNS)}
    sizes |= {"sampling": (SAMPLING, MAX_RUNS), "extras": (_EXTRAS, MAX_RUNS)}
    return np.dtype([("header", _HEADER, 1), *((name, *size) for name, size in sizes.items())])


class Descriptor(NamedTuple):
    """The descriptor as a kernel's argument."""

    words: Any
    capacity: int

    def record(self, name: str, index: Index) -> Fields:
        dtype, offset = _fixed(self.capacity).fields[name]  # type: ignore[index, misc]
        return Fields(self.words[0] + offset // 4, dtype.base, index)

    @property
    def header(self) -> Fields:
        return self.record("header", 0)

    def row_count(self, rows: RowKind) -> Value:
        return self.header.outputs if rows is RowKind.OUTPUTS else self.header.tokens

    def token(self, row: Index) -> Fields:
        return self.record("tokens", row)

    def output(self, row: Index) -> Fields:
        return self.record("outputs", row)

    def run(self, number: Index) -> Fields:
        return self.record("runs", number)

    def sampling(self, run: Index) -> Fields:
        return self.record("sampling", run)

    def pages(self, cache: int, run: Value) -> Words:
        start = _fixed(self.capacity).itemsize // 4
        return self.words[0] + start + (self.header.runs * cache + run) * self.header.table_width

    def extra(self, name: str, run: Value) -> Words:
        """A run's part of the step's array of this name. For masks, the rows of all outputs count from here."""
        return self.words[0] + getattr(self.record("extras", run), name)


class StepRecords(NamedTuple):
    """One of the descriptor's structured arrays, which a kernel indexes as it would the CPU's `Records`."""

    descriptor: Descriptor
    name: str

    def __getitem__(self, index: Any) -> Any:
        return self.descriptor.record(self.name, index)


class Uploader:
    def __init__(self, heap: Heap, step: Step) -> None:
        self._heap = heap
        self._step = step
        self._fixed = np.zeros((), _fixed(step.capacity))
        self._block = heap.block(self._fixed.nbytes + sum(table.nbytes for table in step.pages) + (64 << 10))
        self.descriptor = Descriptor(Buffer(self._block, np.dtype(np.int32)), step.capacity)

    def upload(self) -> None:
        step = self._step
        fixed = self._fixed
        tokens, outputs, runs = (int(count[0]) for count in (step.token_count, step.output_count, step.run_count))
        width = step.pages[0].shape[1] if step.pages else 0
        fixed["header"] = tokens, outputs, runs, splits(bucket(tokens, step.capacity)), width, 0
        for name, count in (("tokens", tokens), ("outputs", outputs), ("runs", runs), ("sampling", runs)):
            fixed[name][:count] = getattr(step, name)[:count]
        parts = [fixed.reshape(1).view(np.int32), *(table[:runs].ravel() for table in step.pages)]
        self._add_extras(parts, runs, outputs)
        words = np.concatenate(parts)
        self._heap.grow(self._block, words.nbytes, self._heap.device.largest_block)
        self._heap.device.write(self._block.handle, 0, words)

    def _add_extras(self, parts: list[NDArray[np.int32]], runs: int, outputs: int) -> None:
        step = self._step
        end = sum(map(len, parts))

        def add(name: str, run: int | slice, array: NDArray[Any]) -> None:
            nonlocal end
            parts.append(np.resize(array, -(-array.nbytes // 4) * 4 // array.itemsize).view(np.int32))
            self._fixed["extras"][name][run] = end
            end = end + len(parts[-1])

        if step.sampling["masked"][:runs].any():
            add("masks", slice(None), step.masks[:outputs])
        for name, run, columns in step.sampler_inputs():
            add(name, run, getattr(step, name)[run, columns])
