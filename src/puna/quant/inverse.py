"""Derives what a quantizer must know of a format, by tracing its description as it decodes random blocks.

The quantizer searches over symbols: the scales, codes and lattice indices that a description assembles from stored
bits. Random blocks show which stored bit is which bit of a symbol, so no layout is written twice.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.quant.format import ArrayBlock, Format, Real, Table, Word

Key = tuple[str, int]  # a kind of symbol, and its number in the block
_SAMPLES = 8192  # random blocks; enough to cover every scale and every point of a lattice
_COMPARED = 128  # bits that agree in this many random blocks are the same bit
_SMALL_FLOATS = {"MXFP4": "e", "NVFP4": "scales"}  # fields whose bytes are the groups' whole scales


class _TracedBlock(ArrayBlock):
    """Decodes blocks, and keeps their symbols by kind.

    half      the block's float16 scale, and that of its offsets
    multiple  a group's scale, as an integer that multiplies the block's or as a small float
    minimum   a group's offset, as an integer
    point     an index into a lattice
    codes     four codes, a byte each, as they are before any table of levels
    """

    def __init__(self, format: Format, data: NDArray[np.uint8], unit_halves: bool = False) -> None:
        super().__init__(format, data)
        self.symbols: dict[str, list[Word]] = defaultdict(list)
        self.groups = []
        self._unit_halves = unit_halves
        for g in range(format.block // format.group):
            self._seen: dict[str, list[Word]] = defaultdict(list)
            with np.errstate(all="ignore"):
                self.groups.append(format.describe(self, g))
            if field := _SMALL_FLOATS.get(format.name):
                self._seen["integer"] = [self._words[field][g]]
                self._seen["half"] = []
            self.symbols["half"] = self._seen["half"]
            self.symbols["multiple"] += self._seen["integer"][:1]
            self.symbols["minimum"] += self._seen["integer"][1:]
            self.symbols["point"] += self._seen["point"]
            self.symbols["codes"] += self._seen["codes"] or self.groups[-1].codes

    def half(self, word: Word) -> Real:
        self._seen["half"].append(word)
        return np.ones(len(word), np.float32) if self._unit_halves else super().half(word)

    def real(self, word: Word) -> Real:
        self._seen["integer"].append(word)
        return super().real(word)

    def translate(self, table: Sequence[int], word: Word) -> Word:
        self._seen["codes"].append(word)
        return super().translate(table, word)

    def look_up(self, table: Table, index: Word) -> Word:
        self._seen["point"].append(index)
        return super().look_up(table, index)

    @property
    def code_bytes(self) -> NDArray[np.uint8]:
        """[block, weight]"""
        return np.stack(self.symbols["codes"], axis=1).view(np.uint8)

    @property
    def levels(self) -> NDArray[np.int32]:
        """Each weight's level as [block, weight], before the code for zero is subtracted."""
        words = [word for group in self.groups for word in group.codes]
        return np.stack(words, axis=1).view(np.uint8).astype(np.int32)


class Ladder(NamedTuple):
    """The values that a symbol can represent, in ascending order, and the symbol for each."""

    values: tuple[float, ...]
    symbols: tuple[int, ...]

    @classmethod
    def seen(cls, values: NDArray[np.generic], symbols: NDArray[np.generic]) -> "Ladder":
        """Build a table from samples. Where several symbols have one value, the smallest is used."""
        order = np.argsort(symbols.ravel(), kind="stable")
        distinct, first = np.unique(values.ravel()[order], return_index=True)
        return cls(tuple(distinct.tolist()), tuple(symbols.ravel()[order[first]].tolist()))


class Move(NamedTuple):
    """One contribution to a stored word: a symbol, shifted left and then masked."""

    symbol: Key
    shift: int
    mask: int


class StoredWord(NamedTuple):
    moves: list[Move]
    flipped: int


