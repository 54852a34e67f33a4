"""Weights on a device, and how a kernel reads them through their format's description.

A row is cut into spans of a few blocks, whose fields are regrouped so that none crosses a word. A stripe interleaves 16
rows a quad at a time, so threads with a row each make aligned, coalesced loads. Spans grow by at most three bytes.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.backends.gpu.calls import Buffer
from puna.backends.gpu.device import Heap
from puna.errors import ResourceError
from puna.gguf import Tensor
from puna.kernels import threads
from puna.kernels.form import F32, I32, U32
from puna.kernels.language import fma, when, zeros
from puna.kernels.threads import QUAD, Words
from puna.kernels.values import Index, Value, Var
from puna.quant.format import Format, Group, Table
from puna.system import usable_cores

STRIPE = 16  # rows
RUN = 32  # consecutive weights that are unpacked together, and activations that share a scale
_PIECE_BYTES = 8 << 20  # repacked by one thread at a time


class Packing(NamedTuple):
    format: Format
    depth: int

    @property
    def span(self) -> int:
        return max(self.format.block, 128 if self.depth % 128 == 0 else 64) if self.format.quantized else RUN

    @property
    def spans(self) -> int:
        return -(-self.depth // self.span)

    @property
    def blocks(self) -> int:
        return self.span // self.format.block

    @property
    def words(self) -> int:
        """Of one row's span."""
        return -(-self.blocks * self.format.size // 4)

    @property
    def stripe_words(self) -> int:
        return STRIPE * self.spans * self.words

    def starts(self) -> dict[str, int]:
        """The byte of a span at which each field of all its blocks starts."""
        fields = sorted(self.format.fields.items(), key=lambda item: (-item[1].unit, -item[1].length))
        sizes = [self.blocks * field.unit * field.length for _, field in fields]
        return {name: sum(sizes[:i]) for i, (name, _) in enumerate(fields)}

    def pack(self, rows: NDArray[np.uint8]) -> NDArray[np.uint32]:
        """Rows as they lie in a file. Zeros fill up the last stripe and span."""
        format, count = self.format, -(-len(rows) // STRIPE) * STRIPE
        missing = count - len(rows), self.spans * self.blocks * format.size - rows.shape[1]
        rows = np.pad(rows, [(0, more) for more in missing]) if any(missing) else rows
        blocks = rows.reshape(-1, self.blocks, format.size)
        spans = np.zeros((len(blocks), 4 * self.words), np.uint8)
        for name, start in self.starts().items():
            unit, length, arrange = format.fields[name]
            whole, at = f"V{unit * length}", format.locate(name)  # NumPy copies such items faster than their bytes
            field = spans[:, start : start + self.blocks * unit * length]
            field.view(whole)[:] = blocks[:, :, at : at + unit * length].view(whole)[..., 0]
            if arrange:
                field.view(np.uint32)[:] = arrange(np.ascontiguousarray(field).view(np.uint32))
        words, wide = spans.view(np.uint32).reshape(-1, STRIPE, self.spans, self.words), self.words // QUAD * QUAD
        parts = [part.transpose(0, 2, 3, 1).copy() for part in (words[..., :wide].view("V16"), words[..., wide:])]
        return np.concatenate([part.reshape(len(words), self.spans, -1).view(np.uint32) for part in parts], -1)


def device_bytes(tensor: Tensor) -> int:
    stripes = math.prod(tensor.shape[:-2]) * -(-math.prod(tensor.shape[-2:-1]) // STRIPE)
    return 4 * stripes * Packing(tensor.format, tensor.shape[-1]).stripe_words


class Span:
    """One span of one row, inside a kernel. Each word is loaded once, when it is first needed."""

    def __init__(self, packing: Packing, start: Words, row: Value) -> None:
        self._packing, self._start, self._row, self._starts = packing, start, row, packing.starts()
        self._words: dict[int, Value] = {}

    def element(self, block: int, name: str, index: int) -> Value:
        unit, length, _ = self._packing.format.fields[name]
        number, byte = divmod(self._starts[name] + (block * length + index) * unit, 4)
        if number not in self._words:
            if (first := number // QUAD * QUAD) + QUAD <= self._packing.words:
                self._words.update(enumerate(self._start.quad(self._row * QUAD + first * STRIPE), first))
            else:
                self._words[number] = self._start[self._row + number * STRIPE]
        return self._words[number] if unit == 4 else self._words[number] >> 8 * byte & (1 << 8 * unit) - 1

    def groups(self, run: int) -> list[Group]:
        """Those of one run of weights. In a float format, each weight is one."""
        format = self._packing.format
        places = (divmod(at, format.block) for at in range(run * RUN, (run + 1) * RUN, format.group))
        return [format.describe(_Block(self, block), at // format.group) for block, at in places]


class _Field(NamedTuple):
    span: Span
    block: int
    name: str

    def __getitem__(self, index: Any) -> Any:
        return self.span.element(self.block, self.name, index)


class _Block:
    def __init__(self, span: Span, number: int) -> None:
        self._span, self._number = span, number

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
        return threads.constants(table().astype(np.uint32))[index.view(I32)]


class Chunk(NamedTuple):
    """The stripes of a matrix from its row `first` on, for each expert. It fits one block."""

    words: Any
    packing: Packing
    first: int
    stripes: int  # of one expert

    def span(self, expert: Index, row: Value, number: Value) -> Span:
        stripe, packing = expert * self.stripes + row // STRIPE, self.packing
        return Span(packing, self.words[0] + (stripe * packing.spans + number) * (STRIPE * packing.words), row % STRIPE)

    def decode(self, expert: Index, row: Value, run: Value, by_bits: bool = False) -> list[Value]:
        """The weights of one run of a row.

        `by_bits` spares the slow conversion of integers, but only CUDA can be trusted not to rearrange its arithmetic.
        """
        format, runs = self.packing.format, self.packing.span // RUN
        if not format.quantized:
            return [group.codes[0] for group in self.span(expert, row, run).groups(0)]
        groups = [
            Group([Var(zeros(U32)) for _ in range(format.group // 4)], Var(zeros(F32)), Var(zeros(F32)))
            for _ in range(RUN // format.group)
        ]
        for i in range(runs):  # a description wants the number of its group while it is traced
            with when(run % runs == i):
                for kept, group in zip(groups, self.span(expert, row, run // runs).groups(i)):
                    for variable, value in zip([*kept.codes, *kept[1:]], [*group.codes, *group[1:]]):
                        variable.set(0 if value is None else value)

        def weight(group: Group, code: Value) -> Value:
            level = (code | 0x4B000000).view(F32) - (2**23 + format.zero) if by_bits else code.to(F32) - format.zero
            return fma(level, group.scale, -group.offset) if format.offsets else level * group.scale

        return [weight(group, word >> 8 * i & 255) for group in groups for word in group.codes for i in range(4)]


def padded_rows(tensor: Tensor) -> int:
    return -(-math.prod(tensor.shape[-2:-1]) // STRIPE) * STRIPE


class WeightStore:
    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._chunks: dict[tuple[Any, ...], tuple[list[Tensor], list[Chunk]]] = {}

    def chunks(self, tensors: list[Tensor]) -> list[Chunk]:
        """Matrices of one format and depth, one below another, each from the start of a stripe."""
        key = tuple((tensor.data.ctypes.data, tensor.shape, tensor.format) for tensor in tensors)
        if key not in self._chunks:
            self._chunks[key] = tensors, list(self._upload(tensors))
            for tensor in tensors:
                tensor.drop_pages()
        return self._chunks[key][1]

    def _upload(self, tensors: list[Tensor]) -> Iterator[Chunk]:
        device, packing = self._heap.device, Packing(tensors[0].format, tensors[0].shape[-1])
        experts, size = math.prod(tensors[0].shape[:-2]), 4 * packing.stripe_words
        total, most = sum(map(padded_rows, tensors)) // STRIPE, device.largest_block // (experts * size)
        if not most:
            raise ResourceError(f"{tensors[0].name} has too many experts for {device.name}; use the device 'cpu'")
        for first in range(0, total, most):
            stripes = min(most, total - first)
            block = self._heap.block(experts * stripes * size)
            pieces = list(_pieces(tensors, range(first, first + stripes), max(1, _PIECE_BYTES // size)))
            for (stripe, _), packed in zip(pieces, _packed(packing, [rows for _, rows in pieces])):
                device.write(block.handle, stripe * size, packed)
            yield Chunk(Buffer(block, element=U32), packing, first * STRIPE, stripes)


def _pieces(tensors: list[Tensor], stripes: range, most: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """The rows of a chunk, a few stripes at a time, each with the place of its first stripe in the chunk."""
    start = 0
    for tensor in tensors:
        end = start + padded_rows(tensor) // STRIPE
        for expert, rows in enumerate(
            tensor.data.reshape(math.prod(tensor.shape[:-2]), *tensor.shape[-2:-1] or [1], -1)
        ):
            for first in range(max(start, stripes.start), min(end, stripes.stop), most):
                own = slice((first - start) * STRIPE, (min(first + most, stripes.stop) - start) * STRIPE)
                yield expert * len(stripes) + first - stripes.start, rows[own]
        start = end


def _packed(packing: Packing, pieces: list[NDArray[np.uint8]]) -> Iterator[NDArray[np.uint32]]:
    with ThreadPoolExecutor(cores := usable_cores()) as pool:
        for first in range(0, len(pieces), cores):  # so that few wait in memory
            yield from pool.map(partial(Packing.pack, packing), pieces[first : first + cores])
