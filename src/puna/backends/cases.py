"""One table of cases for every operation and weight format. It drives the tests, the timings and the support page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from puna.backends import Backend, Memory, Program
from puna.gguf import Tensor
from puna.graph import ops
from puna.graph.build import build
from puna.graph.layout import KV_BITS, PAGE, Layout
from puna.graph.step import NONE, Step
from puna.graph.value import FUNCTIONS, Rows, Value, apply, constant, derive
from puna.quant import FORMATS, Format
from puna.quant.random import random_weights

_DISTINCT_ROWS = 61


class Rig:
    """Makes a case's random inputs. Sizes are awkward for testing, and those of a real model if `large`."""

    def __init__(self, large: bool = False) -> None:
        self.large, self.rng, self.layout = large, np.random.default_rng(0), Layout()
        self.multiplies = 0  # for each token
        self.stores: list[Value] = []

    def size(self, awkward: int, real: int) -> int:
        return real if self.large else awkward

    def normal(self, *shape: int) -> NDArray[np.float32]:
        return self.rng.standard_normal(shape, np.float32)

    def rows(self, table: NDArray[np.float32]) -> Value:
        tensor = Tensor("input", table.shape, FORMATS["F32"], table.view(np.uint8).ravel())
        return Value(ops.Embed(tensor, "id"), (), table.shape[1], Rows.TOKENS)

    def input(self, width: int, scale: float = 1) -> Value:
        return self.rows(self.normal(_DISTINCT_ROWS, width) * np.float32(scale))

    def exact_input(self, width: int) -> Value:
        """Numbers that 8-bit activations hold exactly, with some rows at the limits where sums could saturate."""
        table = self.rng.integers(-127, 128, (_DISTINCT_ROWS, width)).astype(np.float32)
        table[:, ::32], table[1], table[2], table[3] = 127, 127, -127, 0
        return self.rows(table / 64)

    def weight(self, format: Format, *shape: int) -> Tensor:
        return Tensor("weight", shape, format, random_weights(format, shape, self.rng))


@dataclass(frozen=True)
class Case:
    operation: str
    variant: str
    make: Callable[[Rig], Value]
    tolerance: float = 2e-6  # of the relative error

    def __repr__(self) -> str:
        return f"{self.operation} {self.variant}".strip()


def _depth(rig: Rig, format: Format) -> int:
    return rig.size(3 * format.block if format.quantized else 37, 4096)


def _embed(rig: Rig, format: Format) -> Value:
    return Value(ops.Embed(rig.weight(format, 45, _depth(rig, format)), "id"), (), _depth(rig, format), Rows.TOKENS)


