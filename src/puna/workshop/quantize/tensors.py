"""Turns a model's tensors into those of other formats, each when it is asked for."""

import re
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from dataclasses import replace
from functools import cache, partial

import numpy as np

from puna import gguf
from puna.gguf.imatrix_file import Imatrix
from puna.gguf.lazy_tensor import Array, LazyTensor
from puna.quant import FORMATS, Format
from puna.workshop.quantize.encoders import FLOAT_TYPES, Bytes, Floats, WeightEncoder

_FLOAT_FORMATS = {np.dtype(dtype): format for format, dtype in FLOAT_TYPES.items()}

# llama.cpp loads second scales for any model, but multiplies by them only in some, and only where there is no bias.
_SCALED_FAMILIES = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe")
_SCALED = re.compile(r"blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down)(_exps)?)\.weight")
_NVFP4_RANGE = 6 * 448


class Recoder:
    def __init__(self, tensors: Mapping[str, LazyTensor], imatrix: Imatrix | None, encoder: WeightEncoder) -> None:
        self.tensors = tensors
        self.imatrix = imatrix
        self.encoder = encoder

    def stored(self, name: str) -> gguf.Tensor:
        """A tensor's bytes as they are now."""
        tensor = self.tensors[name]
        values = tensor.load().ravel()
        if not tensor.encoded and values.dtype not in _FLOAT_FORMATS:
            values = values.astype(np.float32)
        format = FORMATS[tensor.encoded] if tensor.encoded else _FLOAT_FORMATS[values.dtype]
        return gguf.Tensor(name, tensor.shape, format, values.view(np.uint8))

    def importance(self, name: str) -> Floats | None:
        """The importance of each column of each matrix, from the importance matrix or else guessed."""
        measured = self.imatrix.importance(name, self.tensors[name].shape) if self.imatrix else None
        return self._guess(name) if measured is None else measured

    def encode(self, name: str, format: Format, scales: Callable[[], Floats] | None = None) -> Bytes:
        importance = self.importance(name) if format.quantized else None
        divisors = scales() if scales else None
        stored = self.stored(name)
        return stored.data if stored.format is format else self.encoder.encode(stored, format, importance, divisors)

    def recoded(self, formats: Mapping[str, Format], architecture: str) -> dict[str, LazyTensor]:
        """These tensors in these formats, and after them any second scales that they need."""
        weights = {}
        extras = {}
        for name, format in formats.items():
            shape = self.tensors[name].shape
            load = partial(self.encode, name, format)
            if format.name == "NVFP4" and self._takes_scales(name, architecture):
                scales = cache(partial(self._second_scales, name))
                extras[name.removesuffix("weight") + "scale"] = LazyTensor(shape[:-2] or (1,), scales)
                load = partial(self.encode, name, format, scales)
            weights[name] = LazyTensor(shape, load, format.name)
        return weights | extras

    def _guess(self, name: str) -> Floats | None:
        """A few neurons fire thousands of times harder than the rest, and their large input weights give them away."""
        if "ffn_down" not in name:
            return None
        *stack, _, width = self.tensors[name].shape
        feeding = [name.replace("ffn_down", part) for part in ("ffn_gate", "ffn_up", "ffn_gate_up")]
        shapes = {other: self.tensors[other].shape for other in feeding if other in self.tensors}
        if not shapes or any(shape[:-1] not in ((*stack, width), (*stack, 2 * width)) for shape in shapes.values()):
            return None
        squares = np.concatenate([self.encoder.row_squares(self.stored(other)) for other in shapes], axis=1)
        sizes = squares.reshape(len(squares), -1, width).prod(1, dtype=np.float64)
        typical = np.median(sizes, axis=1, keepdims=True)
        return np.clip(sizes / np.maximum(typical, 1e-100), 1, 1e6).astype(np.float32)

    def _takes_scales(self, name: str, architecture: str) -> bool:
        taken = any(name.removesuffix("weight") + other in self.tensors for other in ("scale", "bias"))
        new = self.tensors[name].encoded != "NVFP4"
        return new and not taken and architecture in _SCALED_FAMILIES and bool(_SCALED.fullmatch(name))

    def _second_scales(self, name: str) -> Floats:
        """For each matrix, a power of two that brings the length of its longest row into the format's range."""
        longest = np.sqrt(self.encoder.row_squares(self.stored(name)).max(1))
        return np.ldexp(np.float32(1), np.frexp(longest / _NVFP4_RANGE)[1])


def prefetched(tensors: Mapping[str, LazyTensor], pool: Executor) -> dict[str, LazyTensor]:
    """Loading a tensor starts encoding the next, since writing a simple format takes about as long as encoding it."""
    names = list(tensors)
    started = dict[str, Future[Array]]()

    def load(name: str, following: str | None) -> Array:
        values = started.pop(name).result() if name in started else tensors[name].load()
        if following and not started:
            started[following] = pool.submit(tensors[following].load)
        return values

    pairs = zip(names, [*names[1:], None])
    return {name: replace(tensors[name], load=partial(load, name, following)) for name, following in pairs}
