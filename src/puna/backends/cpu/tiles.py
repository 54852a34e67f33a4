"""The register tiles of a matrix product: one stripe of weights times a few tokens.

Every path adds a row's products in the same order, whatever the number of tokens, so all give the same bits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple

from puna.backends.cpu.calls import routine
from puna.backends.cpu.dots import Cell, Operands
from puna.backends.cpu.lookups import Lookups
from puna.backends.cpu.packing import Activations, PackedBlock, stripe_rows
from puna.backends.cpu.prefetching import Prefetcher, fetches
from puna.backends.cpu.target import Target
from puna.kernels.ir import ADDRESS, F32, I8, I32, U8, U32, Deferred
from puna.kernels.language import fma, loop, minimum, pin, zeros
from puna.kernels.values import Index, Pointer, Value, Var
from puna.quant.format import Format, Group

# (weights, blocks, each token's activations, the totals to add to, where to prefetch, bytes between prefetches)
tile_routine = routine(U8, None, ADDRESS, F32, U8, None)


def prefetches(target: Target, format: Format) -> int:
    """How many a tile issues for each block or, if blocks are small, for as many as one covers."""
    return fetches(target, format.size * stripe_rows(target, format))


def blocks_together(target: Target, format: Format) -> int:
    """That share a prefetch."""
    return 1 if format.quantized else max(1, 64 * target.streams // (format.size * stripe_rows(target, format)))


def panel_tokens(target: Target, format: Format) -> int | None:
    """From how many tokens it pays to unpack weights into a panel first, if ever."""
    if format.size > format.block:
        return None  # it has a byte for each weight already
    if target.lanes < 16:
        return target.integer_tile.tokens + 1
    if format.block >= 256:
        return 4
    return 48 if format.top < 16 else 13  # these take little more than a mask, which wide registers hide


class Product(NamedTuple):
    """All that an integer tile needs to know of a format once its weights are unpacked."""

    activations: Activations
    top: int

    @classmethod
    def for_format(cls, target: Target, format: Format) -> "Product":
        return cls(Activations.for_format(target, format), format.top)

    @property
    def steps(self) -> int:
        return self.activations.group // 4

    def prefetches(self, target: Target) -> int:
        """How many a panel's tile issues for each group: enough for one pass to cover most of the next span."""
        return fetches(target, 64 * self.steps)

    @property
    def panel_words(self) -> int:
        """A panel is some blocks of a stripe, unpacked. Each group of a row has its codes, scale and any offset."""
        return self.steps + 1 + self.activations.offsets


# For a group, the function that gives one word of it for each vector: its codes, then its scale, then its offset.
Words = Callable[[int], list[Value]]


def _beside(prefetcher: Prefetcher, words: Words, g: int, shape: Product, count: int) -> Words:
    """Issues a group's share of a block's prefetches as its words are read. A burst would fill the queue of misses."""
    steps = shape.activations.groups * shape.steps

    def fetching(i: int) -> list[Value]:
        if i < shape.steps:
            done = g * shape.steps + i
            prefetcher.fetch((done + 1) * count // steps - done * count // steps)
        return words(i)

    return fetching


class _Accumulator:
    """The cells of a register tile. Their totals lie in memory, a stripe's height for each token."""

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


@tile_routine
def float_tile(
    target: Target,
    stripe: Pointer,
    depth: Value,
    xs: Pointer,
    totals: Pointer,
    ahead: Pointer,
    step: Value,
    *,
    format: Format,
    tokens: int,
) -> None:
    height = stripe_rows(target, format)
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
            at = stripe + k * (format.size * height)
            blocks = [PackedBlock(target, format, at, height, r * target.lanes, target.lanes) for r in range(vectors)]
            weights = [format.describe(block, 0).codes[0] for block in blocks]
            for t, inputs in enumerate(tile.inputs):
                x = inputs.cast(F32)[k].repeat(target.lanes)
                for r, vector in enumerate(weights):
                    add((r, t), vector, x)


def _unpacker(target: Target, format: Format, at: Pointer) -> Callable[[int], Words]:
    height = stripe_rows(target, format)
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
    tile: _Accumulator, shape: Product, words: Words, blocks: list[Pointer], g: Index, sums: dict[Cell, Var]
) -> None:
    layout = shape.activations
    lanes = tile.target.lanes
    early = tile.target.dot.accumulates

    def correction(t: int, now: bool) -> Value:
        return layout.word(blocks[t], g)[0].repeat(lanes) if now and layout.corrects else zeros(I32 * lanes)

    starts = [correction(t, early) for t in range(len(blocks))]
    operands = Operands(lanes, shape.steps, shape.top, words, [layout.codes(block, g).cast(U32) for block in blocks])
    dots = tile.target.dot.add(operands, {(r, t): starts[t] for r, t in tile.cells})
    scales = [pin(word.view(F32)) for word in words(shape.steps)]
    for t in range(len(blocks)):
        rest = correction(t, not early)
        for r, scale in enumerate(scales):
            sums[r, t].set(pin(fma((dots[r, t] + rest).to(F32), scale, sums[r, t])))
    if layout.offsets:
        offsets = [pin(word.view(F32)) for word in words(shape.steps + 1)]
        for t, block in enumerate(blocks):
            weight = layout.word(block, g)[0]
            for r, offset in enumerate(offsets):
                sums[r, t].set(pin(fma(offset, weight, sums[r, t])))


