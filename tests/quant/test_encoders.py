"""The encoders, against ggml's and through the gguf package's decoders."""

import ctypes
from functools import cache

import gguf
import ml_dtypes
import numpy as np
import pytest
from support import llama_cpp
from support.sweeps import sweep

from puna.backends.cpu.target import supported
from puna.errors import ModelFileError
from puna.gguf import Tensor
from puna.quant import FORMATS
from puna.quant.format import ArrayBlock
from puna.workshop.quantize.encoders import WeightEncoder
from puna.workshop.quantize.encoders.methods import METHODS

RNG = np.random.default_rng(0)
# Rows that do not fill their last vector, with heavy tails, and columns of very different importance.
WEIGHTS = (RNG.standard_t(8, (37, 512)) * 0.1).astype(np.float16)
IMPORTANCE = RNG.lognormal(0, 1.5, 512).astype(np.float32)
ONE_OF_EACH_KIND = ["Q5_1", "Q3_K", "IQ4_XS", "TQ1_0", "NVFP4", "IQ2_XS"]
COMPARED = [name for name in METHODS if name != "Q2_0"]  # conda-forge's ggml lacks that one


def tensor(weights, source="F16"):
    return Tensor("w", weights.shape, FORMATS[source], weights.ravel().view(np.uint8))


def encode(weights, name, importance=None, source="F16", threads=1, **options):
    with WeightEncoder(threads, **options) as encoder:
        return encoder.encode(tensor(weights, source), FORMATS[name], importance)


def decode(data, name, shape=WEIGHTS.shape):
    known = name not in ("Q1_0", "Q2_0")
    return (gguf.dequantize(data, gguf.GGMLQuantizationType[name]) if known else FORMATS[name].decode(data)).reshape(
        shape
    )


def error(data, name, importance=1.0):
    return (np.square(decode(data, name) - WEIGHTS) * importance).sum()


@cache
def ggml():
    library = ctypes.CDLL(str(llama_cpp.library("ggml-base")))
    library.ggml_quantize_chunk.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]
    library.ggml_validate_row_data.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t]
    library.ggml_validate_row_data.restype = ctypes.c_bool
    return library


