"""The paged KV cache on a GPU: write keys and values to their pages, and read them back."""

from typing import Any, NamedTuple

from puna.backends.gpu.descriptor import Descriptor
from puna.backends.gpu.lowering import GpuLowering, lower
from puna.backends.gpu.state import head_words, planes_of
from puna.backends.gpu.workgroup import Workgroup, tree_reduce
from puna.backends.shared.calls import Buffer, Matrix, kernel
from puna.backends.shared.kv_cache import HALF_GROUP, codes_of, group_scale
from puna.graph import ops
from puna.graph.layout import KV_GROUP, PAGE, Head, Region
from puna.kernels.ir import F32, I32, U32
from puna.kernels.language import maximum, minimum
from puna.kernels.maths import half_bits, within_half
from puna.kernels.threads import QUAD, Words, four_bytes, half_of
from puna.kernels.values import Index, Value


class DeviceKVPage:
    """One head of one page, inside a kernel."""

    def __init__(self, head: Head, start: Words) -> None:
        self._bits = head.bits
        self._planes = planes_of(head)
        self._start = start

    def _word(self, name: str, token: Index, word: Index) -> Words:
        return self._start + self._planes[name].place(token, word)

    def write(self, name: str, token: Value, dim: Value, numbers: list[Value]) -> None:
        """Write two elements, or one group if the cache is quantized."""
        numbers = [within_half(x) for x in numbers]
        if self._bits == 16:
            self._word(name, token, dim // 2)[0] = half_bits(numbers[0]) | half_bits(numbers[1]) << 16
            return
        stored = half_bits(group_scale(tree_reduce(maximum, numbers), tree_reduce(minimum, numbers), self._bits))
        self._word(f"{name} scales", token, dim // KV_GROUP)[0] = stored
        codes = [code.view(U32) for code in codes_of(numbers, half_of(stored), self._bits)]
        if self._bits == 4:
            codes = [a + 8 | b + 8 << 4 for a, b in zip(codes, codes[HALF_GROUP:])]
        for i in range(0, len(codes), 4):
            self._word(name, token, dim * self._bits // 32 + i // 4)[0] = four_bytes(codes[i : i + 4])

    def read(self, name: str, token: Index, dim: Value, count: int) -> list[Value]:
        """Read two or eight elements, from a `dim` that is a multiple of that count."""
        if self._bits == 16:
            place = self._word(name, token, dim // 2)
            return [half_of(word, i) for word in (place.quad(0) if count == 2 * QUAD else [place[0]]) for i in (0, 1)]
        byte = dim if self._bits == 8 else dim // KV_GROUP * HALF_GROUP + dim % HALF_GROUP
        words = [self._word(name, token, byte // 4 + i).cast(I32)[0] >> byte % 4 * 8 for i in range(-(-count // 4))]
        if self._bits == 8:
            codes = [words[i // 4] << 24 - i % 4 * 8 >> 24 for i in range(count)]
        else:
            codes = [(words[i // 4] >> (dim & HALF_GROUP) // 4 + i % 4 * 8 & 15) - 8 for i in range(count)]
        scale = half_of(self._word(f"{name} scales", token, dim // KV_GROUP)[0])
        return [code.to(F32) * scale for code in codes]


class DeviceKVCacheLayer(NamedTuple):
    """One layer's part of the KV cache, as a kernel's argument."""

    pages: Any
    cache: int
    heads: int
    head: Head

    @classmethod
    def of(cls, to: GpuLowering, region: Region) -> "DeviceKVCacheLayer":
        return cls(to.state.pages(region), region.cache, region.heads, region.head)

    def page(self, step: Descriptor, run: Value, number: Value, head: Value) -> DeviceKVPage:
        return DeviceKVPage(self.head, self.pages[step.pages(self.cache, run)[number]] + head * head_words(self.head))


@kernel
def _write_kv_cache(
    workgroup: Workgroup, row: Value, cache: DeviceKVCacheLayer, inputs: list[Matrix], step: Descriptor
) -> None:
    token = step.token(row)
    together = 2 if cache.head.bits == 16 else KV_GROUP
    for name, x, width in zip(("keys", "values"), inputs, (cache.head.key_width, cache.head.value_width)):
        pieces = -(-width // together)
        for at in workgroup.strided(cache.heads * pieces):
            head = at // pieces
            dim = at % pieces * together
            numbers = [x[row][head * width + minimum(dim + i, width - 1)] for i in range(together)]
            cache.page(step, token.run, token.index // PAGE, head).write(name, token.index % PAGE, dim, numbers)


@lower.register
def _lower_write_kv_cache(op: ops.WriteKVCache, to: GpuLowering, *inputs: Buffer) -> None:
    to.chain(
        _write_kv_cache(DeviceKVCacheLayer.of(to, op.region), list(inputs), to.descriptor), to.value.inputs[0].width
    )
