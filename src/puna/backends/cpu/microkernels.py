"""The GEMM microkernels of the CPU: one panel of weights times a few tokens, accumulated in registers.

A panel holds a few vectors of output rows, with one row in each lane. The register tile has an accumulator for each of
those vectors and each token. Along the inner dimension, a microkernel loads the panel's vectors, broadcasts a token's
activations and accumulates their products, so nothing is ever summed across lanes.

With quantized weights, one step is an integer dot product of four codes in each lane. A group's integer sum is
converted to float and multiplied by the weights' scale, and a block's sum by the scale of its 8-bit activations.

- `float_microkernel` takes float weights, and uses FMA.
- `packed_microkernel` unpacks quantized weights in registers. It serves decoding, which is bound by memory.
- `unpacked_microkernel` reads what `unpack_panel` has left in the cache. It serves prefill, which is bound by compute.

All add a row's products in the same order whatever the number of tokens, so results do not depend on the batch.

These functions run once, to generate code: a Python loop is unrolled, `loop` stays a loop, and `pin` stops LLVM from
reordering a sum.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple

from puna.backends.cpu.calls import routine
from puna.backends.cpu.dot_products import Cell, Operands
from puna.backends.cpu.lookups import Lookups
from puna.backends.cpu.packing import ActivationLayout, PackedBlock, panel_rows
from puna.backends.cpu.prefetching import Prefetcher, fetches
from puna.backends.cpu.target import Target
from puna.kernels.ir import ADDRESS, F32, I8, I32, U8, U32, Deferred
from puna.kernels.language import fma, loop, minimum, pin, zeros
from puna.kernels.values import Index, Pointer, Value, Var
from puna.quant.format import Format, Group

# The parameters: weights, the number of blocks, each token's activations, the totals to add to, where to prefetch, and
# the bytes between prefetches. A type stands for a pointer to it, and None for an integer.
microkernel = routine(U8, None, ADDRESS, F32, U8, None)


def prefetches(target: Target, format: Format) -> int:
    """How many prefetches a microkernel issues for every `blocks_together` blocks."""
    return fetches(target, format.size * panel_rows(target, format))


def blocks_together(target: Target, format: Format) -> int:
    """How many blocks share a prefetch, which is more than one only for the tiny blocks of float formats.

    A prefetch takes a cache line from each of `target.streams` places in the weights, since memory is faster that way.
    """
    return 1 if format.quantized else max(1, 64 * target.streams // (format.size * panel_rows(target, format)))


def unpack_threshold(target: Target, format: Format) -> int | None:
    """The number of tokens from which it pays to unpack weights into the cache first, or None if it never does."""
    if format.size > format.block:
        return None  # it has a byte for each weight already
    if target.lanes < 16:
        return target.integer_tile.tokens + 1
    if format.block >= 256:
        return 4
    return 48 if format.max_code < 16 else 13  # these formats unpack with little more than a mask


class BlockLayout(NamedTuple):
    """All that an integer microkernel needs to know of a format once its weights are unpacked."""

    activations: ActivationLayout
    max_code: int  # unsigned

    @classmethod
    def for_format(cls, target: Target, format: Format) -> "BlockLayout":
        return cls(ActivationLayout.for_format(target, format), format.max_code)

    @property
    def steps(self) -> int:
        return self.activations.group // 4

    def prefetches(self, target: Target) -> int:
        """The prefetches for each unpacked group: enough for one pass to cover most of the weights unpacked next."""
        return fetches(target, 64 * self.steps)

    @property
    def unpacked_words(self) -> int:
        """The words of one row's unpacked group: its codes, its scale and any offset."""
        return self.steps + 1 + self.activations.offsets


# Gives the ith word of a group, for each vector of rows. The codes come first, then the scale, then any offset.
Words = Callable[[int], list[Value]]


