"""Multiplying one stripe of a weight by any number of tokens: which tiles to call, on what, and what they prefetch.

Tokens are shared evenly among passes of a register tile. When there are several passes, the stripe is taken a span of
columns at a time, so that each span is read, and unpacked, once and then found in the first-level cache.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu import tiles
from puna.backends.cpu.calls import Routine, buffer
from puna.backends.cpu.lowering import CpuLowering
from puna.backends.cpu.packing import Activations, Source, tile_of
from puna.backends.cpu.target import Target, Tile
from puna.backends.cpu.weights import Weight
from puna.kernels.ir import ADDRESS, F32, U8
from puna.kernels.language import call, local, loop, minimum, select, when, zeros
from puna.kernels.values import Pointer, Value, Var

_AHEAD = 8192  # bytes between the end of the weights being read and those being prefetched
_SPAN_BYTES = 16 << 10  # of a byte or a float for each weight
_SPAN_TOKENS = 128  # with more, a panel holds the whole stripe, since the calls would cost more than the cache saves

Places = Callable[[Value], tuple[Pointer, Pointer]]  # the activations and the results of the nth token


class _Tiles(NamedTuple):
    """One way to multiply weights."""

    routines: Any  # the address of a tile for each number of tokens
    prefetches: Any  # that one issues for `together` blocks
    together: Any = 1


class _Panel(NamedTuple):
    tokens: Any  # from which it is used
    scratch: Any
    unpack: Any
    tiles: _Tiles


def _routines(to: CpuLowering, tile: Callable[..., Routine], counts: range, **fixed: Any) -> NDArray[np.int64]:
    """Only the tiles for these numbers of tokens are compiled."""

    def compiled() -> NDArray[np.int64]:
        return np.pad(to.addresses(tile(**fixed, tokens=count) for count in counts), (counts.start - 1, 0))

    return to.once((tile, counts, *fixed.values()), compiled)


def _panel(to: CpuLowering, weight: Weight, tokens: int) -> _Panel:
    format = weight.tensor.format
    most = to.target.integer_tile.tokens
    shape = tiles.Product.for_format(to.target, format)
    fewest = min(count // -(-count // most) for count in range(tokens, tokens + most))  # that a pass is left with
    routines = _routines(to, tiles.panel_tile, range(fewest, most + 1), shape=shape)
    groups = shape.activations.groups
    scratch = buffer(0, weight.blocks * groups * shape.panel_words * weight.height)
    prefetches = groups * shape.prefetches(to.target)
    return _Panel(tokens, scratch, tiles.unpack_panel(format=format), _Tiles(routines, prefetches))


class Stripes(NamedTuple):
    """A weight as a kernel's argument."""

    rows: Any
    per_expert: Any
    blocks: Any
    span: Any  # in blocks
    block_bytes: Any  # in a stripe
    input_bytes: Any  # of a token's activations for one block
    direct: _Tiles
    panel: _Panel | None
    stored: Any  # every stripe, or scratch for one
    source: Source | None  # if each must be repacked when it is used

    @classmethod
    def of(cls, to: CpuLowering, weight: Weight) -> "Stripes":
        target = to.target
        format = weight.tensor.format
        most = tile_of(target, format.quantized).tokens
        unpacks_from = tiles.panel_tokens(target, format)
        tile = tiles.packed_tile if format.quantized else tiles.float_tile
        routines = _routines(to, tile, range(1, min(most + 1, unpacks_from or most + 1)), format=format)
        in_file = weight.stripes is None
        return cls(
            rows=weight.rows,
            per_expert=weight.stripe_count,
            blocks=weight.blocks,
            span=min(512, _SPAN_BYTES // weight.height) // format.block,
            block_bytes=format.size * weight.height,
            input_bytes=Activations.for_format(target, format).size if format.quantized else 4,
            direct=_Tiles(routines, tiles.prefetches(target, format), tiles.blocks_together(target, format)),
            panel=_panel(to, weight, unpacks_from) if unpacks_from else None,
            stored=buffer(0, weight.stripe_bytes, "u1") if in_file else weight.stripes,
            source=weight.source if in_file else None,
        )


class _Passes:
    """The passes of some tokens over a stripe."""

    def __init__(
        self, target: Target, tile: Tile, weight: Stripes, tokens: Value, places: Places, column: Value
    ) -> None:
        self.weight = weight
        self.places = places
        self.column = column
        self.widest = 64 * target.streams
        self.most = tile.tokens
        self.height = tile.vectors * target.lanes
        self.count = (tokens + self.most - 1) // self.most
        self.even = tokens // self.count
        self.extra = tokens % self.count
        self.totals = local(F32, (_SPAN_TOKENS + self.most) * self.height)

    def run(self, way: _Tiles, weights: Value, first: Value, blocks: Value, ahead: Pointer, size: Value) -> None:
        """Over some blocks. Between them, the passes prefetch `size` bytes for each, so that memory is never idle."""
        weight = self.weight
        height = self.height
        token = Var(0)
        xs = local(ADDRESS, self.most)
        share = (size + self.count - 1) // self.count
        step = minimum(self.widest, (share * way.together + way.prefetches - 1) // way.prefetches)
        for p in loop(self.count):
            tokens = self.even + select(p < self.extra, 1, 0)
            totals = self.totals + select(blocks < weight.blocks, token * height, 0)
            for t in loop(tokens):
                xs[t] = (self.places(token + t)[0].cast(U8) + first * weight.input_bytes).address
            with when(first == 0):
                for row in range(self.most):
                    totals[row * height] = zeros(F32 * height)
            tile = way.routines.cast(U8).follow(tokens - 1, U8).address
            call(tile, weights, blocks, xs, totals, ahead + share * blocks * p, step)
            with when(first + blocks == weight.blocks):
                for t in loop(tokens):
                    self._deliver(self.places(token + t)[1] + self.column, totals + t * height)
            token += tokens

    def _deliver(self, out: Pointer, totals: Pointer) -> None:
        rows = self.weight.rows - self.column
        with when(rows >= self.height):
            out[0] = totals.load(0, self.height)
        with when(rows < self.height):
            for row in loop(rows):
                out[row] = totals[row]


def multiply(target: Target, tile: Tile, weight: Stripes, number: Value, tokens: Value, places: Places) -> None:
    stripe = weight.stored[number]
    height = tile.vectors * target.lanes
    panel = weight.panel
    passes = _Passes(target, tile, weight, tokens, places, number % weight.per_expert * height)
    lead = _AHEAD // target.streams  # several reach further by themselves
    if weight.source:
        weight.source.pack_into(stripe, number, height)

    def spans(short: Value) -> Iterator[tuple[Value, Value, Pointer]]:
        span = select(short, weight.span, weight.blocks)
        for first in loop(0, weight.blocks, span):
            yield first, minimum(span, weight.blocks - first), stripe + first * weight.block_bytes

    unpacks = tokens >= panel.tokens if panel else tokens < 0
    with when(~unpacks):
        for first, blocks, start in spans(passes.count == 2):
            # One pass prefetches just ahead of itself, and several share out what comes after them.
            ahead = start + (select(passes.count == 1, 1, blocks) * weight.block_bytes + lead)
            passes.run(weight.direct, start.address, first, blocks, ahead, weight.block_bytes)
    if panel:
        # Unpacking does its share of the prefetching, as if it were another pass.
        step = weight.block_bytes // (weight.direct.prefetches * (passes.count + 1))
        early = step * weight.direct.prefetches
        with when(unpacks):
            for first, blocks, start in spans(tokens <= _SPAN_TOKENS):
                ahead = start + (blocks * weight.block_bytes + lead)
                unpacked = panel.scratch[0]
                call(panel.unpack, unpacked, start, blocks, ahead, step)
                passes.run(
                    panel.tiles, unpacked.address, first, blocks, ahead + early * blocks, weight.block_bytes - early
                )
