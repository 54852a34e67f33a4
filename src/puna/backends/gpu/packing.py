"""How weights lie on a device, and how a kernel reads them through their format's description.

A row is cut into spans of a few blocks, whose fields are regrouped so that none crosses a word. A panel interleaves 16
rows a quad at a time, so threads with a row each make aligned, coalesced loads. Spans grow by at most three bytes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.kernels import threads
from puna.kernels.ir import F32, I32, U32
from puna.kernels.language import fma, when, zeros
from puna.kernels.threads import QUAD, Words
from puna.kernels.values import Index, Value, Var
from puna.quant.format import Format, Group, Table

PANEL = 16  # rows
SUBBLOCK = 32  # consecutive weights that are unpacked together, and activations that share a scale


class Packing(NamedTuple):
    format: Format
    depth: int

    @property
    def span(self) -> int:
        return max(self.format.block, 128 if self.depth % 128 == 0 else 64) if self.format.quantized else SUBBLOCK

    @property
    def spans(self) -> int:
        return -(-self.depth // self.span)

    @property
    def blocks(self) -> int:
        return self.span // self.format.block

    @property
    def words(self) -> int:
        """The words in one span of one row."""
        return -(-self.blocks * self.format.size // 4)

    @property
    def panel_words(self) -> int:
        return PANEL * self.spans * self.words

    def starts(self) -> dict[str, int]:
        """The byte of a span at which each field of all its blocks starts."""
        fields = sorted(self.format.fields.items(), key=lambda item: (-item[1].unit, -item[1].length))
        sizes = [self.blocks * field.unit * field.length for _, field in fields]
        return {name: sum(sizes[:i]) for i, (name, _) in enumerate(fields)}

    def pack(self, rows: NDArray[np.uint8]) -> NDArray[np.uint32]:
        """Pack rows that are in the file's layout. The last panel and span are padded with zeros."""
        format = self.format
        count = -(-len(rows) // PANEL) * PANEL
        missing = count - len(rows), self.spans * self.blocks * format.size - rows.shape[1]
        rows = np.pad(rows, [(0, more) for more in missing]) if any(missing) else rows
        blocks = rows.reshape(-1, self.blocks, format.size)
        spans = np.zeros((len(blocks), 4 * self.words), np.uint8)
        for name, start in self.starts().items():
            unit, length, arrange = format.fields[name]
            at = format.locate(name)
            whole = f"V{unit * length}"  # NumPy copies such items faster than their bytes
            field = spans[:, start : start + self.blocks * unit * length]
            field.view(whole)[:] = blocks[:, :, at : at + unit * length].view(whole)[..., 0]
            if arrange:
                field.view(np.uint32)[:] = arrange(np.ascontiguousarray(field).view(np.uint32))
        words = spans.view(np.uint32).reshape(-1, PANEL, self.spans, self.words)
        wide = self.words // QUAD * QUAD
        parts = [part.transpose(0, 2, 3, 1).copy() for part in (words[..., :wide].view("V16"), words[..., wide:])]
        return np.concatenate([part.reshape(len(words), self.spans, -1).view(np.uint32) for part in parts], -1)


class Span:
    """One span of one row, inside a kernel. Each word is loaded once, when it is first needed."""

    def __init__(self, packing: Packing, start: Words, row: Value) -> None:
        self._packing = packing
        self._start = start
        self._row = row
        self._starts = packing.starts()
        self._words: dict[int, Value] = {}

    def element(self, block: int, name: str, index: int) -> Value:
        unit, length, _ = self._packing.format.fields[name]
        number, byte = divmod(self._starts[name] + (block * length + index) * unit, 4)
        if number not in self._words:
            if (first := number // QUAD * QUAD) + QUAD <= self._packing.words:
                self._words.update(enumerate(self._start.quad(self._row * QUAD + first * PANEL), first))
            else:
                self._words[number] = self._start[self._row + number * PANEL]
        return self._words[number] if unit == 4 else self._words[number] >> 8 * byte & (1 << 8 * unit) - 1

    def groups(self, subblock: int) -> list[Group]:
        """The quantization groups of one subblock. In a float format, each weight is a group."""
        format = self._packing.format
        places = (
            divmod(at, format.block) for at in range(subblock * SUBBLOCK, (subblock + 1) * SUBBLOCK, format.group)
        )
        return [format.describe(_Block(self, block), at // format.group) for block, at in places]


class _Field(NamedTuple):
    span: Span
    block: int
    name: str

    def __getitem__(self, index: Any) -> Any:
        return self.span.element(self.block, self.name, index)


class _Block:
    def __init__(self, span: Span, number: int) -> None:
        self._span = span
        self._number = number

    def __getattr__(self, field: str) -> Sequence[Value]:
        return _Field(self._span, self._number, field)  # type: ignore[return-value]

    def half(self, word: Value) -> Value:
        return threads.half_of(word)

    def single(self, word: Value) -> Value:
        return word.view(F32)

    def real(self, word: Value) -> Value:
        return word.view(I32).to(F32)

    def translate(self, table: Sequence[int], word: Value) -> Value:
        return threads.translate(table, word)

    def look_up(self, table: Table, index: Value) -> Value:
        return threads.constants(table())[index.view(I32)]


class Chunk(NamedTuple):
    """As many of a matrix's panels as fit one block of device memory, from row `first` on, for every expert."""

    words: Any
    packing: Packing
    first: int
    panels: int  # of one expert

    def span(self, expert: Index, row: Value, number: Value) -> Span:
        panel = expert * self.panels + row // PANEL
        packing = self.packing
        return Span(packing, self.words[0] + (panel * packing.spans + number) * (PANEL * packing.words), row % PANEL)

    def decode(self, expert: Index, row: Value, subblock: Value, by_bits: bool = False) -> list[Value]:
        """The weights of one subblock of a row.

        `by_bits` spares the slow conversion of integers, but only CUDA can be trusted not to rearrange its arithmetic.
        """
        format = self.packing.format
        subblocks = self.packing.span // SUBBLOCK
        if not format.quantized:
            return [group.codes[0] for group in self.span(expert, row, subblock).groups(0)]
        groups = [
            Group([Var(zeros(U32)) for _ in range(format.group // 4)], Var(zeros(F32)), Var(zeros(F32)))
            for _ in range(SUBBLOCK // format.group)
        ]
        for i in range(subblocks):  # `Format.describe` needs the group's number at trace time
            with when(subblock % subblocks == i):
                for kept, group in zip(groups, self.span(expert, row, subblock // subblocks).groups(i)):
                    for variable, value in zip([*kept.codes, *kept[1:]], [*group.codes, *group[1:]]):
                        variable.set(0 if value is None else value)

        def weight(group: Group, code: Value) -> Value:
            level = (code | 0x4B000000).view(F32) - (2**23 + format.zero) if by_bits else code.to(F32) - format.zero
            return fma(level, group.scale, -group.offset) if format.offsets else level * group.scale

        return [weight(group, word >> 8 * i & 255) for group in groups for word in group.codes for i in range(4)]
