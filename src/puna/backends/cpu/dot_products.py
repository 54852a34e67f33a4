"""Integer dot products, the one place where instruction sets really differ.

A vector of weights holds four codes of one row in each 32-bit lane. A step multiplies it by the same four codes of a
token's activations and adds the products into the lane. Every method gives the exact sum, so all agree to the bit.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Protocol

from puna.kernels.ir import I8, I16, I32, I64, Type
from puna.kernels.language import intrinsic, join, pin, zeros
from puna.kernels.values import Pointer, Value, constant

Cell = tuple[int, int]  # a vector of rows, and a token
Step = Callable[..., Value]  # (sum, weights, each part of the activations) to the new sum


@dataclass(frozen=True)
class Operands:
    """One group of a register tile."""

    lanes: int
    steps: int
    max_code: int  # the largest unsigned code
    weights: Callable[[int], list[Value]]  # the vectors of a step
    activations: Sequence[Pointer]  # each token's words

    def accumulate(
        self, steps: Iterable[int], step: Step, sums: dict[Cell, Value], parts: int = 1
    ) -> dict[Cell, Value]:
        """Run some steps for every cell of the register tile."""
        for i in steps:
            vectors = [pin(vector) for vector in self.weights(i)]
            for t, words in enumerate(self.activations):
                x = [pin(words[part * self.steps + i].repeat(self.lanes)) for part in range(parts)]
                for r, vector in enumerate(vectors):
                    sums[r, t] = pin(step(sums[r, t], vector, *x))
        return sums


class Dot(Protocol):
    @property
    def signed(self) -> bool:
        """Whether weights have their zero point subtracted first. If not, the sums get a correction for it."""

    @property
    def accumulates(self) -> bool:
        """Whether its products go straight into the sums. If not, sums that do not start at zero waste registers."""
        return True

    def splits(self, max_code: int) -> bool:
        """Whether it takes activations as magnitudes and masks."""
        return False

    def add(self, operands: Operands, sums: dict[Cell, Value]) -> dict[Cell, Value]: ...


@dataclass(frozen=True)
class Stepwise(Dot):
    """One instruction, or a few, does a whole step."""

    step: Step
    signed: bool = False

    def add(self, operands: Operands, sums: dict[Cell, Value]) -> dict[Cell, Value]:
        return operands.accumulate(range(operands.steps), self.step, sums)


def _instruction(name: str, result: Type, *operands: Value) -> Value:
    return Value(intrinsic(name, result * (operands[0].type.size // result.size), *operands))


def vnni(total: Value, w: Value, x: Value) -> Value:
    return _instruction(f"x86.avx512.vpdpbusd.{8 * w.type.size}", I32, total, w.view(I8), x.view(I8))


def sdot(total: Value, w: Value, x: Value) -> Value:
    return _instruction("aarch64.neon.sdot.v4i32.v16i8", I32, total, w.view(I8), x.view(I8))


def portable(total: Value, w: Value, x: Value) -> Value:
    w = w.view(I16)
    x = x.view(I16)
    pairs = ((w << 8 >> 8) * (x << 8 >> 8) + (w >> 8) * (x >> 8)).view(I32)  # 2 * 128 * 127 fits
    return total + (pairs << 16 >> 16) + (pairs >> 16)


class Maddubs(Dot):
    """On x86 without VNNI, vpmaddubsw sums pairs of products in 16 bits. They are widened before they can overflow."""

    signed = accumulates = False

    def splits(self, max_code: int) -> bool:
        return self._safe_steps(max_code) == 0

    def add(self, operands: Operands, sums: dict[Cell, Value]) -> dict[Cell, Value]:
        safe = self._safe_steps(operands.max_code)
        if safe == 0:
            return operands.accumulate(range(operands.steps), self._split_step, sums, parts=2)
        if safe <= 2:
            return self._add_singly(operands, sums, safe)
        for first in range(0, operands.steps, safe):
            steps = range(first, min(first + safe, operands.steps))
            short = dict.fromkeys(sums, zeros(I16 * (2 * operands.lanes)))
            short = operands.accumulate(steps, lambda s, w, x: s + self._pairs(w, x), short)
            sums = {cell: total + self._widen(short[cell]) for cell, total in sums.items()}
        return sums

    def _add_singly(self, operands: Operands, sums: dict[Cell, Value], safe: int) -> dict[Cell, Value]:
        """Finish each 16-bit sum before the next begins, since the registers cannot hold both widths of sum."""
        for first in range(0, operands.steps, safe):
            steps = range(first, first + safe)
            rows = list(zip(*([pin(vector) for vector in operands.weights(i)] for i in steps)))
            for t, words in enumerate(operands.activations):
                x = [pin(words[i].repeat(operands.lanes)) for i in steps]
                for r, vectors in enumerate(rows):
                    sums[r, t] = pin(sums[r, t] + self._widen(reduce(add, map(self._pairs, vectors, x))))
        return sums

    def _safe_steps(self, max_code: int) -> int:
        return (2**15 - 1) // (2 * max_code * 127)

    def _pairs(self, w: Value, x: Value) -> Value:
        name = {32: "x86.avx2.pmadd.ub.sw", 64: "x86.avx512.pmaddubs.w.512"}[w.type.size]
        return _instruction(name, I16, w.view(I8), x.view(I8))

    def _split_step(self, total: Value, w: Value, magnitudes: Value, masks: Value) -> Value:
        """Pairs of whole bytes would overflow, so the activations' signs move to the weights.

        A mask takes 128 from a weight and, for a negative activation, complements it. That is one short of negating,
        which the sums' start makes up for, and unlike negating it leaves the multipliers free.
        """
        return total + self._widen(self._pairs(magnitudes, w ^ masks))

    def _widen(self, pairs: Value) -> Value:
        name = {32: "x86.avx2.pmadd.wd", 64: "x86.avx512.pmaddw.d.512"}[pairs.type.size]
        return _instruction(name, I32, pairs, constant(pairs.type, 1))


class Smmla(Dot):
    """Arm's smmla does two steps of two rows for two tokens at once."""

    signed = True

    def add(self, operands: Operands, sums: dict[Cell, Value]) -> dict[Cell, Value]:
        tokens = len(operands.activations)
        if tokens == 1:
            return operands.accumulate(range(operands.steps), sdot, sums)
        corners: dict[tuple[int, int, int], Value] = {}
        for i in range(0, operands.steps, 2):
            both = [join(a, b) for a, b in zip(operands.weights(i), operands.weights(i + 1))]
            for t in range(0, tokens, 2):
                x = join(*((operands.activations[min(u, tokens - 1)] + i).cast(I64)[0] for u in (t, t + 1))).view(I8)
                for r, half in ((r, half) for r in range(len(both)) for half in (0, 2)):
                    rows = both[r].pick([half, half + 4, half + 1, half + 5]).view(I8)
                    before = corners.get((r, t, half), zeros(I32 * 4))
                    corners[r, t, half] = _instruction("aarch64.neon.smmla.v4i32.v16i8", I32, before, rows, x)
        return {
            (r, t): total + join(corners[r, t & ~1, 0], corners[r, t & ~1, 2]).pick(range(t % 2, 8, 2))
            for (r, t), total in sums.items()
        }
