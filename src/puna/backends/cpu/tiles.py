"""The register tiles of a matrix product: one stripe of weights times a few tokens.

Every path adds a row's products in the same order, whatever the number of tokens, so all give the same bits.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

from puna.backends.cpu.calls import routine
from puna.backends.cpu.dots import Cell, Operands
from puna.backends.cpu.lookups import Lookups
from puna.backends.cpu.packing import Activations, PackedBlock, stripe_rows
from puna.backends.cpu.target import Target
from puna.kernels.form import ADDRESS, F32, I8, I32, U8, U32, Deferred
from puna.kernels.language import fma, loop, pin, prefetch, zeros
from puna.kernels.values import Index, Pointer, Value, Var
from puna.quant.format import Format, Group

# (weights, blocks, each token's activations, each token's results, where to prefetch, bytes between prefetches)
tile_routine = routine(U8, None, ADDRESS, ADDRESS, U8, None)


def prefetches(target: Target, format: Format) -> int:
    """How many a tile issues for each block."""
    return -(-format.size * stripe_rows(target, format) // 64)


def panel_passes(target: Target, format: Format) -> int:
    """From how many passes over a stripe it pays to unpack it first."""
    if format.size > format.block:
        return 2**31  # it has a byte for each weight already
    if format.block < 256:
        return target.lanes  # these take little more than a mask, which wide registers hide
    return 2 if 8 * format.size < 3.5 * format.block else 3


class _Accumulator:
    """The sums of a register tile, and the prefetching that goes on beside them."""

    def __init__(self, target: Target, vectors: int, tokens: int, inputs: Pointer, ahead: Pointer, step: Value) -> None:
        self.target, self.ahead, self.step, self.fetched = target, ahead, step, Var(0)
        self.cells = list(product(range(vectors), range(tokens)))
        self.inputs = [inputs.follow(t, U8) for t in range(tokens)]
        self.totals = self.fresh()

    def fresh(self) -> dict[Cell, Var]:
        return {cell: Var(zeros(F32 * self.target.lanes)) for cell in self.cells}

    def prefetch(self, lines: range, of: int) -> None:
        """Some of a few consecutive lines. After the last it moves on, by less than a line each if `step` says so."""
        for line in lines:
            prefetch(self.ahead + self.fetched + 64 * line)
        if lines and lines.stop == of:
            self.fetched += self.step * of

    def store(self, outputs: Pointer) -> None:
        for (r, t), total in self.totals.items():
            outputs.follow(t, F32)[r * self.target.lanes] = total


@tile_routine
def float_tile(
    target: Target,
    stripe: Pointer,
    depth: Value,
    xs: Pointer,
    outs: Pointer,
    ahead: Pointer,
    step: Value,
    *,
    format: Format,
    tokens: int,
) -> None:
    height, vectors = stripe_rows(target, format), target.float_tile.vectors
    tile = _Accumulator(target, vectors, tokens, xs, ahead, step)
    lines = prefetches(target, format)
    for k in loop(depth):
        tile.prefetch(range(lines), lines)
        at = stripe + k * (format.size * height)
        blocks = [PackedBlock(target, format, at, height, r * target.lanes, target.lanes) for r in range(vectors)]
        weights = [format.describe(block, 0).codes[0] for block in blocks]
        for t, inputs in enumerate(tile.inputs):
            x = inputs.cast(F32)[k].repeat(target.lanes)
            for r, vector in enumerate(weights):
                tile.totals[r, t].set(fma(vector, x, tile.totals[r, t]))
    tile.store(outs)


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

    @property
    def prefetches(self) -> int:
        """How many a panel's tile issues for each group: enough for a few passes to cover the next stripe."""
        return self.steps // 2

    @property
    def panel_words(self) -> int:
        """A panel is a stripe unpacked. Each group of each row has its codes, its scale and any offset."""
        return self.steps + 1 + self.activations.offsets


# For a group, the function that gives one word of it for each vector: its codes, then its scale, then its offset.
Words = Callable[[int], list[Value]]