class Digits(NamedTuple):
    """A stored byte that holds the codes of some weights as the digits of one number, the lowest first."""

    weights: list[int]
    stored: NDArray[np.uint8]  # for each number


class Inverse:
    def __init__(self, format: Format) -> None:
        self.format = format
        self._data = np.random.default_rng(0).integers(0, 256, (_SAMPLES, format.size), np.uint8)
        self._sample = _TracedBlock(format, self._data, unit_halves=format.name not in _SMALL_FLOATS)
        self.counts = {kind: len(words) for kind, words in self._sample.symbols.items() if words}

    def levels(self) -> Ladder:
        """What a code stands for, in units of its group's scale."""
        group = slice(self.format.group)
        return Ladder.seen(self._sample.levels[:, group] - self.format.zero, self._sample.code_bytes[:, group])

    def multiples(self) -> Ladder:
        """A group's scale, in units of its block's if that has one."""
        return Ladder.seen(self._sample.groups[0].scale, self._sample.symbols["multiple"][0])

    def minima(self) -> Ladder:
        """A group's offset, in units of its block's. With no integer for it, the only unit is 1 or -1."""
        offsets = self._sample.groups[0].offset
        return Ladder.seen(offsets, (self._sample.symbols["minimum"] or [np.zeros(_SAMPLES, int)])[0])

    def lattice(self) -> NDArray[np.int32]:
        """The levels of each point, with whatever signs or shift it had when it was first met."""
        indices = np.stack(self._sample.symbols["point"], axis=1).ravel()
        _, first = np.unique(indices, return_index=True)
        return self._sample.levels.reshape(len(indices), -1)[first] - self.format.zero

    def words(self) -> list[StoredWord]:
        """How to assemble each 32-bit word of a block from symbols. Bits that belong to no symbol are left zero."""
        sources = {}
        for kind in reversed(("half", "multiple", "minimum", "point", "codes")):
            for number, word in reversed(list(enumerate(self._sample.symbols[kind]))):
                for bit, column in enumerate(_columns(word[:_COMPARED, None].view(np.uint8))):
                    sources[column.tobytes()] = (kind, number), bit, 0
                    sources[(~column).tobytes()] = (kind, number), bit, 1
        words = []
        for start in range(0, self.format.size, 4):
            masks = defaultdict[tuple[Key, int], int](int)
            flipped = 0
            for bit, column in enumerate(_columns(self._data[:_COMPARED, start : start + 4])):
                if source := sources.get(column.tobytes()):
                    symbol, own_bit, opposite = source
                    masks[symbol, bit - own_bit] |= 1 << bit
                    flipped |= opposite << bit
            words.append(StoredWord([Move(*key, mask) for key, mask in masks.items()], flipped))
        return words

    def digits(self) -> dict[int, Digits]:
        """The bytes that `words` leaves empty, by their offsets in a block.

        Each is decoded by trying all its values.
        """
        filled = [sum(move.mask for move in word.moves) for word in self.words()]
        empty = [place for place in range(self.format.size) if not filled[place // 4] >> place % 4 * 8 & 255]
        trials = np.zeros((len(empty), 256, self.format.size), np.uint8)
        trials[range(len(empty)), :, empty] = np.arange(256)
        tried = _TracedBlock(self.format, trials.reshape(-1, self.format.size)).code_bytes
        digits = {}
        for place, codes in zip(empty, tried.reshape(len(empty), 256, self.format.block)):
            weights = np.flatnonzero(np.ptp(codes, axis=0))
            numbers = codes[:, weights] @ (self.format.max_code + 1) ** np.arange(len(weights))
            digits[place] = Digits(weights.tolist(), np.unique(numbers, return_index=True)[1].astype(np.uint8))
        return digits


def _columns(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """For each bit of a row, that bit of all the rows."""
    return np.packbits(np.unpackbits(data, axis=1, bitorder="little").T, axis=1)


inverse = cache(Inverse)
