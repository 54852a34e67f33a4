"""How each format is searched: its kind of levels, its kind of scales, and how many trials it gets."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from puna.quant.inverse import Inverse, Ladder
from puna.workshop.quantize.encoders.codebooks import Codebook, NonUniformCodebook, SignCodebook, UniformCodebook
from puna.workshop.quantize.encoders.lattices import ShiftedLattice, SignedLattice
from puna.workshop.quantize.encoders.least_squares import AbsMax, MinMax, Rms, SignedAbsMax
from puna.workshop.quantize.encoders.searches import BlockScaleSearch, ByteScaleSearch, Search, SuperBlockSearch


class Method(NamedTuple):
    codebook: Callable[[Inverse], Codebook]
    search: Search
    # Without an importance matrix, more trials gain little. Large weights then count for more, since they tend to meet
    # large inputs, and the least squared error would clip them.
    quick: Search | None = None
    weights_by_magnitude: bool = True


def _uniform(format: Inverse) -> Codebook:
    return UniformCodebook(format.levels())


def _symmetric(format: Inverse) -> Codebook:
    """Without the one level that has no opposite, which other engines' kernels do not expect."""
    levels = format.levels()
    kept = [pair for pair in zip(*levels) if -pair[0] in levels.values]
    return UniformCodebook(Ladder(*zip(*kept)))


def _signs(format: Inverse) -> Codebook:
    return SignCodebook(format.levels())


def _non_uniform(format: Inverse) -> Codebook:
    return NonUniformCodebook(format.levels())


def _signed(even: bool) -> Callable[[Inverse], Codebook]:
    return lambda format: SignedLattice(format.lattice(), even)


def _shifted(span: int) -> Callable[[Inverse], Codebook]:
    return lambda format: ShiftedLattice(format.lattice(), span)


def _between(first: float, last: float, count: int) -> list[float]:
    return np.linspace(first, last, count).tolist()


def _ends(max_code: int, inward: list[float]) -> list[tuple[float, float]]:
    return [(low, max_code - high) for low, high in product(inward, repeat=2)]


def _affine(max_code: int, inward: list[float]) -> Method:
    return Method(
        _uniform,
        BlockScaleSearch(MinMax(_ends(max_code, inward), refits=3)),
        quick=BlockScaleSearch(MinMax([(0, max_code)], refits=1)),
    )


# A format's own extreme level is always an initial guess, so that weights trained to fit it lose nothing.
_Q4_LEVELS = [-8, *_between(-9.5, -6.3, 20), *_between(6, 8, 10)]
_Q5_LEVELS = [-16, *_between(-17.5, -12.5, 26), *_between(14.6, 15.8, 4)]
_IQ4_LEVELS = [-127, *_between(-145, -97, 8), *_between(97, 127, 5)]
_TERNARY = Method(_symmetric, BlockScaleSearch(Rms([0.82], refits=1)), weights_by_magnitude=False)
_IQ1 = SuperBlockSearch(Rms([6.3], refits=1), scales=1)

METHODS = {
    "Q4_0": Method(
        _uniform, BlockScaleSearch(SignedAbsMax(_Q4_LEVELS, refits=1)), quick=BlockScaleSearch(SignedAbsMax([-8]))
    ),
    "Q5_0": Method(
        _uniform,
        BlockScaleSearch(SignedAbsMax(_Q5_LEVELS, refits=1)),
        quick=BlockScaleSearch(SignedAbsMax([-16, -16.4, -15.4, -14.8])),
    ),
    "Q8_0": Method(_symmetric, BlockScaleSearch(AbsMax([127, 126, 125, 124])), weights_by_magnitude=False),
    "Q4_1": _affine(15, [0, -1, -0.6, -0.3, 0.3, 0.6, 1]),
    "Q5_1": _affine(31, [0, -0.7, -0.35, 0.35, 0.7, 1.1, 1.5]),
    "Q1_0": Method(_signs, BlockScaleSearch(AbsMax([1])), weights_by_magnitude=False),
    "Q2_0": Method(
        _uniform, BlockScaleSearch(SignedAbsMax([2, 2.6, 3.3, -2, -2.6, 1], refits=1)), weights_by_magnitude=False
    ),
    "TQ1_0": _TERNARY,
    "TQ2_0": _TERNARY,
    "Q2_K": Method(_uniform, SuperBlockSearch(MinMax(_ends(3, [0, -0.5, 0.4, -1]), refits=2), scales=5, offsets=3)),
    "Q3_K": Method(_uniform, SuperBlockSearch(SignedAbsMax([*_between(-5, -3, 9), *_between(2.6, 3.8, 4)]), scales=4)),
    "Q4_K": Method(
        _uniform, SuperBlockSearch(MinMax(_ends(15, [0, -0.4, 0.4, -0.8, 0.8]), refits=2), scales=5, offsets=3)
    ),
    "Q5_K": Method(_uniform, SuperBlockSearch(MinMax(_ends(31, [0, -0.4, 0.4, 0.8]), refits=2), scales=7, offsets=3)),
    "Q6_K": Method(_uniform, SuperBlockSearch(SignedAbsMax([-32, *_between(-32.5, -26, 14)]), scales=7)),
    "IQ4_NL": Method(_non_uniform, BlockScaleSearch(SignedAbsMax(_IQ4_LEVELS, refits=1))),
    "IQ4_XS": Method(_non_uniform, SuperBlockSearch(SignedAbsMax(_IQ4_LEVELS), scales=3)),
    "MXFP4": Method(_non_uniform, ByteScaleSearch(range(2))),
    "NVFP4": Method(_non_uniform, ByteScaleSearch(range(-2, 8))),
    "IQ1_S": Method(_shifted(32), _IQ1),
    "IQ1_M": Method(_shifted(8), _IQ1),
    "IQ2_XXS": Method(_signed(even=True), SuperBlockSearch(Rms([18, 20, 22, 24, 27]), scales=4)),
    "IQ2_XS": Method(_signed(even=True), SuperBlockSearch(Rms([17, 20, 23, 26, 29]), scales=4)),
    "IQ2_S": Method(_signed(even=False), SuperBlockSearch(Rms([19, 22.5, 26]), scales=2)),
    "IQ3_XXS": Method(_signed(even=True), SuperBlockSearch(AbsMax(_between(44, 68, 8)), scales=4)),
    "IQ3_S": Method(_signed(even=False), SuperBlockSearch(AbsMax([12, 13, 14, 15, 16]), scales=5)),
}
