"""How each format is searched: its kind of levels, its kind of scales, and how many trials it gets."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from puna.quant.inverse import Inverse, Ladder
from puna.workshop.quantize.encoders.codebooks import Alphabet, Even, Signs, Uneven
from puna.workshop.quantize.encoders.lattices import Nudged, Signed
from puna.workshop.quantize.encoders.least_squares import Ends, Magnitude, Peak, Spread
from puna.workshop.quantize.encoders.searches import OneLevel, Search, SmallFloats, TwoLevel


class Method(NamedTuple):
    alphabet: Callable[[Inverse], Alphabet]
    search: Search
    # Without an importance matrix, more trials gain little. Large weights then count for more, since they tend to meet
    # large inputs, and the least squared error would clip them.
    quick: Search | None = None
    stresses: bool = True


def _even(format: Inverse) -> Alphabet:
    return Even(format.levels())


def _balanced(format: Inverse) -> Alphabet:
    """Without the one level that has no opposite, which other engines' kernels do not expect."""
    levels = format.levels()
    kept = [pair for pair in zip(*levels) if -pair[0] in levels.values]
    return Even(Ladder(*zip(*kept)))


def _signs(format: Inverse) -> Alphabet:
    return Signs(format.levels())


def _uneven(format: Inverse) -> Alphabet:
    return Uneven(format.levels())


def _signed(even: bool) -> Callable[[Inverse], Alphabet]:
    return lambda format: Signed(format.lattice(), even)


def _nudged(span: int) -> Callable[[Inverse], Alphabet]:
    return lambda format: Nudged(format.lattice(), span)


def _between(first: float, last: float, count: int) -> list[float]:
    return np.linspace(first, last, count).tolist()


def _ends(top: int, inward: list[float]) -> list[tuple[float, float]]:
    return [(low, top - high) for low, high in product(inward, repeat=2)]


def _affine(top: int, inward: list[float]) -> Method:
    return Method(_even, OneLevel(Ends(_ends(top, inward), refits=3)), quick=OneLevel(Ends([(0, top)], refits=1)))


# A format's own extreme level is always a start, so that weights which were trained to fit it lose nothing.
_Q4_LEVELS = [-8, *_between(-9.5, -6.3, 20), *_between(6, 8, 10)]
_Q5_LEVELS = [-16, *_between(-17.5, -12.5, 26), *_between(14.6, 15.8, 4)]
_IQ4_LEVELS = [-127, *_between(-145, -97, 8), *_between(97, 127, 5)]
_TERNARY = Method(_balanced, OneLevel(Spread([0.82], refits=1)), stresses=False)
_IQ1 = TwoLevel(Spread([6.3], refits=1), scales=1)

METHODS = {
    "Q4_0": Method(_even, OneLevel(Peak(_Q4_LEVELS, refits=1)), quick=OneLevel(Peak([-8]))),
    "Q5_0": Method(_even, OneLevel(Peak(_Q5_LEVELS, refits=1)), quick=OneLevel(Peak([-16, -16.4, -15.4, -14.8]))),
    "Q8_0": Method(_balanced, OneLevel(Magnitude([127, 126, 125, 124])), stresses=False),
    "Q4_1": _affine(15, [0, -1, -0.6, -0.3, 0.3, 0.6, 1]),
    "Q5_1": _affine(31, [0, -0.7, -0.35, 0.35, 0.7, 1.1, 1.5]),
    "Q1_0": Method(_signs, OneLevel(Magnitude([1])), stresses=False),
    "Q2_0": Method(_even, OneLevel(Peak([2, 2.6, 3.3, -2, -2.6, 1], refits=1)), stresses=False),
    "TQ1_0": _TERNARY,
    "TQ2_0": _TERNARY,
    "Q2_K": Method(_even, TwoLevel(Ends(_ends(3, [0, -0.5, 0.4, -1]), refits=2), scales=5, offsets=3)),
    "Q3_K": Method(_even, TwoLevel(Peak([*_between(-5, -3, 9), *_between(2.6, 3.8, 4)]), scales=4)),
    "Q4_K": Method(_even, TwoLevel(Ends(_ends(15, [0, -0.4, 0.4, -0.8, 0.8]), refits=2), scales=5, offsets=3)),
    "Q5_K": Method(_even, TwoLevel(Ends(_ends(31, [0, -0.4, 0.4, 0.8]), refits=2), scales=7, offsets=3)),
    "Q6_K": Method(_even, TwoLevel(Peak([-32, *_between(-32.5, -26, 14)]), scales=7)),
    "IQ4_NL": Method(_uneven, OneLevel(Peak(_IQ4_LEVELS, refits=1))),
    "IQ4_XS": Method(_uneven, TwoLevel(Peak(_IQ4_LEVELS), scales=3)),
    "MXFP4": Method(_uneven, SmallFloats(range(2))),
    "NVFP4": Method(_uneven, SmallFloats(range(-2, 8))),
    "IQ1_S": Method(_nudged(32), _IQ1),
    "IQ1_M": Method(_nudged(8), _IQ1),
    "IQ2_XXS": Method(_signed(even=True), TwoLevel(Spread([18, 20, 22, 24, 27]), scales=4)),
    "IQ2_XS": Method(_signed(even=True), TwoLevel(Spread([17, 20, 23, 26, 29]), scales=4)),
    "IQ2_S": Method(_signed(even=False), TwoLevel(Spread([19, 22.5, 26]), scales=2)),
    "IQ3_XXS": Method(_signed(even=True), TwoLevel(Magnitude(_between(44, 68, 8)), scales=4)),
    "IQ3_S": Method(_signed(even=False), TwoLevel(Magnitude([12, 13, 14, 15, 16]), scales=5)),
}