def theirs(name, importance):
    format = FORMATS[name]
    weights = WEIGHTS.astype(np.float32)
    out = np.zeros(weights.size // format.block * format.size, np.uint8)
    given = None if importance is None else importance.ctypes.data
    ggml().ggml_quantize_chunk(format.id, weights.ctypes.data, out.ctypes.data, 0, *weights.shape, given)
    return out


def test_every_format_has_an_encoder():
    assert set(METHODS) == {name for name, format in FORMATS.items() if format.quantized}


@pytest.mark.parametrize("name", sweep(COMPARED, quick=lambda name: name[:3] not in ("IQ1", "IQ2")))
def test_the_error_is_less_than_that_of_ggml(name):
    ours = encode(WEIGHTS, name, IMPORTANCE)
    assert ggml().ggml_validate_row_data(FORMATS[name].id, ours.ctypes.data, ours.size)
    assert error(ours, name, IMPORTANCE) < error(theirs(name, IMPORTANCE), name, IMPORTANCE)
    if name not in ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS"):  # ggml needs importance for these
        plain = encode(WEIGHTS, name, guessed_importance=bool(METHODS[name].quick))
        assert error(plain, name) <= error(theirs(name, None), name) * (1 + 1e-6)  # Q1_0 has one best encoding


@pytest.mark.parametrize("name", ["Q3_K", "IQ4_NL", "IQ4_XS"])
def test_large_weights_are_spared_when_importance_is_unmeasured(name):
    large = np.abs(WEIGHTS) > 0.25
    spared, plain = (error(encode(WEIGHTS, name, guessed_importance=guess), name, large) for guess in (True, False))
    assert spared < 0.8 * plain


def test_each_larger_lattice_leaves_less_error():
    names = "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"
    errors = np.array([error(encode(WEIGHTS, name, IMPORTANCE), name, IMPORTANCE) for name in names])
    assert (errors[1:] < errors[:-1]).all()


@pytest.mark.parametrize("name", ["IQ1_M", "IQ2_S"])
def test_no_point_of_the_lattice_is_nearer(name):
    format = FORMATS[name]
    data = encode(WEIGHTS, name, IMPORTANCE)
    oracle = getattr(gguf.quants, name)
    oracle.init_grid()
    points = oracle.grid.reshape(-1, 8)
    numbers = WEIGHTS.astype(np.float32).reshape(-1, 1, 8)
    points, numbers = (
        (np.vstack([8 * points - 1, 8 * points + 1]), numbers) if name == "IQ1_M" else (points, abs(numbers))
    )
    blocks = ArrayBlock(format, data.reshape(-1, format.size))
    scales = np.stack([format.describe(blocks, g).scale for g in range(16)], axis=1).repeat(2)
    weights = np.resize(IMPORTANCE, (len(numbers), 8))
    least = sum((np.square(x - s * points) @ w).min() for x, s, w in zip(numbers, scales, weights))
    assert error(data, name, IMPORTANCE) == pytest.approx(least, rel=0.01)  # a block's scale is refitted last


def test_q2_0_uses_its_fourth_level():
    """The best three levels for a normal distribution leave 0.19 of its variance."""
    assert error(encode(WEIGHTS, "Q2_0"), "Q2_0") < 0.16 * np.square(WEIGHTS, dtype=np.float32).sum()


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q8_0", "TQ1_0", "TQ2_0", "Q1_0", "MXFP4"])
def test_weights_that_were_trained_to_fit_a_format_lose_nothing(name):
    format = FORMATS[name]
    scale = 2.0**-9
    levels = {"Q4_0": range(-8, 8), "Q5_0": range(-16, 16), "Q8_0": range(-127, 128), "Q1_0": [-1, 1]}
    levels = (levels | {"MXFP4": [-12, -6, -1, 0, 2, 3, 4, 8]}).get(name, [-1, 0, 1])
    codes = np.random.default_rng(1).choice(levels, WEIGHTS.shape)
    codes[:, :: format.group] = levels[0]
    weights = (codes * scale).astype(np.float16)
    assert np.array_equal(decode(encode(weights, name), name), weights)


@pytest.mark.parametrize("name", METHODS)
def test_awkward_rows(name):
    weights = np.zeros((6, 256), np.float16)
    weights[1] = 0.5
    weights[2] = -0.5
    weights[3, 7] = 1
    weights[4] = 6e-8
    weights[5, ::2] = 65504
    for importance in (None, np.zeros(256, np.float32), np.eye(256, dtype=np.float32)[7] * 1e30):
        found = decode(encode(weights, name, importance), name, weights.shape)
        assert np.isfinite(found).all() and not found[0].any() and abs(found[4]).max() < 1e-5
        assert np.allclose(found[1:3].mean(1), [0.5, -0.5], rtol=0.2)


@pytest.mark.parametrize("name", ["Q4_K", "BF16"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_weights_must_be_finite(name, value):
    weights = WEIGHTS.copy()
    weights[-1, -1] = value
    with pytest.raises(ModelFileError, match="w has values that are not finite"):
        encode(weights, name)


def test_pieces_threads_and_neighbours_make_no_difference():
    rng = np.random.default_rng(2)
    weights = rng.normal(size=(2, 1100, 256)).astype(np.float16)
    importance = rng.random((2, 256), np.float32)
    whole = encode(weights, "Q4_K", importance)
    assert np.array_equal(whole, encode(weights, "Q4_K", importance, threads=3))
    assert np.array_equal(whole.reshape(2, 1100, -1)[1, 1093], encode(weights[1, 1093], "Q4_K", importance[1]))


def test_every_kind_of_source():
    numbers = WEIGHTS.astype(ml_dtypes.bfloat16)
    assert np.array_equal(encode(numbers, "Q8_0", source="BF16"), encode(numbers.astype("f4"), "Q8_0", source="F32"))
    data = encode(WEIGHTS, "Q6_K")
    with WeightEncoder(1) as encoder:
        again = encoder.encode(Tensor("w", WEIGHTS.shape, FORMATS["Q6_K"], data), FORMATS["Q8_0"])
        squares = encoder.row_squares(tensor(WEIGHTS[:, :77].copy()))
    assert np.array_equal(again, encode(decode(data, "Q6_K"), "Q8_0", source="F32"))
    assert np.allclose(squares, np.square(WEIGHTS[:, :77], dtype=np.float32).sum(1))


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("target", [t for t in supported()[1:] if t.name in ("avx2", "portable")], ids=lambda t: t.name)
def test_narrower_processors_do_as_well(name, target):
    errors = [error(encode(WEIGHTS, name, IMPORTANCE, target=each), name, IMPORTANCE) for each in (target, None)]
    assert errors[0] == pytest.approx(errors[1], rel=2e-3)
