import gguf
import numpy as np
import pytest

from puna.quant import FORMATS

NOT_IN_GGUF_PACKAGE = {"Q1_0", "Q2_0"}


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - NOT_IN_GGUF_PACKAGE))
def test_random_bytes_decode_as_in_the_gguf_package(name):
    format = FORMATS[name]
    theirs = gguf.GGMLQuantizationType[name]
    assert (format.id, (format.block, format.size)) == (theirs.value, gguf.GGML_QUANT_SIZES[theirs])
    data = np.random.default_rng(0).integers(0, 256, (500, 4 * format.size), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, theirs)
    finite = np.isfinite(expected)
    assert finite.mean() > 0.8
    np.testing.assert_array_equal(format.decode(data)[finite], expected[finite])


@pytest.mark.parametrize(("name", "width", "levels"), [("Q1_0", 1, [-1, 1]), ("Q2_0", 2, [-1, 0, 1, 2])])
def test_packed_bits_come_lowest_first(name, width, levels):
    packed = np.random.default_rng(0).integers(0, 256, 16, np.uint8)
    codes = np.unpackbits(packed, bitorder="little").reshape(-1, width) @ (1 << np.arange(width))
    block = np.concatenate([np.float16([0.5]).view(np.uint8), packed])
    np.testing.assert_array_equal(FORMATS[name].decode(block), np.take(levels, codes) / 2)
