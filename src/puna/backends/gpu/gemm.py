"""GEMM on a GPU, for steps of many tokens.

A workgroup computes one tile of the result. For each stretch of the inner dimension it dequantizes a tile of weights
into shared memory and copies a tile of activations there, and then each thread accumulates its part in registers. The
inner product uses MMA on float16 where there are tensor cores, and float32 FMA elsewhere.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from puna.backends.gpu.activations import Form
from puna.backends.gpu.packing import PANEL, SUBBLOCK, Chunk
from puna.backends.gpu.workgroup import Workgroup
from puna.kernels.ir import F32, U32
from puna.kernels.language import fma, loop, minimum, zeros
from puna.kernels.threads import QUAD, WARP, Words, barrier, mma, shared, two_halves
from puna.kernels.values import Index, Value, Var

Results = Iterator[tuple[Value, Value, Value]]  # a thread's (token, row, sum), counted within the tile


class TileShape(NamedTuple):
    form: Form
    threads: int
    rows: int
    tokens: int
    subblocks: int  # of the inner dimension, between two barriers


class _SharedTile:
    """A tile in shared memory, as [subblock, row, quad]. Quads are swizzled to avoid bank conflicts."""

    def __init__(self, subblocks: int, rows: int, quads: int) -> None:
        self._words = shared(U32, subblocks * rows * quads * QUAD)
        self._rows = rows
        self._quads = quads

    def at(self, subblock: Index, row: Value, quad: Index) -> Words:
        swizzled = row // (8 // self._quads) % self._quads ^ quad
        return self._words + ((row + subblock * self._rows) * self._quads + swizzled) * QUAD

    def quads(self, subblock: Value, row: Value, quad: Value, offsets: range) -> Iterator[list[Value]]:
        """One quad of each of several rows. The offsets are multiples of eight, so all have the same swizzle."""
        start = self.at(subblock, row, quad)
        return (start.quad(offset * self._quads * QUAD) for offset in offsets)


class _Tile(ABC):
    quads: int  # in a subblock

    def __init__(self, workgroup: Workgroup, shape: TileShape) -> None:
        self.workgroup = workgroup
        self.shape = shape
        self.weights, self.tokens = (
            _SharedTile(shape.subblocks, rows, self.quads) for rows in (shape.rows, shape.tokens)
        )

    @abstractmethod
    def decode(self, chunk: Chunk, expert: Index, row: Value, subblock: Value) -> list[Value]: ...

    @abstractmethod
    def multiply(self, subblock: Value) -> None: ...

    @abstractmethod
    def results(self) -> Results: ...


class _FloatTile(_Tile):
    """Each thread has the sums of every 16th row for every 8th token."""

    quads = SUBBLOCK // QUAD

    def __init__(self, workgroup: Workgroup, shape: TileShape) -> None:
        super().__init__(workgroup, shape)
        self._row = workgroup.thread % 16
        self._rows = range(0, shape.rows, 16)
        self._token = workgroup.thread // 16
        self._tokens = range(0, shape.tokens, shape.threads // 16)
        self._sums = [[Var(zeros(F32)) for _ in self._rows] for _ in self._tokens]

    def decode(self, chunk: Chunk, expert: Index, row: Value, subblock: Value) -> list[Value]:
        return [weight.view(U32) for weight in chunk.decode(expert, row, subblock)]

    def multiply(self, subblock: Value) -> None:
        for quad in loop(self.quads):
            weights = list(self.weights.quads(subblock, self._row, quad, self._rows))
            for numbers, sums in zip(self.tokens.quads(subblock, self._token, quad, self._tokens), self._sums):
                for (total, four), i in product(zip(sums, weights), range(QUAD)):
                    total.set(fma(four[i].view(F32), numbers[i].view(F32), total))

    def results(self) -> Results:
        for token, sums in zip(self._tokens, self._sums):
            yield from ((self._token + token, self._row + row, total) for row, total in zip(self._rows, sums))


class _MmaTile(_Tile):
    """Warps split the rows four ways, and each quad that a thread loads feeds two MMAs.

    That permutes the elements of a subblock, but in the same way for weights and activations.
    """

    quads = SUBBLOCK // 2 // QUAD

    def __init__(self, workgroup: Workgroup, shape: TileShape) -> None:
        super().__init__(workgroup, shape)
        warp = workgroup.thread // WARP
        self._line = workgroup.thread % WARP // 4
        self._quad = workgroup.thread % 4
        rows = shape.rows // 4
        tokens = shape.tokens * 4 * WARP // shape.threads
        self._row = warp % 4 * rows + self._line
        self._rows = range(0, rows, 8)
        self._token = warp // 4 * tokens
        self._tokens = range(0, tokens, 8)
        self._sums = [[[Var(zeros(F32)) for _ in range(4)] for _ in self._rows[::2]] for _ in self._tokens]

    def decode(self, chunk: Chunk, expert: Index, row: Value, subblock: Value) -> list[Value]:
        weights = chunk.decode(expert, row, subblock, by_bits=True)
        return list(map(two_halves, weights[::2], weights[1::2]))

    def multiply(self, subblock: Value) -> None:
        weights = list(self.weights.quads(subblock, self._row, self._quad, self._rows))
        tokens = self.tokens.quads(subblock, self._token + self._line, self._quad, self._tokens)
        for numbers, cells in zip(tokens, self._sums):
            for i, (upper, lower, sums) in product((0, 2), zip(weights[::2], weights[1::2], cells)):
                a = upper[i], lower[i], upper[i + 1], lower[i + 1]
                for total, value in zip(sums, mma(a, numbers[i : i + 2], sums)):
                    total.set(value)

    def results(self) -> Results:
        for first, cells in zip(self._tokens, self._sums):
            for (row, sums), i in product(zip(self._rows[::2], cells), range(4)):
                yield self._token + first + 2 * self._quad + i % 2, self._row + row + i // 2 * 8, sums[i]


def gemm(
    workgroup: Workgroup,
    shape: TileShape,
    chunk: Chunk,
    expert: Index,
    first_row: Value,
    inputs: Callable[[Value], Words],
) -> Results:
    """`inputs` gives the activations of the tile's nth token. Rows and subblocks past the end repeat the last."""
    tile = (_MmaTile if shape.form == "halves" else _FloatTile)(workgroup, shape)
    subblocks = -(-chunk.packing.depth // SUBBLOCK)
    quads = tile.quads
    copiers = shape.threads // shape.tokens  # threads that copy one token's activations
    token = workgroup.thread // copiers
    copier = workgroup.thread % copiers
    numbers = inputs(token)
    for first in loop(0, subblocks, shape.subblocks):
        for at in workgroup.strided(shape.rows * shape.subblocks):
            subblock = at // shape.rows
            row = at % shape.rows
            place = minimum(first_row + row, chunk.panels * PANEL - 1), minimum(first + subblock, subblocks - 1)
            words = tile.decode(chunk, expert, *place)
            for quad in range(quads):
                tile.weights.at(subblock, row, quad).put(0, words[quad * QUAD : (quad + 1) * QUAD])
        for number in range(0, shape.subblocks * quads, copiers):
            own = copier + number
            tile.tokens.at(own // quads, token, own % quads).put(0, numbers.quad((first * quads + own) * QUAD))
        barrier()
        for subblock in loop(shape.subblocks):
            tile.multiply(subblock)
        barrier()
    return tile.results()