def _with_prefetches(prefetcher: Prefetcher, words: Words, g: int, layout: BlockLayout, count: int) -> Words:
    """Interleave a group's prefetches with its loads, since a burst of them would fill the miss queue."""
    steps = layout.activations.groups * layout.steps

    def fetching(i: int) -> list[Value]:
        if i < layout.steps:
            done = g * layout.steps + i
            prefetcher.fetch((done + 1) * count // steps - done * count // steps)
        return words(i)

    return fetching


class _Accumulator:
    """A register tile, with a cell for each vector of rows and each token. Totals are stored as [token, row]."""

    def __init__(self, target: Target, vectors: int, tokens: int, inputs: Pointer, totals: Pointer) -> None:
        self.target = target
        self.cells = list(product(range(vectors), range(tokens)))
        self.inputs = [inputs.follow(t, U8) for t in range(tokens)]
        self.totals = {(r, t): totals + (t * vectors + r) * target.lanes for r, t in self.cells}

    def fresh(self) -> dict[Cell, Var]:
        return {cell: Var(zeros(F32 * self.target.lanes)) for cell in self.cells}

    @contextmanager
    def adding(self, in_registers: bool) -> Iterator[Callable[[Cell, Value, Value], None]]:
        """Gives a function that adds a product to a cell's total."""
        lanes = self.target.lanes
        held = {cell: Var(place.load(0, lanes)) for cell, place in self.totals.items() if in_registers}

        def add(cell: Cell, a: Value, b: Value) -> None:
            if in_registers:
                held[cell].set(fma(a, b, held[cell]))
            else:
                self.totals[cell][0] = fma(a, b, self.totals[cell].load(0, lanes))

        yield add
        for cell, total in held.items():
            self.totals[cell][0] = total


@microkernel
def float_microkernel(
    target: Target,
    panel: Pointer,
    depth: Value,
    xs: Pointer,
    totals: Pointer,
    ahead: Pointer,
    step: Value,
    *,
    format: Format,
    tokens: int,
) -> None:
    height = panel_rows(target, format)
    vectors = target.float_tile.vectors
    tile = _Accumulator(target, vectors, tokens, xs, totals)
    prefetcher = Prefetcher(target, ahead, step)
    together = blocks_together(target, format)

    def columns() -> Iterator[Value]:
        for first in loop(0, depth, together):
            prefetcher.fetch(prefetches(target, format))
            yield from loop(first, minimum(first + together, depth)) if together > 1 else [first]

    with tile.adding(in_registers=True) as add:
        for k in columns():
            at = panel + k * (format.size * height)
            blocks = [PackedBlock(target, format, at, height, r * target.lanes, target.lanes) for r in range(vectors)]
            weights = [format.describe(block, 0).codes[0] for block in blocks]
            for t, inputs in enumerate(tile.inputs):
                x = inputs.cast(F32)[k].repeat(target.lanes)
                for r, vector in enumerate(weights):
                    add((r, t), vector, x)


def _unpacker(target: Target, format: Format, at: Pointer) -> Callable[[int], Words]:
    """Gives the words of each group of a packed block.

    The code that unpacks a word is deferred until its first use, so that few registers are live at once. Only the table
    lookups of the IQ formats are all done ahead.
    """
    height = panel_rows(target, format)
    deferred = Deferred()
    lookups = Lookups(target)

    def words_of(group: Group) -> list[Value]:
        zero = format.zero if target.dot.signed else 0
        codes = [(word.view(I8) - zero).view(U32) for word in group.codes]
        return [*codes, *(x.view(U32) for x in (group.scale, group.offset) if x is not None)]

    rows = range(0, height, target.lanes)
    blocks = [PackedBlock(target, format, at, height, row, target.lanes, lookups.add) for row in rows]
    with deferred.tracing():
        groups = [[words_of(format.describe(b, g)) for b in blocks] for g in range(format.block // format.group)]
    lookups.perform(deferred)

    def word(g: int, i: int) -> list[Value]:
        for vector in groups[g]:
            deferred.need(vector[i].op)
        return [vector[i] for vector in groups[g]]

    return lambda g: partial(word, g)


def _add_group(
    tile: _Accumulator, layout: BlockLayout, words: Words, blocks: list[Pointer], g: Index, sums: dict[Cell, Var]
) -> None:
    """Add one group's scaled dot products to the sums of its block.

    Where the instruction takes unsigned codes, (code - zero) * x is summed as code * x, plus a correction of
    -zero * sum(x) that is stored with the activations. It starts the sum if that is free, and is added last otherwise.
    """
    activations = layout.activations
    lanes = tile.target.lanes
    early = tile.target.dot.accumulates

    def correction(t: int, now: bool) -> Value:
        return activations.word(blocks[t], g)[0].repeat(lanes) if now and activations.corrects else zeros(I32 * lanes)

    starts = [correction(t, early) for t in range(len(blocks))]
    operands = Operands(
        lanes, layout.steps, layout.max_code, words, [activations.codes(block, g).cast(U32) for block in blocks]
    )
    dots = tile.target.dot.add(operands, {(r, t): starts[t] for r, t in tile.cells})
    scales = [pin(word.view(F32)) for word in words(layout.steps)]
    for t in range(len(blocks)):
        rest = correction(t, not early)
        for r, scale in enumerate(scales):
            sums[r, t].set(pin(fma((dots[r, t] + rest).to(F32), scale, sums[r, t])))
    if activations.offsets:
        offsets = [pin(word.view(F32)) for word in words(layout.steps + 1)]
        for t, block in enumerate(blocks):
            weight = activations.word(block, g)[0]
            for r, offset in enumerate(offsets):
                sums[r, t].set(pin(fma(offset, weight, sums[r, t])))


def _add_blocks(
    tile: _Accumulator, layout: BlockLayout, count: Value, groups: Callable[[Value], Iterator[tuple[Index, Words]]]
) -> None:
    activations = layout.activations
    roomy = activations.groups == 1 and 2 * len(tile.cells) < tile.target.registers
    with tile.adding(in_registers=roomy) as add:
        for b in loop(count):
            blocks = [inputs + b * activations.size for inputs in tile.inputs]
            sums = tile.fresh()
            for g, words in groups(b):
                _add_group(tile, layout, words, blocks, g, sums)
            scales = [activations.scale(block)[0] for block in blocks]
            for r, t in tile.cells:
                add((r, t), sums[r, t].get(), scales[t])


def _panel_groups(
    target: Target, format: Format, panel: Pointer, prefetcher: Prefetcher, b: Value
) -> Iterator[tuple[int, Words]]:
    layout = BlockLayout.for_format(target, format)
    count = prefetches(target, format)
    unpack = _unpacker(target, format, panel + b * (format.size * panel_rows(target, format)))
    for g in range(layout.activations.groups):
        yield g, _with_prefetches(prefetcher, unpack(g), g, layout, count)


@microkernel
def packed_microkernel(
    target: Target,
    panel: Pointer,
    count: Value,
    xs: Pointer,
    totals: Pointer,
    ahead: Pointer,
    step: Value,
    *,
    format: Format,
    tokens: int,
) -> None:
    """Unpacks the weights in registers as they stream by."""
    tile = _Accumulator(target, target.integer_tile.vectors, tokens, xs, totals)
    groups = partial(_panel_groups, target, format, panel, Prefetcher(target, ahead, step))
    _add_blocks(tile, BlockLayout.for_format(target, format), count, groups)


@routine(U32, U8, None, U8, None)
def unpack_panel(
    target: Target, unpacked: Pointer, panel: Pointer, count: Value, ahead: Pointer, step: Value, *, format: Format
) -> None:
    layout = BlockLayout.for_format(target, format)
    height = panel_rows(target, format)
    prefetcher = Prefetcher(target, ahead, step)
    for b in loop(count):
        for g, words in _panel_groups(target, format, panel, prefetcher, b):
            place = unpacked + (b * layout.activations.groups + g) * (layout.unpacked_words * height)
            for i in range(layout.unpacked_words):
                for r, vector in enumerate(words(i)):
                    place[i * height + r * target.lanes] = vector


@microkernel
def unpacked_microkernel(
    target: Target,
    unpacked: Pointer,
    count: Value,
    xs: Pointer,
    totals: Pointer,
    ahead: Pointer,
    step: Value,
    *,
    layout: BlockLayout,
    tokens: int,
) -> None:
    """Reads weights that `unpack_panel` has unpacked, so that many tokens share that work."""
    vectors = target.integer_tile.vectors
    per_block = layout.activations.groups
    height = vectors * target.lanes
    prefetcher = Prefetcher(target, ahead, step)

    def groups(b: Value) -> Iterator[tuple[Index, Words]]:
        for g in loop(per_block) if per_block > 1 else [0]:
            place = unpacked.cast(U32) + (b * per_block + g) * (layout.unpacked_words * height)

            def words(i: int) -> list[Value]:
                return [place.load(i * height + r * target.lanes, target.lanes) for r in range(vectors)]

            yield g, _with_prefetches(prefetcher, words, 0, layout, per_block * layout.prefetches(target))

    _add_blocks(_Accumulator(target, vectors, tokens, xs, totals), layout, count, groups)
