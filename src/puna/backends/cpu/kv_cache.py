"""The paged KV cache on the CPU: write keys and values to their pages, and read them back as float32 vectors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from puna.backends.cpu.lowering import CpuLowering, lower
from puna.backends.cpu.target import Target
from puna.backends.shared.calls import Buffer, Matrix, kernel
from puna.backends.shared.kv_cache import HALF_GROUP, codes_of, group_scale
from puna.graph import ops
from puna.graph.layout import KV_GROUP, PAGE, Head, Region
from puna.kernels.ir import F32, I8, I32, I64, U8, U16
from puna.kernels.language import local, loop, maximum, minimum, reduce, vectors
from puna.kernels.maths import within_half
from puna.kernels.values import Index, Pointer, Records, Value


class KVPage:
    """One head of one page, inside a kernel."""

    def __init__(self, target: Target, head: Head, start: Pointer) -> None:
        self.target = target
        self.head = head
        self.start = start

    def _place(self, name: str, token: Index, dim: Index) -> Pointer:
        plane = self.head.planes[name]
        first = (self.start + plane.offset).cast(U16 if plane.dtype is np.float16 else U8)
        return first + token + dim * PAGE if plane.tokens_last else first + token * plane.dims + dim

    def _put(self, name: str, token: Value, dim: Index, x: Value) -> None:
        place = self._place(name, token, dim)
        if self.head.planes[name].tokens_last:
            spilled = local(place.element, x.type.lanes)
            spilled[0] = x
            for i in range(x.type.lanes):
                place[i * PAGE] = spilled[i]
        else:
            place[0] = x

    def write(self, name: str, token: Value, numbers: Pointer, width: int) -> None:
        bits = self.head.bits
        for at, lanes in vectors(width, self.target.lanes if bits == 16 else KV_GROUP):
            x = within_half(numbers.load(at, lanes))
            if bits == 16:
                self._put(name, token, at, self.target.narrow_half(x))
                continue
            stored = self.target.narrow_half(group_scale(reduce(maximum, x), reduce(minimum, x), bits))
            (codes,) = codes_of([x], self.target.widen_half(stored), bits)
            if bits == 4:
                codes = codes.pick(range(HALF_GROUP)) + 8 | codes.pick(range(HALF_GROUP, KV_GROUP)) + 8 << 4
            self._put(name, token, at * bits // 8, codes.to(U8))
            self._put(f"{name} scales", token, at // KV_GROUP, stored)

    def _halves(self, name: str, token: Index, dim: Index, lanes: int) -> Value:
        return self.target.widen_half(self._place(name, token, dim).load(0, lanes))

    def _codes(self, name: str, token: Index, dim: Value, lanes: int) -> Value:
        if self.head.bits == 8:
            return self._place(name, token, dim).cast(I8).load(0, lanes).to(I32).to(F32)
        both = self._place(name, token, (dim >> 1 & -HALF_GROUP) + (dim & HALF_GROUP - 1)).load(0, lanes).to(I32)
        return ((both >> (dim.to(I32) & HALF_GROUP) // 4 & 15) - 8).to(F32)

    def keys(self, tokens: list[Index], lanes: int) -> Iterator[tuple[Value, list[Value]]]:
        """A loop over the head dimension. It yields a vector of consecutive tokens' keys from each of `tokens` on."""
        if self.head.bits == 16:
            for dim in loop(self.head.key_width):
                yield dim, [self._halves("keys", token, dim, lanes) for token in tokens]
            return
        for first in loop(0, self.head.key_width, KV_GROUP):
            scales = [self._halves("keys scales", token, first // KV_GROUP, lanes) for token in tokens]
            for dim in loop(first, first + KV_GROUP):
                yield dim, [self._codes("keys", token, dim, lanes) * scale for token, scale in zip(tokens, scales)]

    def values(self, token: Value, dim: Value, lanes: int) -> Value:
        """A vector along the head dimension or, with MLA, whose values are part of the keys, along the tokens."""
        name, scales = ("keys", lanes) if self.head.latent else ("values", 1)
        if self.head.bits == 16:
            return self._halves(name, token, dim, lanes)
        return self._codes(name, token, dim, lanes) * self._halves(f"{name} scales", token, dim // KV_GROUP, scales)


class KVCacheLayer(NamedTuple):
    """One layer's part of the KV cache, with the page tables, as a kernel's argument."""

    tables: Any
    table_width: Any
    pages: Any
    offset: Any
    heads: Any

    @classmethod
    def of(cls, to: CpuLowering, region: Region) -> "KVCacheLayer":
        tables = to.step.pages[region.cache]
        return cls(tables, tables.shape[1], to.memory.pages[region.cache], region.offset, region.heads)

    def start(self, run: Value, page: Value) -> Pointer:
        """The address of the layer's part of a page. Past the end of a run, it is good only for prefetching."""
        return self.pages[self.tables[run][minimum(page, self.table_width - 1)]] + self.offset


@kernel
def _write_kv_cache(
    target: Target,
    row: Value,
    written: Matrix,
    keys: Matrix,
    values: Matrix | None,
    tokens: Records,
    cache: KVCacheLayer,
    *,
    head: Head,
) -> None:
    index = tokens[row].index.to(I64)
    region = cache.start(tokens[row].run, index // PAGE)
    for h in loop(cache.heads):
        page = KVPage(target, head, region + h * head.size)
        page.write("keys", index % PAGE, keys[row] + h * head.key_width, head.key_width)
        if values:
            page.write("values", index % PAGE, values[row] + h * head.value_width, head.value_width)


@lower.register
def _lower_write_kv_cache(op: ops.WriteKVCache, to: CpuLowering, keys: Buffer, values: Buffer | None = None) -> Buffer:
    return to.each_row(
        _write_kv_cache, keys, values, to.step.tokens, KVCacheLayer.of(to, op.region), head=op.region.head
    )
