"""The loops around the GEMM microkernel: one panel of a weight times any number of tokens.

A microkernel multiplies a panel by as many tokens as fit its register tile, so the tokens are divided evenly among
passes. With one token this is a GEMV. With several passes, the panel is blocked into spans of columns, so that each
span is read from memory and unpacked once, and then stays in the L1 cache. Meanwhile the passes prefetch the next span.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu import microkernels
from puna.backends.cpu.calls import Routine, buffer
from puna.backends.cpu.lowering import CpuLowering
from puna.backends.cpu.packing import ActivationLayout, tile_of
from puna.backends.cpu.target import RegisterTile, Target
from puna.backends.cpu.weight_cache import CachedPanels
from puna.backends.cpu.weights import Weight
from puna.kernels.ir import ADDRESS, F32, U8
from puna.kernels.language import call, local, loop, minimum, select, when, zeros
from puna.kernels.values import Pointer, Value, Var

_AHEAD = 8192  # bytes between the end of the weights being read and those being prefetched
_SPAN_BYTES = 16 << 10  # the size of a span, counting one byte for each weight
_SPAN_TOKENS = 128  # with more tokens a span is the whole panel, since blocking would cost more than it saves

TokenRows = Callable[[Value], tuple[Pointer, Pointer]]  # the activations and the results of the nth token


class _Microkernels(NamedTuple):
    """The variants of one microkernel."""

    routines: Any  # an address for each number of tokens
    prefetches: Any  # how many it issues for every `together` blocks
    together: Any = 1


class _Unpacking(NamedTuple):
    """What is needed to unpack a span once, for all the passes."""

    tokens: Any  # the number from which that pays
    scratch: Any
    unpack: Any
    kernels: _Microkernels


def _routines(to: CpuLowering, tile: Callable[..., Routine], counts: range, **constants: Any) -> NDArray[np.int64]:
    """The addresses of a microkernel's variants. Only those for these numbers of tokens are compiled."""

    def compiled() -> NDArray[np.int64]:
        return np.pad(to.addresses(tile(**constants, tokens=count) for count in counts), (counts.start - 1, 0))

    return to.once((tile, counts, *constants.values()), compiled)


