"""The quantization encoders: they turn floats into the blocks of any weight format, with compiled kernels.

`methods` says how each format is searched, `searches` finds a block's scales, `codebooks` and `lattices` round weights
to its levels, and `rows` is the kernel that packs the result. Rows are independent, so the bytes never depend on the
number of threads.
"""

import ctypes
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu import checked_target
from puna.backends.cpu.calls import Library, Routine
from puna.backends.cpu.target import Target
from puna.errors import ModelFileError
from puna.gguf import Tensor
from puna.quant import FORMATS, Format
from puna.system import usable_cores
from puna.workshop.quantize.encoders.rows import encode_rows, square_rows

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

FLOAT_TYPES: dict[Format, Any] = {
    FORMATS["F32"]: np.float32,
    FORMATS["F16"]: np.float16,
    FORMATS["BF16"]: ml_dtypes.bfloat16,
}
_CHUNK = 1 << 18  # weights that a thread takes at a time
_MAX_LANES = 16


class WeightEncoder:
    """`guessed_importance` means that there is no importance matrix. Some formats are then searched differently."""

    def __init__(
        self, threads: int | None = None, *, guessed_importance: bool = False, target: Target | None = None
    ) -> None:
        self._pool = ThreadPoolExecutor(threads or usable_cores())
        self._unmeasured = guessed_importance
        self._target = target

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def encode(
        self, tensor: Tensor, format: Format, importance: Floats | None = None, scales: Floats | None = None
    ) -> Bytes:
        """The bytes of a tensor in a format whose blocks divide its rows.

        Each matrix of a stack has a row of `importance`, which weights the squared error of each column, and an entry
        in `scales`, by which the matrix is divided first.
        """
        *stack, rows, width = _shape(tensor)
        out = np.empty((math.prod(stack), rows, width // format.block * format.size), np.uint8)
        if not format.quantized:
            self._each_chunk(tensor, lambda at, data: _convert(tensor, data, out[at], format))
            return out.ravel()
        weights = _normalized(np.ones((len(out), width)) if importance is None else importance.reshape(len(out), width))
        factors = np.ones(len(out), np.float32) if scales is None else 1 / scales.astype(np.float32).reshape(len(out))
        native = self._native(
            encode_rows(source=_float_format(tensor), format=format, guessed_importance=self._unmeasured)
        )

        def encode_chunk(at: tuple[int, slice], data: Bytes) -> None:
            done = np.zeros(1, np.uint8)
            native(out[at], data, weights[at[0]], len(data), width // format.block, factors[at[0] :], done)
            if not done[0]:
                raise out_of_range(tensor, format)

        self._each_chunk(tensor, encode_chunk)
        return out.ravel()

    def row_squares(self, tensor: Tensor) -> Floats:
        """The sum of the squares of each row, as [matrix, row]."""
        *stack, rows, width = _shape(tensor)
        out = np.empty((math.prod(stack), rows), np.float32)
        native = self._native(square_rows(source=_float_format(tensor), width=width))
        self._each_chunk(tensor, lambda at, data: native(out[at], data, len(data)))
        if not np.isfinite(out).all():
            raise out_of_range(tensor, tensor.format)
        return out

    def _each_chunk(self, tensor: Tensor, work: Callable[[tuple[int, slice], Bytes], None]) -> None:
        """Call `work` on threads for each chunk of a matrix's rows, with its index and its bytes in a float format."""
        *stack, rows, width = _shape(tensor)
        matrices = tensor.data.reshape(math.prod(stack), rows, -1)
        step = math.ceil(_CHUNK / width / _MAX_LANES) * _MAX_LANES

        def one(at: tuple[int, slice]) -> None:
            work(at, tensor.format.decode(matrices[at]).view(np.uint8) if tensor.format.quantized else matrices[at])

        chunks = [(matrix, slice(row, row + step)) for matrix in range(len(matrices)) for row in range(0, rows, step)]
        list(self._pool.map(one, chunks))

    @cached_property
    def _library(self) -> Library:
        return Library(self._target or checked_target())

    def _native(self, routine: Routine) -> Callable[..., None]:
        address = self._library.address(routine)

        def call(*arguments: NDArray[Any] | int) -> None:
            words = [x if isinstance(x, int) else x.ctypes.data for x in arguments]
            ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(address)(*words)

        return call


def out_of_range(tensor: Tensor, format: Format) -> ModelFileError:
    return ModelFileError(
        f"{tensor.name} has values that are not finite or too large for {format}; get the model's weights again"
    )


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return (1, 1, *tensor.shape)


def _float_format(tensor: Tensor) -> Format:
    return FORMATS["F32"] if tensor.format.quantized else tensor.format


def _convert(tensor: Tensor, data: Bytes, out: Bytes, format: Format) -> None:
    numbers = data.view(FLOAT_TYPES[_float_format(tensor)]).astype(np.float32, copy=False)
    if not np.abs(numbers).max() <= np.finfo(np.float16 if format.name == "F16" else np.float32).max:
        raise out_of_range(tensor, format)
    out.view(FLOAT_TYPES[format])[:] = numbers


def _normalized(importance: NDArray[Any]) -> Floats:
    """Scaled so that the searches' sums stay in range. A column that was never used still counts a little."""
    wide = importance.astype(np.float64)
    wide += 0.01 * np.median(wide, axis=1, keepdims=True) + 1e-9 * wide.max(1, keepdims=True) + 1e-300
    return np.ascontiguousarray(wide / wide.mean(1, keepdims=True), np.float32)
