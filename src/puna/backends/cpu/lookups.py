"""Table lookups for the lattice formats. Gather instructions are too slow, so a block's lookups are all done ahead."""

from puna.backends.cpu.target import Target
from puna.kernels.form import U16, U32, Deferred
from puna.kernels.language import intrinsic, local, loop, select, table
from puna.kernels.values import Pointer, Value
from puna.quant.format import Table

_LANES = 32  # of 16 bits, in an AVX-512 register
_TOGETHER = 2 * _LANES
_LONG = 2048  # entries from which permuting is so slow that the scalar units should take half of the lookups


class Lookups:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._indices: list[Value] = []
        self._places = local(U16, 64 * target.integer_tile.vectors * target.lanes)  # at most one for each word

    def add(self, entries: Table, index: Value) -> Value:
        self._entries = entries
        self._indices.append(index.to(U16))
        return self._places.load((len(self._indices) - 1) * index.type.lanes, index.type.lanes).to(U32)

    def perform(self, deferred: Deferred) -> None:
        if not self._indices:
            return
        for i, index in enumerate(self._indices):
            deferred.need(index.op)
            self._places[i * self._target.lanes] = index
        entries, count = table(self._entries()), len(self._indices) * self._target.lanes
        size = len(self._entries())
        permuted = _TOGETHER if "avx512bw" in self._target.processor.features else 0
        single = _TOGETHER if size >= _LONG or not permuted else 0
        for first in loop(0, count, permuted + single):
            places = self._places + first
            indices = [places.load(at, _LANES) for at in range(0, permuted, _LANES)]
            for i, result in enumerate(_permuted(entries, size, indices)):
                places[i * _LANES] = result
            for i in range(permuted, permuted + single):
                places[i] = entries[places[i]]


def _permuted(entries: Pointer, size: int, indices: list[Value]) -> list[Value]:
    """One instruction picks among 64 entries, and the higher bits of an index choose among its results."""
    if size == 2 * _LANES:
        low, high = entries.load(0, _LANES), entries.load(_LANES, _LANES)
        return [Value(intrinsic("x86.avx512.vpermi2var.hi.512", low.type, low, index, high)) for index in indices]
    halves = (_permuted(entries + start, size // 2, indices) for start in (0, size // 2))
    return [select(index & size // 2 == 0, low, high) for index, low, high in zip(indices, *halves)]
