"""How a weight format is described, and the NumPy reading of a description.

A description is a function of one block and the number of a group in it. It uses only integer operators and the
methods of `Block`, so it runs on NumPy arrays, where it is the reference decoder, and on kernel values, where it is
the unpack stage of every matrix product.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Word = Any  # 32 unsigned bits for each of many rows: a NumPy array or a kernel value
Real = Any  # a float32 for each of many rows
Table = Callable[[], NDArray[np.uint32]]

ONES = 0x01010101  # times a byte, it repeats that byte across a word


class Group(NamedTuple):
    """Consecutive weights that share a scale: weight = scale * (code - zero) - offset.

    Each word holds four codes, a byte each, the first lowest. In a float format the codes are the weights.
    """

    codes: Sequence[Word]
    scale: Real = None
    offset: Real = None


class Field(NamedTuple):
    """`length` unsigned integers of `unit` bytes.

    `arrange` permutes the bits of each, which a back end does at load.
    """

    unit: int
    length: int = 1
    arrange: Callable[[Word], Word] | None = None


class Block(Protocol):
    """One block of many rows."""

    def __getattr__(self, field: str) -> Sequence[Word]: ...

    def half(self, word: Word) -> Real:
        """The float16 in the low 16 bits."""

    def single(self, word: Word) -> Real:
        """The float32 with these bits."""

    def real(self, word: Word) -> Real:
        """The value of a small integer."""

    def translate(self, table: Sequence[int], word: Word) -> Word:
        """A byte shuffle: replace each byte, which is under 16, by its entry in a table of 16."""

    def look_up(self, table: Table, index: Word) -> Word:
        """An entry of a table, whose length is a power of two from 64 up, and which uses at most 16 of the bits."""


Describe = Callable[[Block, int], Group]


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    id: int  # in GGUF files
    block: int  # weights in a block
    group: int  # weights that share a scale
    max_code: int  # 0 in a float format
    zero: int  # the code that stands for zero
    offsets: bool  # whether groups have an offset; if so, `zero` is 0
    fields: dict[str, Field]  # in the order they are stored
    describe: Describe

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def size(self) -> int:
        """Bytes in a block."""
        return sum(field.unit * field.length for field in self.fields.values())

    @property
    def quantized(self) -> bool:
        return self.max_code > 0

    def locate(self, name: str) -> int:
        """Where a field starts in a block, in bytes."""
        earlier = list(self.fields.values())[: list(self.fields).index(name)]
        return sum(field.unit * field.length for field in earlier)

    def decode(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The weights in an array whose last axis holds whole blocks."""
        block = ArrayBlock(self, data.reshape(-1, self.size))
        with np.errstate(invalid="ignore", over="ignore"):
            groups = [self._weights(self.describe(block, g)) for g in range(self.block // self.group)]
        return np.concatenate(groups, axis=1).reshape(*data.shape[:-1], -1)

    def _weights(self, group: Group) -> NDArray[np.float32]:
        codes = np.stack(group.codes, axis=1)
        if not self.quantized:
            return codes
        weights: NDArray[np.float32] = (codes.view(np.uint8).astype(np.float32) - self.zero) * group.scale[:, None]
        return weights - group.offset[:, None] if self.offsets else weights


class ArrayBlock:
    """The NumPy implementation of `Block`. Each row of `data` is one block as it is stored in a file."""

    def __init__(self, format: Format, data: NDArray[np.uint8]) -> None:
        self._words = {}
        for name, (unit, count, arrange) in format.fields.items():
            start = format.locate(name)
            words = np.ascontiguousarray(data[:, start : start + unit * count]).view(f"<u{unit}").T.astype(np.uint32)
            self._words[name] = list(arrange(words) if arrange else words)

    def __getattr__(self, field: str) -> Sequence[Word]:
        return self._words[field]

    def half(self, word: Word) -> Real:
        return word.astype(np.uint16).view(np.float16).astype(np.float32)

    def single(self, word: Word) -> Real:
        return word.view(np.float32)

    def real(self, word: Word) -> Real:
        return word.astype(np.float32)

    def translate(self, table: Sequence[int], word: Word) -> Word:
        return np.array(table, np.uint8)[np.ascontiguousarray(word).view(np.uint8)].view(np.uint32)

    def look_up(self, table: Table, index: Word) -> Word:
        return table()[index]


FORMATS: dict[str, Format] = {}
BY_ID: dict[int, Format] = {}


def weight_format(
    id: int, block: int, *, group: int = 32, max_code: int = 0, zero: int = 0, offsets: bool = False, **fields: Field
) -> Callable[[Describe], Format]:
    """Register the format that the decorated function describes, under the function's name."""

    def register(describe: Describe) -> Format:
        format = Format(
            describe.__name__.upper(), id, block, min(group, block), max_code, zero, offsets, fields, describe
        )
        FORMATS[format.name] = BY_ID[id] = format
        return format

    return register


def _index(block: Block, g: int) -> Group:
    return Group([block.real(block.low[0])])


# A table of token ids. It is not a weight format, so no kernel is tested on it and nothing is quantized to it.
INDICES = Format("I64", 27, 1, 1, 0, 0, False, {"low": Field(4), "high": Field(4)}, _index)


def bits(word: Word, start: int, count: int) -> Word:
    """A bit field of a word."""
    return word >> start & (1 << count) - 1


def each(word: Word, start: int, count: int, to: int = 0) -> Word:
    """The same bit field of each of a word's four bytes, moved to bit `to`."""
    moved = word >> start - to if start >= to else word << to - start
    return moved & ONES * ((1 << count) - 1 << to)


def byte(word: Word, index: int) -> Word:
    return bits(word, 8 * index, 8)


def deal(width: int) -> Callable[[Word], Word]:
    """Distribute a word's bit fields round-robin over its four bytes, so that `each` finds four consecutive ones."""

    def arrange(word: Word) -> Word:
        spread = word & 0
        for i in range(32 // width):
            spread = spread | bits(word, i * width, width) << i % 4 * 8 + i // 4 * width
        return spread

    return arrange