def _unpacker(target: Target, format: Format, at: Pointer) -> Callable[[int], Words]:
    height, deferred, lookups = stripe_rows(target, format), Deferred(), Lookups(target)

    def words_of(group: Group) -> list[Value]:
        zero = format.zero if target.dot.signed(format.top) else 0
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
    layout, lanes = shape.activations, tile.target.lanes
    starts = [layout.word(block, g)[0].repeat(lanes) if layout.zero else zeros(I32 * lanes) for block in blocks]
    operands = Operands(lanes, shape.steps, shape.top, words, [layout.codes(block, g).cast(U32) for block in blocks])
    dots = tile.target.dot.add(operands, {(r, t): starts[t] for r, t in tile.cells})
    scales = [pin(word.view(F32)) for word in words(shape.steps)]
    for r, t in tile.cells:
        sums[r, t].set(pin(fma(dots[r, t].to(F32), scales[r], sums[r, t])))
    if layout.offsets:
        offsets = [pin(word.view(F32)) for word in words(shape.steps + 1)]
        for t, block in enumerate(blocks):
            weight = layout.word(block, g)[0]
            for r, offset in enumerate(offsets):
                sums[r, t].set(pin(fma(offset, weight, sums[r, t])))


def _add_block(tile: _Accumulator, layout: Activations, blocks: list[Pointer], sums: dict[Cell, Var]) -> None:
    scales = [layout.scale(block)[0] for block in blocks]
    for r, t in tile.cells:
        tile.totals[r, t].set(fma(sums[r, t], scales[t], tile.totals[r, t]))


@tile_routine
def packed_tile(
    target: Target,
    stripe: Pointer,
    count: Value,
    xs: Pointer,
    outs: Pointer,
    ahead: Pointer,
    step: Value,
    *,
    format: Format,
    tokens: int,
) -> None:
    """Unpacks the weights in registers as they stream by."""
    shape, lines = Product.for_format(target, format), prefetches(target, format)
    layout = shape.activations
    tile = _Accumulator(target, target.integer_tile.vectors, tokens, xs, ahead, step)
    for b in loop(count):
        unpack = _unpacker(target, format, stripe + b * (format.size * stripe_rows(target, format)))
        blocks, sums = [inputs + b * layout.size for inputs in tile.inputs], tile.fresh()
        for g in range(layout.groups):
            words, share = unpack(g), (g + 1) * lines // layout.groups - g * lines // layout.groups

            def fetching(i: int) -> list[Value]:
                if i < shape.steps:  # evenly, since a burst would fill the queue of misses
                    tile.prefetch(range(i * share // shape.steps, (i + 1) * share // shape.steps), share)
                return words(i)

            _add_group(tile, shape, fetching, blocks, g, sums)
        _add_block(tile, layout, blocks, sums)
    tile.store(outs)


@routine(U32, U8, None)
def unpack_panel(target: Target, panel: Pointer, stripe: Pointer, count: Value, *, format: Format) -> None:
    shape, height = Product.for_format(target, format), stripe_rows(target, format)
    groups = shape.activations.groups
    for b in loop(count):
        unpack = _unpacker(target, format, stripe + b * (format.size * height))
        for g in range(groups):
            words, place = unpack(g), panel + (b * groups + g) * (shape.panel_words * height)
            for i in range(shape.panel_words):
                for r, vector in enumerate(words(i)):
                    place[i * height + r * target.lanes] = vector


@tile_routine
def panel_tile(
    target: Target,
    panel: Pointer,
    count: Value,
    xs: Pointer,
    outs: Pointer,
    ahead: Pointer,
    step: Value,
    *,
    shape: Product,
    tokens: int,
) -> None:
    """For many tokens, the weights are unpacked once, into the cache."""
    layout, vectors = shape.activations, target.integer_tile.vectors
    tile, height = _Accumulator(target, vectors, tokens, xs, ahead, step), vectors * target.lanes
    for b in loop(count):
        blocks, sums = [inputs + b * layout.size for inputs in tile.inputs], tile.fresh()
        for g in loop(layout.groups) if layout.groups > 1 else [0]:
            place = panel.cast(U32) + (b * layout.groups + g) * (shape.panel_words * height)

            def words(i: int) -> list[Value]:
                return [place.load(i * height + r * target.lanes, target.lanes) for r in range(vectors)]

            tile.prefetch(range(shape.prefetches), shape.prefetches)
            _add_group(tile, shape, words, blocks, g, sums)
        _add_block(tile, layout, blocks, sums)
    tile.store(outs)
