"""The product for many rows: a team decodes a tile of weights into shared memory, and multiplies a tile of tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from puna.backends.gpu.activations import Form
from puna.backends.gpu.packing import RUN, STRIPE, Chunk
from puna.backends.gpu.team import Team
from puna.kernels.ir import F32, U32
from puna.kernels.language import fma, loop, minimum, zeros
from puna.kernels.threads import QUAD, WARP, Words, barrier, multiply_tiles, shared, two_halves
from puna.kernels.values import Index, Value, Var

Results = Iterator[tuple[Value, Value, Value]]  # a thread's sums, each after its token and its row in the tile


class Shape(NamedTuple):
    form: Form
    threads: int
    rows: int
    tokens: int
    runs: int  # of each row, between two barriers


class _Panel:
    """Lines of a tile in shared memory, as [run, line, quad]. Quads are permuted so that threads spread over banks."""

    def __init__(self, runs: int, lines: int, quads: int) -> None:
        self._words = shared(U32, runs * lines * quads * QUAD)
        self._lines = lines
        self._quads = quads

    def at(self, run: Index, line: Value, quad: Index) -> Words:
        moved = line // (8 // self._quads) % self._quads ^ quad
        return self._words + ((line + run * self._lines) * self._quads + moved) * QUAD

    def quads(self, run: Value, line: Value, quad: Value, downs: range) -> Iterator[list[Value]]:
        """Of lines that are multiples of eight further down. These are permuted alike, so one address serves all."""
        start = self.at(run, line, quad)
        return (start.quad(down * self._quads * QUAD) for down in downs)


class _Tile(ABC):
    quads: int  # in a run

    def __init__(self, team: Team, shape: Shape) -> None:
        self.team = team
        self.shape = shape
        self.weights, self.tokens = (_Panel(shape.runs, lines, self.quads) for lines in (shape.rows, shape.tokens))

    @abstractmethod
    def decode(self, chunk: Chunk, expert: Index, row: Value, run: Value) -> list[Value]: ...

    @abstractmethod
    def multiply(self, run: Value) -> None: ...

    @abstractmethod
    def results(self) -> Results: ...


class _FloatTile(_Tile):
    """Each thread has the sums of every 16th row for every 8th token."""

    quads = RUN // QUAD

    def __init__(self, team: Team, shape: Shape) -> None:
        super().__init__(team, shape)
        self._row = team.thread % 16
        self._rows = range(0, shape.rows, 16)
        self._token = team.thread // 16
        self._tokens = range(0, shape.tokens, shape.threads // 16)
        self._sums = [[Var(zeros(F32)) for _ in self._rows] for _ in self._tokens]

    def decode(self, chunk: Chunk, expert: Index, row: Value, run: Value) -> list[Value]:
        return [weight.view(U32) for weight in chunk.decode(expert, row, run)]

    def multiply(self, run: Value) -> None:
        for quad in loop(self.quads):
            weights = list(self.weights.quads(run, self._row, quad, self._rows))
            for numbers, sums in zip(self.tokens.quads(run, self._token, quad, self._tokens), self._sums):
                for (total, four), i in product(zip(sums, weights), range(QUAD)):
                    total.set(fma(four[i].view(F32), numbers[i].view(F32), total))

    def results(self) -> Results:
        for token, sums in zip(self._tokens, self._sums):
            yield from ((self._token + token, self._row + row, total) for row, total in zip(self._rows, sums))


class _TensorTile(_Tile):
    """Warps split the rows four ways. A thread's quad of a line serves two products.

    That takes the numbers of a run out of order, but in the same way for weights and tokens.
    """

    quads = RUN // 2 // QUAD

    def __init__(self, team: Team, shape: Shape) -> None:
        super().__init__(team, shape)
        warp = team.thread // WARP
        self._line = team.thread % WARP // 4
        self._quad = team.thread % 4
        rows = shape.rows // 4
        tokens = shape.tokens * 4 * WARP // shape.threads
        self._row = warp % 4 * rows + self._line
        self._rows = range(0, rows, 8)
        self._token = warp // 4 * tokens
        self._tokens = range(0, tokens, 8)
        self._sums = [[[Var(zeros(F32)) for _ in range(4)] for _ in self._rows[::2]] for _ in self._tokens]

    def decode(self, chunk: Chunk, expert: Index, row: Value, run: Value) -> list[Value]:
        weights = chunk.decode(expert, row, run, by_bits=True)
        return list(map(two_halves, weights[::2], weights[1::2]))

    def multiply(self, run: Value) -> None:
        weights = list(self.weights.quads(run, self._row, self._quad, self._rows))
        tokens = self.tokens.quads(run, self._token + self._line, self._quad, self._tokens)
        for numbers, cells in zip(tokens, self._sums):
            for i, (upper, lower, sums) in product((0, 2), zip(weights[::2], weights[1::2], cells)):
                a = upper[i], lower[i], upper[i + 1], lower[i + 1]
                for total, value in zip(sums, multiply_tiles(a, numbers[i : i + 2], sums)):
                    total.set(value)

    def results(self) -> Results:
        for first, cells in zip(self._tokens, self._sums):
            for (row, sums), i in product(zip(self._rows[::2], cells), range(4)):
                yield self._token + first + 2 * self._quad + i % 2, self._row + row + i // 2 * 8, sums[i]


def tile_product(
    team: Team, shape: Shape, chunk: Chunk, expert: Index, first_row: Value, inputs: Callable[[Value], Words]
) -> Results:
    """`inputs` gives the activations of the tile's nth token. Rows and runs past the end repeat the last."""
    tile = (_TensorTile if shape.form == "halves" else _FloatTile)(team, shape)
    runs = -(-chunk.packing.depth // RUN)
    quads = tile.quads
    hands = shape.threads // shape.tokens  # that copy each token's activations
    token = team.thread // hands
    hand = team.thread % hands
    numbers = inputs(token)
    for first in loop(0, runs, shape.runs):
        for at in team.strided(shape.rows * shape.runs):
            run = at // shape.rows
            row = at % shape.rows
            place = minimum(first_row + row, chunk.stripes * STRIPE - 1), minimum(first + run, runs - 1)
            words = tile.decode(chunk, expert, *place)
            for quad in range(quads):
                tile.weights.at(run, row, quad).put(0, words[quad * QUAD : (quad + 1) * QUAD])
        for number in range(0, shape.runs * quads, hands):
            own = hand + number
            tile.tokens.at(own // quads, token, own % quads).put(0, numbers.quad((first * quads + own) * QUAD))
        barrier()
        for run in loop(shape.runs):
            tile.multiply(run)
        barrier()
    return tile.results()