def _matmul(rig: Rig, format: Format) -> Value:
    weight = rig.weight(format, rig.size(75, (256 << 20) * format.block // format.size // 4096), _depth(rig, format))
    rig.multiplies = weight.shape[0] * weight.shape[1]
    return derive(ops.MatMul(weight), rig.exact_input(weight.shape[1]), width=weight.shape[0])


def _experts(rig: Rig, format: Format, parts: int = 1) -> Value:
    weight, used = rig.weight(format, rig.size(5, 128), rig.size(41, 768), _depth(rig, format)), rig.size(3, 8)
    choices = derive(ops.TopK(), rig.input(weight.shape[0]), width=used)
    rig.multiplies = used * weight.shape[1] * weight.shape[2]
    x = rig.exact_input(weight.shape[2] * (used if parts > 1 else 1))
    return derive(ops.ExpertMatMul(weight), x, choices, width=used * weight.shape[1])


def _function(rig: Rig, name: str) -> Value:
    others = [rig.input(1)] if name in FUNCTIONS[:6] else []
    return apply(name, rig.input(rig.size(83, 4096), 4), *others) * constant(rig.normal(rig.size(83, 4096)))


def _norm(rig: Rig, groups: int, centred: bool) -> Value:
    return derive(ops.Norm(rig.size(83, 4096 // groups), 1e-5, centred), rig.input(rig.size(83 * groups, 4096)) + 0.5)


def _choices(rig: Rig) -> tuple[Value, Value]:
    scores = rig.rows(np.round(rig.normal(_DISTINCT_ROWS, rig.size(21, 128)) * 2) + 0)  # with ties
    return scores, derive(ops.TopK(), scores, width=rig.size(5, 8))


def _angles(rig: Rig) -> Value:
    frequencies = np.geomspace(1000, 1e-4, rig.size(19, 64), dtype=np.float32)
    return Value(ops.Angles(frequencies, 1.25), (), 2 * len(frequencies), Rows.TOKENS)


def _rotate(rig: Rig, neighbours: bool) -> Value:
    return derive(ops.Rotate(rig.size(45, 128), neighbours), rig.input(rig.size(3 * 45, 4096)), _angles(rig))


def _attention(
    rig: Rig,
    visibility: ops.Visibility,
    group: int = 3,
    widths: tuple[int, int] = (20, 83),
    kv_type: str = "f16",
    softcap: float | None = None,
    reach: int = 0,
) -> Value:
    heads, (key_width, value_width) = rig.size(2, 8), (rig.size(width, 128) for width in widths)
    rig.layout.kv_type = kv_type
    region = rig.layout.add_region("tokens", None, heads, key_width, value_width)
    stored = derive(ops.Store(region), rig.input(heads * key_width), rig.input(heads * value_width), width=0)
    rig.stores.append(stored)
    bias = rig.normal(heads * group, 2 * reach + 1) if reach else None
    attention = ops.Attention(region, key_width**-0.5, visibility, softcap, bias)
    return derive(attention, rig.input(heads * group * key_width), stored, width=heads * group * value_width)


def _convolve(rig: Rig) -> Value:
    width = rig.size(7 * 41, 8192)
    return derive(ops.Convolve(rig.normal(4, width), rig.layout.add_to_slot(3 * width)), rig.input(width))


def _recur(rig: Rig, delta: bool) -> Value:
    heads, key_width, value_width = rig.size(4, 32), rig.size(13, 128), rig.size(80 if delta else 6, 128)
    q, k = (rig.input(heads // 2 * key_width, key_width**-0.5) for _ in range(2))
    decays, strengths = (apply("sigmoid", rig.input(heads) + shift) for shift in (2, 0))
    op = ops.Recur(key_width, delta, rig.layout.add_to_slot(heads * key_width * value_width))
    v = rig.input(heads * value_width)
    return derive(op, q, k, v, decays, strengths, width=v.width)


_CAUSAL = ops.Visibility()
_ATTENTIONS: dict[str, Callable[[Rig], Value]] = {
    "causal": partial(_attention, visibility=_CAUSAL),
    "one query a key head": partial(_attention, visibility=_CAUSAL, group=1, widths=(64, 64)),
    "many queries a key head": partial(_attention, visibility=_CAUSAL, group=13),
    "window": partial(_attention, visibility=ops.Visibility(window=70)),
    "bidirectional": partial(_attention, visibility=ops.Visibility("all")),
    "bidirectional window": partial(_attention, visibility=ops.Visibility("all", window=9)),
    "source": partial(_attention, visibility=ops.Visibility("source")),
    "soft cap": partial(_attention, visibility=_CAUSAL, softcap=1.5),
    "relative bias": partial(_attention, visibility=ops.Visibility("all"), reach=11),
    **{
        f"{kv_type} cache": partial(_attention, visibility=_CAUSAL, widths=(64, 96), kv_type=kv_type)
        for kv_type in list(KV_BITS)[1:]
    },
}

CASES = [
    *(Case("Embed", name, partial(_embed, format=format), 0) for name, format in FORMATS.items()),
    *(Case("MatMul", name, partial(_matmul, format=format)) for name, format in FORMATS.items()),
    *(Case("ExpertMatMul", name, partial(_experts, format=format)) for name, format in FORMATS.items()),
    *(
        Case("ExpertMatMul", f"{name}, an input each", partial(_experts, format=FORMATS[name], parts=2))
        for name in ("F16", "Q4_K")
    ),
    *(Case("Map", name, partial(_function, name=name)) for name in FUNCTIONS),
    Case("Columns", "a range", lambda rig: rig.input(83).split(5, 78)[1] * 2, 0),
    Case("Columns", "scattered", lambda rig: rig.input(90).split(30, 60, groups=5)[1], 0),
    Case("Join", "", lambda rig: derive(ops.Join(), rig.input(5), rig.input(38), width=43), 0),
    Case("Norm", "root mean square", partial(_norm, groups=1, centred=False)),
    Case("Norm", "in groups", partial(_norm, groups=4, centred=False)),
    Case("Norm", "centred", partial(_norm, groups=1, centred=True)),
    Case("Softmax", "", lambda rig: derive(ops.Softmax(), rig.input(rig.size(21, 128), 5))),
    Case("TopK", "", lambda rig: _choices(rig)[1], 0),
    Case("Take", "", lambda rig: derive(ops.Take(), *_choices(rig), width=rig.size(5, 8)), 0),
    Case(
        "Mix",
        "",
        lambda rig: derive(ops.Mix(), rig.input(3 * rig.size(83, 4096)), rig.input(3), width=rig.size(83, 4096)),
    ),
    Case("Angles", "", _angles),
    Case("Rotate", "neighbours", partial(_rotate, neighbours=True)),
    Case("Rotate", "halves", partial(_rotate, neighbours=False)),
    *(Case("Attention", name, make) for name, make in _ATTENTIONS.items()),
    Case("Convolve", "", _convolve),
    Case("Recur", "plain", partial(_recur, delta=False)),
    Case("Recur", "delta rule", partial(_recur, delta=True)),
    Case("Select", "", lambda rig: Value(ops.Select(), (rig.input(83),), 83, Rows.OUTPUTS), 0),
]


class Trial:
    """A case compiled by a back end, with state for some sequences."""

    def __init__(
        self, case: Case, backend: Backend, sequences: int = 3, context: int = 640, large: bool = False
    ) -> None:
        self.rig = Rig(large)
        self.graph, layout = build(case.make(self.rig), self.rig.stores), self.rig.layout
        self.step, pages = Step(layout, 512, context, 0), sequences * -(-context // PAGE)
        self.memory = Memory(
            [np.full((pages, cache.page_bytes), 0 if large else 255, np.uint8) for cache in layout.caches],
            np.full((sequences, layout.slot_floats), 0 if large else np.nan, np.float32),
        )
        self._tables = self.rig.rng.permutation(pages).reshape(sequences, -1)
        self.program: Program = backend.compile(self.graph, self.step, self.memory)

    def prepare(self, spans: Sequence[range]) -> int:
        """Set up a step that has a span of each sequence in turn, and return its number of tokens."""
        step, row = self.step, 0
        runs = [(sequence, span) for sequence, span in enumerate(spans) if span]
        for r, (sequence, span) in enumerate(runs):
            step.runs[r] = row, len(span), span.stop, sequence if span.start else NONE
            for table in step.pages:
                table[r] = self._tables[sequence]
            for i in span:
                step.tokens[row] = (i + 7 * sequence) % _DISTINCT_ROWS, i, i, 0, r, sequence if i == span[-1] else NONE
                row += 1
        step.outputs["token"][:row] = np.arange(row)[::-1]
        step.token_count[0], step.output_count[0], step.run_count[0] = row, row, len(runs)
        return row

    def run(self, spans: Sequence[range]) -> NDArray[np.float32]:
        rows = self.prepare(spans)
        return self.program.run()[:rows].copy()
