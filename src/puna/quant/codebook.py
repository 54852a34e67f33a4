"""Codebook formats (IQ, MXFP4 and NVFP4), whose bits index a table of 16 levels or a lattice of points."""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from puna.quant.format import ONES, Block, Field, Group, Real, Table, Word, bits, deal, each, weight_format
from puna.quant.linear import HALF, nibbles

_IQ4_LEVELS = [128 + n for n in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)]
_FP4_LEVELS = [12 + sign * n for sign in (1, -1) for n in (0, 1, 2, 3, 4, 6, 8, 12)]  # twice the values of E2M1


@weight_format(20, 32, max_code=255, zero=128, d=HALF, qs=Field(4, 4))
def iq4_nl(b: Block, g: int) -> Group:
    return Group([b.translate(_IQ4_LEVELS, word) for word in nibbles(b, 0)], b.half(b.d[0]))


@weight_format(23, 256, max_code=255, zero=128, d=HALF, high=Field(2), low=Field(4), qs=Field(4, 32))
def iq4_xs(b: Block, g: int) -> Group:
    scale = b.real(bits(b.low[0], 4 * g, 4) | bits(b.high[0], 2 * g, 2) << 4) - 32
    return Group([b.translate(_IQ4_LEVELS, word) for word in nibbles(b, 4 * g)], b.half(b.d[0]) * scale)


@weight_format(39, 32, max_code=24, zero=12, e=Field(1), qs=Field(4, 4))
def mxfp4(b: Block, g: int) -> Group:
    # 2 ** (e - 128) as a product, since its smallest values have no exponent of their own.
    low = b.e[0] >> 1
    scale = b.single(low + 63 << 23) * b.single(b.e[0] - low + 63 << 23)
    return Group([b.translate(_FP4_LEVELS, word) for word in nibbles(b, 0)], scale)


@weight_format(40, 64, group=16, max_code=24, zero=12, scales=Field(1, 4), qs=Field(4, 8))
def nvfp4(b: Block, g: int) -> Group:
    # E4M3 is a float16 with a smaller bias. Its one code for "not a number", 127, counts as zero.
    code = (b.scales[g] + (b.scales[g] + 1 >> 7 & ~b.scales[g] >> 7 & 1)) & 127
    return Group([b.translate(_FP4_LEVELS, word) for word in nibbles(b, 2 * g, 2)], b.half(code << 7) * 128)


def _lattice(name: str) -> Table:
    """A format's lattice. Each coordinate of a point is stored in a byte, as the index (rank) of its level.

    A point with eight coordinates has the second four in the high nibbles.
    """

    @cache
    def table() -> NDArray[np.uint32]:
        from gguf import quants

        format = getattr(quants, name)
        format.init_grid()
        ranks = np.searchsorted(format.grid_map, format.grid.reshape(format.grid_shape)).astype(np.uint8)
        first, *second = ranks.view(np.uint32).T
        return first | second[0] << 4 if second else first

    return table


_IQ1, _IQ2_XXS, _IQ2_XS, _IQ2_S, _IQ3_XXS, _IQ3_S = map(
    _lattice, ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
)
_IQ2_LEVELS = (8, 25, 43, 0, 0, 0, 0, 0)


def _eights(b: Block, table: Table, indices: Sequence[Word], to: int = 0) -> list[Word]:
    """The ranks of points that have eight coordinates, at bit `to` of each byte."""
    points = [b.look_up(table, index) for index in indices]
    return [each(point, shift, 2, to) for point in points for shift in (0, 4)]


def _signed(
    b: Block, levels: Sequence[int], ranks: Sequence[Word], signs: Word, places: Iterable[int] = range(8)
) -> list[Word]:
    """Codes from ranks and their sign bits, which are at `places` in each byte.

    The code for zero is the largest level.
    """
    table = [max(levels) + sign * level for sign in (1, -1) for level in levels]
    return [b.translate(table, word | each(signs, place, 1, to=3)) for place, word in zip(places, ranks)]


def _odd(b: Block, scale: Word, unit: float) -> Real:
    return b.half(b.d[0]) * unit * b.real(scale << 1 | 1)


def _deal_sevens(word: Word) -> Word:
    """Interleave four sets of seven sign bits. The word's top four bits take the places of the eighth signs."""
    spread = word & 0
    for i in range(4):
        spread = spread | (bits(word, 7 * i, 7) | bits(word, 28 + i, 1) << 7) << 8 * i
    return deal(1)(spread)


def _sevens(spread: Word) -> tuple[Word, Word]:
    """The 32 signs and the scale in a word that `_deal_sevens` arranged. Each eighth sign makes the parity even."""
    signs = spread & 0x55FFFFFF
    parity = signs ^ signs << 16
    parity = parity ^ parity << 8
    pairs = spread >> 25 & 0x11 | spread >> 26 & 0x22
    return signs | (parity ^ parity << 1) & 0xAA000000, (pairs | pairs >> 2) & 15