def _add_blocks(
    tile: _Accumulator, shape: Product, count: Value, groups: Callable[[Value], Iterator[tuple[Index, Words]]]
) -> None:
    layout = shape.activations
    roomy = layout.groups == 1 and 2 * len(tile.cells) < tile.target.registers
    with tile.adding(in_registers=roomy) as add:
        for b in loop(count):
            blocks = [inputs + b * layout.size for inputs in tile.inputs]
            sums = tile.fresh()
            for g, words in groups(b):
                _add_group(tile, shape, words, blocks, g, sums)
            scales = [layout.scale(block)[0] for block in blocks]
            for r, t in tile.cells:
                add((r, t), sums[r, t].get(), scales[t])


def _stripe_groups(
    target: Target, format: Format, stripe: Pointer, prefetcher: Prefetcher, b: Value
) -> Iterator[tuple[int, Words]]:
    shape = Product.for_format(target, format)
    count = prefetches(target, format)
    unpack = _unpacker(target, format, stripe + b * (format.size * stripe_rows(target, format)))
    for g in range(shape.activations.groups):
        yield g, _beside(prefetcher, unpack(g), g, shape, count)


@tile_routine
def packed_tile(
    target: Target,
    stripe: Pointer,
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
    groups = partial(_stripe_groups, target, format, stripe, Prefetcher(target, ahead, step))
    _add_blocks(tile, Product.for_format(target, format), count, groups)


@routine(U32, U8, None, U8, None)
def unpack_panel(
    target: Target, panel: Pointer, stripe: Pointer, count: Value, ahead: Pointer, step: Value, *, format: Format
) -> None:
    shape = Product.for_format(target, format)
    height = stripe_rows(target, format)
    prefetcher = Prefetcher(target, ahead, step)
    for b in loop(count):
        for g, words in _stripe_groups(target, format, stripe, prefetcher, b):
            place = panel + (b * shape.activations.groups + g) * (shape.panel_words * height)
            for i in range(shape.panel_words):
                for r, vector in enumerate(words(i)):
                    place[i * height + r * target.lanes] = vector


@tile_routine
def panel_tile(
    target: Target,
    panel: Pointer,
    count: Value,
    xs: Pointer,
    totals: Pointer,
    ahead: Pointer,
    step: Value,
    *,
    shape: Product,
    tokens: int,
) -> None:
    """For several tokens, the weights are unpacked once, into the cache."""
    vectors = target.integer_tile.vectors
    per_block = shape.activations.groups
    height = vectors * target.lanes
    prefetcher = Prefetcher(target, ahead, step)

    def groups(b: Value) -> Iterator[tuple[Index, Words]]:
        for g in loop(per_block) if per_block > 1 else [0]:
            place = panel.cast(U32) + (b * per_block + g) * (shape.panel_words * height)

            def words(i: int) -> list[Value]:
                return [place.load(i * height + r * target.lanes, target.lanes) for r in range(vectors)]

            yield g, _beside(prefetcher, words, 0, shape, per_block * shape.prefetches(target))

    _add_blocks(_Accumulator(target, vectors, tokens, xs, totals), shape, count, groups)
