"""Packing of a GEMM's operands.

Weights are repacked, without loss or growth, into panels. A panel holds the rows of one register tile with every field
interleaved, so that a vector load gives the same word of many rows, one in each lane. Activations are quantized to 8
bits, each token by itself, in blocks as long as the weights'.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from puna.backends.cpu.calls import routine
from puna.backends.cpu.target import RegisterTile, Target
from puna.backends.shared.calls import Matrix, kernel
from puna.kernels.ir import F32, I8, I32, U8, U32, Type
from puna.kernels.language import call, loop, maximum, minimum, reduce, select, table, total
from puna.kernels.maths import nearest
from puna.kernels.values import Index, Pointer, Value
from puna.quant.format import Field, Format, Table


def tile_of(target: Target, quantized: bool) -> RegisterTile:
    return target.integer_tile if quantized else target.float_tile


def panel_rows(target: Target, format: Format) -> int:
    return tile_of(target, format.quantized).vectors * target.lanes


def _unit(field: Field) -> Type:
    return Type("uint", 8 * field.unit)


@routine(U8, U8, None, None)
def pack_panel(target: Target, panel: Pointer, rows: Pointer, count: Value, blocks: Value, *, format: Format) -> None:
    """Where there are fewer rows than a panel holds, the last is repeated."""
    height = panel_rows(target, format)
    together = max(1, 64 // format.size)
    for first in loop(0, blocks, together):  # about a cache line of each row at a time
        for row in loop(height):
            for block in loop(first, minimum(first + together, blocks)) if together > 1 else [first]:
                source = rows + (minimum(row, count - 1) * blocks + block) * format.size
                for name, field in format.fields.items():
                    words = (source + format.locate(name)).cast(_unit(field))
                    places = (panel + (block * format.size + format.locate(name)) * height).cast(_unit(field)) + row
                    for i in range(field.length):
                        places[i * height] = words[i]
    for block in loop(blocks):
        for name, field in format.fields.items():
            places = (panel + (block * format.size + format.locate(name)) * height).cast(_unit(field))
            for at in loop(0, field.length * height, target.lanes) if field.arrange else ():
                assert field.arrange
                places[at] = field.arrange(places.load(at, target.lanes))


class FileWeight(NamedTuple):
    """A weight in its file's layout, as a kernel's argument."""

    pack: Any  # the routine
    data: Any
    rows: Any  # of one expert
    blocks: Any
    row_bytes: Any

    def pack_into(self, panel: Pointer, number: Value, height: Index) -> None:
        panels = (self.rows + height - 1) // height
        expert = number // panels
        first = number % panels * height
        start = self.data + (expert * self.rows + first) * self.row_bytes
        call(self.pack, panel, start, minimum(height, self.rows - first), self.blocks)


@kernel
def pack(target: Target, panel: Value, panels: Matrix, source: FileWeight, height: Value) -> None:
    source.pack_into(panels[panel], panel, height)


class _Words:
    """One field of a block. Small fields are loaded once; the codes are loaded anew to spare registers."""

    def __init__(self, start: Pointer, field: Field, height: int, lanes: int, arranged: bool) -> None:
        self._start = start
        self._field = field
        self._height = height
        self._lanes = lanes
        self._arranged = arranged
        self._kept: dict[int, Value] = {}

    def __getitem__(self, index: int) -> Value:
        word = self._kept.get(index)
        if word is None:
            word = self._start.load(index * self._height, self._lanes).to(U32)
            word = self._field.arrange(word) if self._field.arrange and not self._arranged else word
        if self._field.length <= 4:
            self._kept[index] = word
        return word


def _look_up_one(entries: Table, index: Value) -> Value:
    return table(entries())[index]


class PackedBlock:
    """One block of `lanes` rows from `row` on, for `Format.describe` to read. A height of 1 is the file's layout."""

    def __init__(
        self,
        target: Target,
        format: Format,
        block: Pointer,
        height: int,
        row: Index,
        lanes: int,
        look_up: Callable[[Table, Value], Value] = _look_up_one,
    ) -> None:
        self._target = target
        self.look_up = look_up
        self._fields = {
            name: _Words(
                (block + format.locate(name) * height).cast(_unit(field)) + row, field, height, lanes, height > 1
            )
            for name, field in format.fields.items()
        }

    def __getattr__(self, field: str) -> Sequence[Value]:
        return self._fields[field]  # type: ignore[return-value]

    def half(self, word: Value) -> Value:
        return self._target.widen_half(word)

    def single(self, word: Value) -> Value:
        return word.view(F32)

    def real(self, word: Value) -> Value:
        return word.view(I32).to(F32)

    def translate(self, table: Sequence[int], word: Value) -> Value:
        return self._target.translate(table, word)


class ActivationLayout(NamedTuple):
    """A block of quantized activations: for each group its codes and one word, and then a float32 scale.

    The word is derived from the sum of the group's codes. It is either a float to be multiplied by the weights' offset,
    or an integer that corrects for their zero point. If `split`, the codes are magnitudes and then sign masks, for
    `Maddubs`.
    """

    block: int
    group: int
    offsets: bool
    zero: int
    split: bool

    @classmethod
    def for_format(cls, target: Target, format: Format) -> "ActivationLayout":
        zero = 0 if target.dot.signed else format.zero
        return cls(format.block, format.group, format.offsets, zero, target.dot.splits(format.max_code))

    @property
    def corrects(self) -> bool:
        return bool(self.zero) or self.split

    @property
    def _code_bytes(self) -> int:
        return self.group * (1 + self.split)

    @property
    def groups(self) -> int:
        return self.block // self.group

    @property
    def size(self) -> int:
        return self.groups * (self._code_bytes + 4) + 4

    def codes(self, block: Pointer, g: Index) -> Pointer:
        return (block + g * (self._code_bytes + 4)).cast(I8)

    def word(self, block: Pointer, g: Index) -> Pointer:
        return (self.codes(block, g) + self._code_bytes).cast(F32 if self.offsets else I32)

    def scale(self, block: Pointer) -> Pointer:
        return (block + (self.size - 4)).cast(F32)

    def write(self, block: Pointer, g: Index, codes: Value) -> None:
        if self.split:
            self.codes(block, g)[0] = maximum(codes, -codes).to(I8)
            self.codes(block, g)[self.group] = (codes >> 31 ^ 128).to(I8)
            self.word(block, g)[0] = total(maximum(-codes, 0) + codes * (128 - self.zero))
            return
        self.codes(block, g)[0] = codes.to(I8)
        if self.offsets or self.zero:
            self.word(block, g)[0] = (-total(codes)).to(F32) if self.offsets else total(codes) * -self.zero


@kernel
def quantize(target: Target, row: Value, out: Matrix, x: Matrix, blocks: Value, *, layout: ActivationLayout) -> None:
    for b in loop(blocks):
        numbers = x[row] + b * layout.block
        block = out[row] + b * layout.size
        # As integers, magnitudes order the same way, and a NaN is the largest, so it is not lost.
        peak, *others = (abs(numbers.load(i, target.lanes)).view(I32) for i in range(0, layout.block, target.lanes))
        for other in others:
            peak = maximum(peak, other)
        largest = reduce(maximum, peak).view(F32)
        layout.scale(block)[0] = largest * (1 / 127)
        inverse = select(largest > 1e-30, 127 / largest, 0.0)
        for g in loop(layout.groups):
            layout.write(block, g, nearest(numbers.load(g * layout.group, layout.group) * inverse))