# An index word and a sign word alternate in IQ2_XXS, so each pair is two fields.
_IQ2_XXS_FIELDS = {
    f"{name}{g}": field for g in range(8) for name, field in (("qs", Field(1, 4)), ("signs", Field(4, 1, _deal_sevens)))
}


@weight_format(16, 256, group=32, max_code=86, zero=43, offsets=False, d=HALF, **_IQ2_XXS_FIELDS)
def iq2_xxs(b: Block, g: int) -> Group:
    signs, scale = _sevens(getattr(b, f"signs{g}")[0])
    ranks = _eights(b, _IQ2_XXS, [getattr(b, f"qs{g}")[i] for i in range(4)])
    return Group(_signed(b, _IQ2_LEVELS, ranks, signs), _odd(b, scale, 1 / 8))


def _seven_signs(seven: Word) -> Word:
    """Seven signs and their parity: four at bit 3 of each byte, and four at bit 7. The second product adds them up."""
    spread = seven * (0x00204081 << 3) & 0x08888888
    return spread | spread * 0x11111111 & 1 << 31


@weight_format(17, 256, group=16, max_code=86, zero=43, d=HALF, qs=Field(2, 32), scales=Field(4, 2))
def iq2_xs(b: Block, g: int) -> Group:
    codes = []
    for stored in (b.qs[2 * g], b.qs[2 * g + 1]):
        codes += _signed(b, _IQ2_LEVELS, _eights(b, _IQ2_XS, [stored & 511]), _seven_signs(stored >> 9), (3, 7))
    return Group(codes, _odd(b, bits(b.scales[g // 8], g % 8 * 4, 4), 1 / 8))


_SIGNS = Field(4, 8, deal(1))


@weight_format(
    22, 256, group=16, max_code=86, zero=43, d=HALF, qs=Field(1, 32), signs=_SIGNS, qh=Field(4, 2), scales=Field(4, 2)
)
def iq2_s(b: Block, g: int) -> Group:
    indices = [b.qs[i] | bits(b.qh[i // 16], i % 16 * 2, 2) << 8 for i in (2 * g, 2 * g + 1)]
    codes = _signed(b, _IQ2_LEVELS, _eights(b, _IQ2_S, indices), b.signs[g // 2], range(g % 2 * 4, 8))
    return Group(codes, _odd(b, bits(b.scales[g // 8], g % 8 * 4, 4), 1 / 8))


@weight_format(18, 256, max_code=124, zero=62, d=HALF, qs=Field(1, 64), signs=Field(4, 8, _deal_sevens))
def iq3_xxs(b: Block, g: int) -> Group:
    signs, scale = _sevens(b.signs[g])
    ranks = [b.look_up(_IQ3_XXS, b.qs[8 * g + i]) for i in range(8)]
    return Group(_signed(b, (4, 12, 20, 28, 36, 44, 52, 62), ranks, signs), _odd(b, scale, 1 / 4))


@weight_format(21, 256, max_code=30, zero=15, d=HALF, qs=Field(1, 64), qh=Field(1, 8), signs=_SIGNS, scales=Field(4))
def iq3_s(b: Block, g: int) -> Group:
    ranks = [b.look_up(_IQ3_S, b.qs[8 * g + i] | bits(b.qh[g], i, 1) << 8) for i in range(8)]
    return Group(_signed(b, range(1, 16, 2), ranks, b.signs[g]), _odd(b, bits(b.scales[0], 4 * g, 4), 1))


def _iq1_codes(b: Block, index: Word, down: Word) -> list[Word]:
    """Eight IQ1 codes: -1, 0 or 1, all shifted up or down by an eighth. A code counts eighths, from -9."""
    return [ranks | down - 1 & 2 * ONES for ranks in _eights(b, _IQ1, [index], to=3)]


@weight_format(19, 256, max_code=18, zero=9, d=HALF, qs=Field(1, 32), qh=Field(2, 8))
def iq1_s(b: Block, g: int) -> Group:
    high = b.qh[g]
    codes = [word for i in range(4) for word in _iq1_codes(b, b.qs[4 * g + i] | bits(high, 3 * i, 3) << 8, high >> 15)]
    return Group(codes, _odd(b, bits(high, 12, 3), 1 / 8))


@weight_format(29, 256, group=16, max_code=18, zero=9, qs=Field(1, 32), qh=Field(1, 16), scales=Field(2, 4))
def iq1_m(b: Block, g: int) -> Group:
    codes = []
    for i in range(2):
        codes += _iq1_codes(b, b.qs[2 * g + i] | bits(b.qh[g], 4 * i, 3) << 8, bits(b.qh[g], 4 * i + 3, 1))
    d = b.half(b.scales[0] >> 12 | b.scales[1] >> 12 << 4 | b.scales[2] >> 12 << 8 | b.scales[3] >> 12 << 12)
    return Group(codes, d * (1 / 8) * b.real(bits(b.scales[g // 4], g % 4 * 3, 3) << 1 | 1))