def _unpacking(to: CpuLowering, weight: Weight, tokens: int) -> _Unpacking:
    format = weight.tensor.format
    most = to.target.integer_tile.tokens
    layout = microkernels.BlockLayout.for_format(to.target, format)
    fewest = min(count // -(-count // most) for count in range(tokens, tokens + most))  # tokens in a pass
    routines = _routines(to, microkernels.unpacked_microkernel, range(fewest, most + 1), layout=layout)
    groups = layout.activations.groups
    scratch = buffer(0, weight.blocks * groups * layout.unpacked_words * weight.height)
    prefetches = groups * layout.prefetches(to.target)
    return _Unpacking(tokens, scratch, microkernels.unpack_panel(format=format), _Microkernels(routines, prefetches))


class GemmWeight(NamedTuple):
    """A weight as a kernel's argument."""

    rows: Any
    per_expert: Any  # panels
    blocks: Any
    span: Any  # in blocks
    block_bytes: Any  # in a panel
    input_bytes: Any  # of a token's activations for one block
    direct: _Microkernels
    unpacking: _Unpacking | None
    stored: Any  # every panel or, if the weight stays in its file, scratch for one
    cached: CachedPanels | None  # set if the weight stays in its file

    @classmethod
    def of(cls, to: CpuLowering, weight: Weight) -> "GemmWeight":
        target = to.target
        format = weight.tensor.format
        most = tile_of(target, format.quantized).tokens
        unpacks_from = microkernels.unpack_threshold(target, format)
        tile = microkernels.packed_microkernel if format.quantized else microkernels.float_microkernel
        routines = _routines(to, tile, range(1, min(most + 1, unpacks_from or most + 1)), format=format)
        cached = to.weights.cached(weight)
        return cls(
            rows=weight.rows,
            per_expert=weight.panel_count,
            blocks=weight.blocks,
            span=min(512, _SPAN_BYTES // weight.height) // format.block,
            block_bytes=format.size * weight.height,
            input_bytes=ActivationLayout.for_format(target, format).size if format.quantized else 4,
            direct=_Microkernels(
                routines, microkernels.prefetches(target, format), microkernels.blocks_together(target, format)
            ),
            unpacking=_unpacking(to, weight, unpacks_from) if unpacks_from else None,
            stored=buffer(0, weight.panel_bytes, "u1") if cached else weight.panels,
            cached=cached,
        )


class _Passes:
    """The passes of some tokens over a panel."""

    def __init__(
        self,
        target: Target,
        tile: RegisterTile,
        weight: GemmWeight,
        tokens: Value,
        token_rows: TokenRows,
        column: Value,
    ) -> None:
        self.weight = weight
        self.token_rows = token_rows
        self.column = column
        self.widest = 64 * target.streams
        self.most = tile.tokens
        self.height = tile.vectors * target.lanes
        self.count = (tokens + self.most - 1) // self.most
        self.even = tokens // self.count
        self.extra = tokens % self.count
        self.totals = local(F32, (_SPAN_TOKENS + self.most) * self.height)

    def run(
        self, kernels: _Microkernels, weights: Value, first: Value, blocks: Value, ahead: Pointer, size: Value
    ) -> None:
        """Run each pass over some blocks. Together they prefetch `size` bytes a block, so memory is never idle."""
        weight = self.weight
        height = self.height
        token = Var(0)
        xs = local(ADDRESS, self.most)
        share = (size + self.count - 1) // self.count
        step = minimum(self.widest, (share * kernels.together + kernels.prefetches - 1) // kernels.prefetches)
        for p in loop(self.count):
            tokens = self.even + select(p < self.extra, 1, 0)
            totals = self.totals + select(blocks < weight.blocks, token * height, 0)
            for t in loop(tokens):
                xs[t] = (self.token_rows(token + t)[0].cast(U8) + first * weight.input_bytes).address
            with when(first == 0):
                for row in range(self.most):
                    totals[row * height] = zeros(F32 * height)
            tile = kernels.routines.cast(U8).follow(tokens - 1, U8).address
            call(tile, weights, blocks, xs, totals, ahead + share * blocks * p, step)
            with when(first + blocks == weight.blocks):
                for t in loop(tokens):
                    self._store(self.token_rows(token + t)[1] + self.column, totals + t * height)
            token += tokens

    def _store(self, out: Pointer, totals: Pointer) -> None:
        rows = self.weight.rows - self.column
        with when(rows >= self.height):
            out[0] = totals.load(0, self.height)
        with when(rows < self.height):
            for row in loop(rows):
                out[row] = totals[row]


def multiply_panel(
    target: Target, tile: RegisterTile, weight: GemmWeight, number: Value, tokens: Value, token_rows: TokenRows
) -> None:
    panel = weight.stored[number]
    height = tile.vectors * target.lanes
    unpacking = weight.unpacking
    passes = _Passes(target, tile, weight, tokens, token_rows, number % weight.per_expert * height)
    lead = _AHEAD // target.streams  # several streams already reach further ahead
    if weight.cached:
        panel = weight.cached.fetch(number, weight.per_expert, tokens, panel, height)

    def spans(short: Value) -> Iterator[tuple[Value, Value, Pointer]]:
        span = select(short, weight.span, weight.blocks)
        for first in loop(0, weight.blocks, span):
            yield first, minimum(span, weight.blocks - first), panel + first * weight.block_bytes

    unpacks = tokens >= unpacking.tokens if unpacking else tokens < 0
    with when(~unpacks):
        for first, blocks, start in spans(passes.count == 2):
            # A single pass prefetches just ahead of itself. Several passes divide the next span among them.
            ahead = start + (select(passes.count == 1, 1, blocks) * weight.block_bytes + lead)
            passes.run(weight.direct, start.address, first, blocks, ahead, weight.block_bytes)
    if unpacking:
        # Unpacking does its share of the prefetching, as if it were another pass.
        step = weight.block_bytes // (weight.direct.prefetches * (passes.count + 1))
        early = step * weight.direct.prefetches
        with when(unpacks):
            for first, blocks, start in spans(tokens <= _SPAN_TOKENS):
                ahead = start + (blocks * weight.block_bytes + lead)
                unpacked = unpacking.scratch[0]
                call(unpacking.unpack, unpacked, start, blocks, ahead, step)
                passes.run(
                    unpacking.kernels,
                    unpacked.address,
                    first,
                    blocks,
                    ahead + early * blocks,
                    weight.block_bytes - early,
                )
