"""Defines a test case of an operation, and compiles and runs it on a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from puna.backends import Backend, Memory, Program
from puna.gguf import Tensor
from puna.graph import ops
from puna.graph.build import build
from puna.graph.layout import PAGE, Layout
from puna.graph.step import NONE, Step
from puna.graph.value import RowKind, Value
from puna.quant import FORMATS, Format
from puna.quant.random import random_weights

DISTINCT_ROWS = 61
_SPAN = 23  # the length of a bidirectional span, unless its run ends sooner


class CaseBuilder:
    """Makes a case's random inputs. Sizes are awkward for testing, and those of a real model if `large`."""

    def __init__(self, large: bool = False) -> None:
        self.large = large
        self.rng = np.random.default_rng(0)
        self.layout = Layout()
        self.multiplies = 0  # multiply-adds for each token
        self.stores: list[Value] = []

    def size(self, awkward: int, real: int) -> int:
        return real if self.large else awkward

    def normal(self, *shape: int) -> NDArray[np.float32]:
        return self.rng.standard_normal(shape, np.float32)

    def rows(self, table: NDArray[np.float32]) -> Value:
        tensor = Tensor("input", table.shape, FORMATS["F32"], table.view(np.uint8).ravel())
        return Value(ops.Embed(tensor, "id"), (), table.shape[1], RowKind.TOKENS)

    def input(self, width: int, scale: float = 1) -> Value:
        return self.rows(self.normal(DISTINCT_ROWS, width) * np.float32(scale))

    def exact_input(self, width: int) -> Value:
        """Numbers that 8-bit activations hold exactly, with some rows at the limits where sums could saturate."""
        table = self.rng.integers(-127, 128, (DISTINCT_ROWS, width)).astype(np.float32)
        table[:, ::32] = 127
        table[1] = 127
        table[2] = -127
        table[3] = 0
        return self.rows(table / np.float32(64))

    def weight(self, format: Format, *shape: int) -> Tensor:
        return Tensor("weight", shape, format, random_weights(format, shape, self.rng))


@dataclass(frozen=True)
class Case:
    operation: str
    variant: str
    make: Callable[[CaseBuilder], Value]
    tolerance: float = 2e-6  # of the relative error

    def __repr__(self) -> str:
        return f"{self.operation} {self.variant}".strip()


class CompiledCase:
    """A case compiled by a back end, with state for some sequences."""

    def __init__(
        self, case: Case, backend: Backend, sequences: int = 3, context: int = 640, large: bool = False
    ) -> None:
        self.builder = CaseBuilder(large)
        self.graph = build(case.make(self.builder), self.builder.stores)
        layout = self.builder.layout
        self.step = Step(layout, 512, context, 0)
        pages = sequences * -(-context // PAGE)
        self.memory = Memory(
            [np.full((pages, cache.page_bytes), 0 if large else 255, np.uint8) for cache in layout.caches],
            np.full((sequences, layout.slot_floats), 0 if large else np.nan, np.float32),
        )
        self._tables = self.builder.rng.permutation(pages).reshape(sequences, -1)
        self.program: Program = backend.compile(self.graph, self.step, self.memory)

    def prepare(self, spans: Sequence[range]) -> int:
        """Set up a step that has a span of each sequence in turn, and return its number of tokens."""
        step = self.step
        row = 0
        runs = [(sequence, span) for sequence, span in enumerate(spans) if span]
        for r, (sequence, span) in enumerate(runs):
            step.runs[r] = row, len(span), span.stop, sequence if span.start else NONE
            for table in step.pages:
                table[r] = self._tables[sequence]
            for i in span:
                token = (i + 7 * sequence) % DISTINCT_ROWS
                image = i % 3 > 0, i % 5, i % 7, i // _SPAN * _SPAN, min(span.stop, (i // _SPAN + 1) * _SPAN)
                step.tokens[row] = token, i, i, 0, r, sequence if i == span[-1] else NONE, *image
                step.input_embeddings[row] = np.sin(token + np.arange(step.input_embeddings.shape[1]))
                row += 1
        step.outputs["token"][:row] = np.arange(row)[::-1]
        step.token_count[0] = row
        step.output_count[0] = row
        step.run_count[0] = len(runs)
        return row

    def run(self, spans: Sequence[range]) -> NDArray[np.float32]:
        rows = self.prepare(spans)
        return self.program.run()[:rows].copy()
