"""Joins a checkpoint's FP8 and FP4 weights with their scales, and repacks FP4 ones as GGUF has them."""

import logging
import math
import re
from functools import partial

import ml_dtypes
import numpy as np

from puna.errors import ModelFileError
from puna.gguf.lazy_tensor import Array, Codes, LazyTensor
from puna.models import fp4
from puna.workshop.convert.schemes import QuantizationScheme

log = logging.getLogger("puna")

Stored = dict[str, tuple[LazyTensor, str]]  # each with its safetensors type

_FP8 = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}
# Types that are loaded as bytes, and what each byte stands for. A scale in U8 is a power of two.
BYTES = _FP8 | {"F8_E8M0": ml_dtypes.float8_e8m0fnu, "U8": ml_dtypes.float8_e8m0fnu}
_FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_FORMATS = {"F8_E4M3": ("NVFP4", 16), "U8": ("MXFP4", 32), "F8_E8M0": ("MXFP4", 32)}  # by the type of the scales
_BLOCKS = {"NVFP4": 64, "MXFP4": 32}
# ModelOpt's names for the numbers that multiply a whole matrix, and compressed-tensors' for their reciprocals.
_FACTORS = {"scale": ("weight_scale_2", "weight_global_scale"), "input_scale": ("input_scale", "input_global_scale")}
_FOR_ACTIVATIONS = re.compile(r"(\.|_proj_)(input|activation|output|[qkv]|kv|prob)(_global)?_(scale(_ub)?|zero_point)$")
# The matrices for which llama.cpp reads a scale.
_TAKES_CODES = re.compile(
    r"blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ssm_(in|out|alpha|beta))\.weight"
)


def join(stored: Stored, scheme: QuantizationScheme) -> dict[str, LazyTensor]:
    """Take the quantized weights and their scales out of `stored`, and return them as tensors of numbers."""
    joined = {}
    for name in list(stored):
        weight = name.removesuffix("_packed")
        scale = next((other for other in (f"{weight}_scale_inv", f"{weight}_scale") if other in stored), None)
        if scale is None or name not in stored or stored[name][1] not in (*_FP8, "U8"):
            continue
        if weight != name and weight in stored:
            raise ModelFileError(f"the checkpoint holds both {weight} and {name}")
        if stored[name][1] == "U8":
            joined[weight] = _fp4(weight, stored.pop(name)[0], *stored.pop(scale), _factors(weight, stored))
        else:
            joined[weight] = _fp8(weight, _numbers(*stored.pop(name)), _numbers(*stored.pop(scale)), scheme)
    if unused := list(filter(_FOR_ACTIVATIONS.search, stored)):
        log.warning(
            "%d scales for rounding activations, such as %s, are not needed and left out", len(unused), unused[0]
        )
    for name in unused:
        del stored[name]
    return joined


