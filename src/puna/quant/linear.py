"""Formats whose codes are stored directly: floats, legacy formats such as Q4_0, K-quants and ternary formats."""

from puna.quant.format import Block, Field, Group, Real, Word, bits, byte, deal, each, weight_format

HALF = Field(2)


@weight_format(0, 1, value=Field(4))
def f32(b: Block, g: int) -> Group:
    return Group([b.single(b.value[0])])


@weight_format(1, 1, value=HALF)
def f16(b: Block, g: int) -> Group:
    return Group([b.half(b.value[0])])


@weight_format(30, 1, value=HALF)
def bf16(b: Block, g: int) -> Group:
    return Group([b.single(b.value[0] << 16)])


def nibbles(b: Block, first: int, words: int = 4) -> list[Word]:
    """The low nibbles of some words' bytes, then their high nibbles."""
    return [each(b.qs[first + i], shift, 4) for shift in (0, 4) for i in range(words)]


def _five_bits(b: Block) -> list[Word]:
    return [low | each(b.qh[0], i, 1, to=4) for i, low in enumerate(nibbles(b, 0))]


@weight_format(2, 32, max_code=15, zero=8, d=HALF, qs=Field(4, 4))
def q4_0(b: Block, g: int) -> Group:
    return Group(nibbles(b, 0), b.half(b.d[0]))


@weight_format(3, 32, max_code=15, offsets=True, d=HALF, m=HALF, qs=Field(4, 4))
def q4_1(b: Block, g: int) -> Group:
    return Group(nibbles(b, 0), b.half(b.d[0]), -b.half(b.m[0]))


@weight_format(6, 32, max_code=31, zero=16, d=HALF, qh=Field(4, 1, deal(1)), qs=Field(4, 4))
def q5_0(b: Block, g: int) -> Group:
    return Group(_five_bits(b), b.half(b.d[0]))


@weight_format(7, 32, max_code=31, offsets=True, d=HALF, m=HALF, qh=Field(4, 1, deal(1)), qs=Field(4, 4))
def q5_1(b: Block, g: int) -> Group:
    return Group(_five_bits(b), b.half(b.d[0]), -b.half(b.m[0]))


def _unsigned(word: Word) -> Word:
    """Four signed bytes, each plus 128."""
    return word ^ 0x80808080


@weight_format(8, 32, max_code=255, zero=128, d=HALF, qs=Field(4, 8, _unsigned))
def q8_0(b: Block, g: int) -> Group:
    return Group([b.qs[i] for i in range(8)], b.half(b.d[0]))


def _two_bits(b: Block, g: int) -> list[Word]:
    """Sixteen codes of the layout in which 32 bytes hold 128."""
    return [each(b.qs[g // 8 * 8 + g % 2 * 4 + i], g // 2 % 4 * 2, 2) for i in range(4)]


@weight_format(10, 256, group=16, max_code=3, offsets=True, scales=Field(1, 16), qs=Field(4, 16), d=HALF, dmin=HALF)
def q2_k(b: Block, g: int) -> Group:
    scale = bits(b.scales[g], 0, 4)
    minimum = bits(b.scales[g], 4, 4)
    return Group(_two_bits(b, g), b.half(b.d[0]) * b.real(scale), b.half(b.dmin[0]) * b.real(minimum))


@weight_format(11, 256, group=16, max_code=7, zero=4, qh=Field(4, 8), qs=Field(4, 16), scales=Field(4, 3), d=HALF)
def q3_k(b: Block, g: int) -> Group:
    codes = [low | each(b.qh[g % 2 * 4 + i], g // 2, 1, to=2) for i, low in enumerate(_two_bits(b, g))]
    scales = each(b.scales[g // 4 % 2], g // 8 * 4, 4) | each(b.scales[2], g // 4 * 2, 2, to=4)
    return Group(codes, b.half(b.d[0]) * (b.real(byte(scales, g % 4)) - 32))


def _six_bit_scales(b: Block, g: int) -> tuple[Real, Real]:
    """A group's scale and offset, from the twelve bytes that hold eight of each."""

    def unpack(which: int) -> Real:
        own = b.scales[which]
        four = each(own, 0, 6) if g < 4 else each(b.scales[2], 4 * which, 4) | each(own, 6, 2, to=4)
        return b.real(byte(four, g % 4))

    return b.half(b.d[0]) * unpack(0), b.half(b.dmin[0]) * unpack(1)


def _four_bits(b: Block, g: int) -> list[Word]:
    return [each(b.qs[g // 2 * 8 + i], g % 2 * 4, 4) for i in range(8)]


@weight_format(12, 256, max_code=15, offsets=True, d=HALF, dmin=HALF, scales=Field(4, 3), qs=Field(4, 32))
def q4_k(b: Block, g: int) -> Group:
    return Group(_four_bits(b, g), *_six_bit_scales(b, g))


@weight_format(
    13, 256, max_code=31, offsets=True, d=HALF, dmin=HALF, scales=Field(4, 3), qh=Field(4, 8), qs=Field(4, 32)
)
def q5_k(b: Block, g: int) -> Group:
    codes = [low | each(b.qh[i], g, 1, to=4) for i, low in enumerate(_four_bits(b, g))]
    return Group(codes, *_six_bit_scales(b, g))


@weight_format(14, 256, group=16, max_code=63, zero=32, qs=Field(4, 32), qh=Field(4, 16), scales=Field(1, 16), d=HALF)
def q6_k(b: Block, g: int) -> Group:
    low = [each(b.qs[g // 8 * 16 + g % 4 * 4 + i], g // 4 % 2 * 4, 4) for i in range(4)]
    high = [each(b.qh[g // 8 * 8 + g % 2 * 4 + i], g // 2 % 4 * 2, 2, to=4) for i in range(4)]
    scale = b.real(b.scales[g] ^ 128) - 128
    return Group([a | b for a, b in zip(low, high)], b.half(b.d[0]) * scale)


def _trits(word: Word, digit: int) -> Word:
    """One base-3 digit of each byte, which holds five as a fraction of 256."""
    even, odd = ((word >> shift & 0x00FF00FF) * 3**digit & 0x00FF00FF for shift in (0, 8))
    return even * 3 >> 8 & 0x00030003 | odd * 3 & 0x03000300


@weight_format(34, 256, max_code=2, zero=1, qs=Field(4, 13), d=HALF)
def tq1_0(b: Block, g: int) -> Group:
    runs = [(range(8), 5), (range(8, 12), 5), (range(12, 13), 4)]
    places = [(word, digit) for words, digits in runs for digit in range(digits) for word in words]
    return Group([_trits(b.qs[word], digit) for word, digit in places[8 * g : 8 * g + 8]], b.half(b.d[0]))


@weight_format(35, 256, max_code=3, zero=1, qs=Field(4, 16), d=HALF)
def tq2_0(b: Block, g: int) -> Group:
    return Group(_two_bits(b, 2 * g) + _two_bits(b, 2 * g + 1), b.half(b.d[0]))


@weight_format(41, 128, max_code=2, zero=1, d=HALF, qs=Field(4, 4, deal(1)))
def q1_0(b: Block, g: int) -> Group:
    return Group([each(b.qs[g], i, 1, to=1) for i in range(8)], b.half(b.d[0]))


@weight_format(42, 64, max_code=3, zero=1, d=HALF, qs=Field(4, 4, deal(2)))
def q2_0(b: Block, g: int) -> Group:
    return Group([each(b.qs[2 * g + i // 4], i % 4 * 2, 2) for i in range(8)], b.half(b.d[0]))
