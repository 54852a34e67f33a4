"""Table lookups for the lattice formats. Gather instructions are too slow, so a block's lookups are all done ahead."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu.target import Target
from puna.kernels.ir import I32, I64, U16, U32, Deferred
from puna.kernels.language import intrinsic, lane_numbers, local, loop, pin, select, table
from puna.kernels.values import Pointer, Value
from puna.quant.format import Table, bits

_LANES = 32  # of 16 bits, in an AVX-512 register
_TOGETHER = 2 * _LANES
_LONG = 2048  # entries from which permuting is so slow that the scalar units should take half of the lookups


def _permutes(target: Target) -> bool:
    return "avx512bw" in target.processor.features


class Lookups:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._permutes = _permutes(target)
        self._indices: list[Value] = []
        most = 64 * target.integer_tile.vectors * target.lanes  # one for each word
        self._places = local(U16, most)
        self._results = self._places if self._permutes else local(U32, most)

    def add(self, entries: Table, index: Value) -> Value:
        self._entries = entries
        self._indices.append(index.to(U16))
        result = self._results.load((len(self._indices) - 1) * index.type.lanes, index.type.lanes).to(U32)
        if not self._permutes:
            return result
        _, shift, used = _folded(entries)
        return (result | result << shift) & used

    def perform(self, deferred: Deferred) -> None:
        if not self._indices:
            return
        for i, index in enumerate(self._indices):
            deferred.need(index.op)
            self._places[i * self._target.lanes] = index
        (self._permute if self._permutes else self._blend)(len(self._indices) * self._target.lanes)

    def _blend(self, count: int) -> None:
        """Broadcast each entry from memory, which takes no arithmetic unit, and blend it into its lane."""
        entries = table(self._entries())
        lanes = self._target.lanes
        for first in loop(0, count, _TOGETHER):
            for at in range(0, _TOGETHER, lanes):
                words = [(self._places + first + at).cast(I64)[i] for i in range(lanes // 4)]  # fewer loads
                result, *others = (pin(entries[bits(w, 16 * i, 16)].repeat(lanes)) for w in words for i in range(4))
                for lane, other in enumerate(others, 1):
                    result = select(lane_numbers(I32 * lanes) == lane, other, result)
                self._results[first + at] = result

    def _permute(self, count: int) -> None:
        folded, _, _ = _folded(self._entries)
        entries = table(folded)
        single = _TOGETHER if len(folded) >= _LONG else 0
        for first in loop(0, count, _TOGETHER + single):
            places = self._places + first
            indices = [places.load(at, _LANES) for at in range(0, _TOGETHER, _LANES)]
            for i, result in enumerate(_permuted(entries, len(folded), indices)):
                places[i * _LANES] = result
            for i in range(_TOGETHER, _TOGETHER + single):
                places[i] = entries[places[i]]


@cache
def _folded(entries: Table) -> tuple[NDArray[np.uint16], int, int]:
    """Entries folded into 16 bits by shifting their high half into the gaps of the low, that shift, and a mask."""
    used = int(np.bitwise_or.reduce(entries()))
    shift = next(n for n in range(16, 0, -1) if used >> n < 1 << 16 and not used & used >> n)
    return (entries() | entries() >> shift).astype(np.uint16), shift, used


def _permuted(entries: Pointer, size: int, indices: list[Value]) -> list[Value]:
    """One instruction picks among 64 entries, and the higher bits of an index choose among its results."""
    if size == 2 * _LANES:
        low = entries.load(0, _LANES)
        high = entries.load(_LANES, _LANES)
        return [Value(intrinsic("x86.avx512.vpermi2var.hi.512", low.type, low, index, high)) for index in indices]
    halves = (_permuted(entries + start, size // 2, indices) for start in (0, size // 2))
    return [select(index & size // 2 == 0, low, high) for index, low, high in zip(indices, *halves)]