def repacked(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """FP4 weights keep their bits where GGUF can hold them, and otherwise stay floats. Names must be GGUF's."""
    changed: dict[str, LazyTensor] = {}
    widened = []
    for name, tensor in tensors.items():
        if not (codes := tensor.codes):
            continue
        if tensor.shape[-1] % _BLOCKS[codes.format] or not _TAKES_CODES.fullmatch(name):
            widened.append(name)
            continue
        changed[name] = LazyTensor(tensor.shape, partial(_packed, codes), codes.format)
        for ending, factor in codes.factors.items():
            beside = name.removesuffix("weight") + ending
            changed[beside] = _product(beside, factor, tensors[beside]) if beside in tensors else factor
    if widened:
        log.warning("%d FP4 matrices, such as %s, cannot be FP4 in GGUF, and are widened", len(widened), widened[0])
    return tensors | changed


def _numbers(tensor: LazyTensor, type: str) -> LazyTensor:
    def load() -> Array:
        return _values(type)[tensor.load()] if type in BYTES else tensor.load().astype(np.float32)

    return LazyTensor(tensor.shape, load)


def _values(type: str) -> Array:
    return np.arange(256, dtype=np.uint8).view(BYTES[type]).astype(np.float32)


def _fp8(name: str, weights: LazyTensor, scales: LazyTensor, scheme: QuantizationScheme) -> LazyTensor:
    shape = weights.shape
    counts = (1,) * len(shape) if math.prod(scales.shape) == 1 else (*scales.shape, 1, 1, 1)[: len(shape)]
    spans = _spans(shape, counts, scheme) if len(shape) > 1 and math.prod(counts) == math.prod(scales.shape) else None
    if spans is None:
        raise ModelFileError(f"the scales of {name} have the shape {scales.shape}, which does not suit {shape}")

    def load() -> Array:
        values = weights.load()
        factors = scales.load().reshape(counts)
        columns = np.arange(shape[-1]) // spans[1]
        with np.errstate(all="ignore"):
            for start in range(0, shape[-2], spans[0]):
                values[..., start : start + spans[0], :] *= factors[..., start // spans[0], None, :].take(columns, -1)
        if not np.isfinite(values).all():
            raise ModelFileError(f"{name} has values that are not finite; download the model again")
        return values

    return LazyTensor(shape, load)


def _spans(shape: tuple[int, ...], counts: tuple[int, ...], scheme: QuantizationScheme) -> tuple[int, int] | None:
    """The rows and columns that share a scale: a stated block, or else the matrix, a row or a column."""
    rows, columns = shape[-2:]
    if any(count not in (1, size) for count, size in zip(counts[:-2], shape)):
        return None
    options = [*scheme.blocks, (rows, columns), (1, columns), (rows, 1)]
    return next(((r, c) for r, c in options if counts[-2:] == (-(-rows // r), -(-columns // c))), None)


def _factors(weight: str, stored: Stored) -> dict[str, LazyTensor]:
    stem = weight.removesuffix("weight")
    factors = {}
    for ending, names in _FACTORS.items():
        for name, power in zip(names, (1, -1)):
            if stem + name in stored:
                number = _numbers(*stored.pop(stem + name))
                if math.prod(number.shape) != 1:
                    raise ModelFileError(f"{stem}{name} has the shape {number.shape}, but must be one number")
                factors[ending] = LazyTensor((1,), partial(_factor, stem + name, number, power))
    return factors


def _factor(name: str, number: LazyTensor, power: int) -> Array:
    with np.errstate(all="ignore"):
        value = number.load().reshape(1) ** power
    if not np.isfinite(value).all():
        raise ModelFileError(f"{name} is not a usable scale; download the model again")
    return value


def _fp4(
    name: str, pairs: LazyTensor, scales: LazyTensor, scale_type: str, factors: dict[str, LazyTensor]
) -> LazyTensor:
    if scale_type not in _FP4_FORMATS or len(pairs.shape) != 2:
        raise ModelFileError(f"{name}, of the shape {pairs.shape} with {scale_type} scales, is not MXFP4 or NVFP4")
    (format, group) = _FP4_FORMATS[scale_type]
    rows = pairs.shape[0]
    columns = 2 * pairs.shape[1]
    if scales.shape != (rows, columns / group):
        raise ModelFileError(f"the scales of {name} have the shape {scales.shape}, which does not suit {format}")

    if format == "NVFP4" and "scale" not in factors:
        raise ModelFileError(f"the checkpoint lacks the scale for the whole of {name}; download the model again")

    def codes() -> Array:
        scale_bytes = scales.load()
        if not (_values(scale_type)[scale_bytes] >= 0).all():
            raise ModelFileError(f"{name} has scales that are negative or not numbers; download the model again")
        cells = fp4.unpacked(pairs.load()).reshape(rows, -1, group) | scale_bytes.astype(np.uint16)[..., None] << 4
        return cells.reshape(rows, columns)

    def numbers() -> Array:
        with np.errstate(over="ignore"):
            table = np.outer(_values(scale_type) * (factors["scale"].load() if "scale" in factors else 1), _FP4)
        return table.ravel()[codes()]

    return LazyTensor((rows, columns), numbers, codes=Codes(format, group, codes, factors))


def _packed(codes: Codes) -> Array:
    groups = codes.load().reshape(-1, codes.group)
    scales = (groups[:, 0] >> 4).astype(np.uint8)
    assert (scales == groups[:, -1] >> 4).all(), "no move has broken a group"
    return fp4.packed(scales, groups.astype(np.uint8) & 15, _BLOCKS[codes.format] // codes.group)


def _product(name: str, factor: LazyTensor, own: LazyTensor) -> LazyTensor:
    """Some families have a scale of their own under the same name."""
    if own.shape != factor.shape:
        raise ModelFileError(f"{name} has the shape {own.shape}, not {factor.shape}")
    return LazyTensor(own.shape, lambda: factor.load().ravel() * own.load().astype(np.float32))
