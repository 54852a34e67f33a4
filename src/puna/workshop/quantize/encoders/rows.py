"""The kernel that encodes rows: it transposes them into vector lanes, searches each block, and packs its fields."""

from functools import reduce
from operator import or_

from puna.backends.cpu.calls import routine
from puna.backends.cpu.packing import PackedBlock
from puna.backends.cpu.target import Target
from puna.kernels.ir import F32, I32, U8, U32
from puna.kernels.language import (
    any_lane,
    gather,
    interleave,
    loop,
    maximum,
    minimum,
    pad,
    prefetch,
    return_if,
    table,
    total,
    vectors,
    zeros,
)
from puna.kernels.values import Pointer, Value, Var
from puna.quant.format import Format, byte
from puna.quant.inverse import Inverse, inverse
from puna.workshop.quantize.encoders.lanes import LaneArray
from puna.workshop.quantize.encoders.least_squares import WeightGroup
from puna.workshop.quantize.encoders.methods import METHODS
from puna.workshop.quantize.encoders.searches import Symbols

_LARGEST_BITS = 0x477FE000  # of the largest float16, as a float32
_AHEAD = 256  # bytes of each row


@routine(U8, U8, F32, None, None, F32, U8)
def encode_rows(
    target: Target,
    out: Pointer,
    values: Pointer,
    importance: Pointer,
    count: Value,
    blocks: Value,
    factor: Pointer,
    done: Pointer,
    *,
    source: Format,
    format: Format,
    guessed_importance: bool,
) -> None:
    """Encode `count` rows of floats, each times `factor`. `done` is not set if a weight is beyond float16's range."""
    lanes = target.lanes
    method = METHODS[format.name]
    layout = inverse(format)
    weights = LaneArray.local(F32, format.block, lanes)
    codebook = method.codebook(layout)
    search = method.quick if guessed_importance and method.quick else method.search
    # With an offset, both ends of the range are kept anyway.
    magnitude_weighted = guessed_importance and method.weights_by_magnitude and not format.offsets
    symbols = {kind: LaneArray.local(U32, length, lanes) for kind, length in layout.counts.items()}
    for first in loop(0, count, lanes):
        for b in loop(blocks):
            # Past the last row, lanes repeat it.
            places = [minimum(first + lane, count - 1) * blocks + b for lane in range(lanes)]
            block = WeightGroup(target, codebook, weights, importance + b * format.block, format.block, format.offsets)
            _load(block, source, [values + place * (format.block * source.size) for place in places], factor[0])
            search(block.magnitude_weighted() if magnitude_weighted else block, layout, symbols)
            packed = _packed(layout, symbols, lanes)
            for lane in loop(lanes):
                _store(out + (minimum(first + lane, count - 1) * blocks + b) * format.size, packed, lane, format.size)
    done[0] = 1


@routine(F32, U8, None)
def square_rows(target: Target, out: Pointer, values: Pointer, count: Value, *, source: Format, width: int) -> None:
    """The sum of the squares of each row of floats."""
    for row in loop(count):
        squares = Var(zeros(F32 * target.lanes))
        for at, lanes in vectors(width, target.lanes):
            x = _floats(target, source, values + (row * width + at) * source.size, lanes)
            squares += pad(x * x, target.lanes)
        out[row] = total(squares.get())


def _floats(target: Target, source: Format, start: Pointer, count: int) -> Value:
    return source.describe(PackedBlock(target, source, start, 1, 0, count), 0).codes[0]


def _load(block: WeightGroup, source: Format, rows: list[Pointer], factor: Value) -> None:
    target = block.target
    lanes = block.target.lanes
    largest = Var(zeros(I32 * lanes))  # as integers, magnitudes order the same way, and a NaN is the largest
    for at in loop(0, block.size, lanes):
        square = []
        for row in rows:
            prefetch(row + at * source.size + _AHEAD)
            square.append(_floats(target, source, row + at * source.size, lanes))
        for i, column in enumerate(_transposed(square)):
            block.weights[at + i] = column * factor
        largest.set(maximum(reduce(maximum, [abs(x).view(I32) for x in square]), largest))
    return_if(any_lane(largest > _LARGEST_BITS))


def _transposed(square: list[Value]) -> list[Value]:
    size = len(square)
    for _ in range(size.bit_length() - 1):
        pairs = [interleave(a, b) for a, b in zip(square, square[size // 2 :])]
        square = [pair.pick(range(start, start + size)) for pair in pairs for start in (0, size)]
    return square


def _packed(layout: Inverse, symbols: Symbols, lanes: int) -> LaneArray:
    """The block's bytes, four to a word."""
    words = layout.words()
    packed = LaneArray.local(U32, len(words), lanes)
    for i, (moves, flipped) in enumerate(words):
        moved = [_shifted(symbols[kind][number], shift) & mask for (kind, number), shift, mask in moves]
        packed[i] = reduce(or_, moved, zeros(U32 * lanes)) ^ flipped
    for place, (weights, stored) in layout.digits().items():
        number = zeros(U32 * lanes)
        for weight in reversed(weights):
            number = number * (layout.format.max_code + 1) + byte(symbols["codes"][weight // 4], weight % 4)
        packed[place // 4] |= gather(table(stored), number.view(I32)).to(U32) << place % 4 * 8
    return packed


def _shifted(word: Value, left: int) -> Value:
    return word << left if left >= 0 else word >> -left


def _store(out: Pointer, packed: LaneArray, lane: Value, size: int) -> None:
    words = packed.start + lane
    for i in range(size // 4):
        out.cast(U32)[i] = words[i * packed.lanes]
    for place in range(size // 4 * 4, size):
        out[place] = byte(words[place // 4 * packed.lanes], place % 4).to(U8)
