"""Gives a converted model's tensors their types, and encodes each as it is written."""

import re
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type

from puna.errors import ModelFileError, UnsupportedError
from puna.models.checkpoint import Array, Tensor
from puna.tools.writer import Progress, write_file

_FILE_TYPES = {
    Type.F32: gguf.LlamaFileType.ALL_F32,
    Type.F16: gguf.LlamaFileType.MOSTLY_F16,
    Type.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    Type.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
    Type.Q4_0: gguf.LlamaFileType.MOSTLY_Q4_0,
    Type.Q4_1: gguf.LlamaFileType.MOSTLY_Q4_1,
    Type.Q5_0: gguf.LlamaFileType.MOSTLY_Q5_0,
    Type.Q5_1: gguf.LlamaFileType.MOSTLY_Q5_1,
}
_FLOATS: dict[Type, Any] = {Type.F32: np.float32, Type.F16: np.float16, Type.BF16: ml_dtypes.bfloat16}
# Small matrices that llama.cpp keeps in F32, as it does the kernels of convolutions. Some of its operations need it.
_ALWAYS_F32 = re.compile(
    r"(_norm|ffn_gate_inp(_shexp)?|position_embd|token_types|ssm_conv1d(_[qkv])?|shortconv\.conv"
    r"|altup_(correct|predict)_coef|time_mix_(first|lerp_fused|w[12]|decay_w[12]))\.weight$"
)
# Values encoded at a time: a multiple of every block, and few enough for the temporaries to stay in cache.
_CHUNK = 1 << 17


def weight_type(name: str) -> Type:
    """The type of this name, in any letter case, if conversion can write it."""
    types = {type.name.lower(): type for type in _FILE_TYPES}
    if name.lower() not in types:
        raise UnsupportedError(f"cannot convert to {name!r}; choose one of {', '.join(types)}")
    return types[name.lower()]


def write(
    out: Path,
    architecture: str,
    metadata: dict[str, Any],
    tensors: dict[str, Tensor],
    type: Type,
    progress: Progress | None,
) -> None:
    """Write the file whole or not at all. Matrices get `type` where they can take it."""
    general = {
        "general.architecture": architecture,
        "general.file_type": int(_FILE_TYPES[type]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    with ThreadPoolExecutor() as pool:
        encoded = {}
        for name, tensor in tensors.items():
            own = _tensor_type(name, tensor, type)
            encoded[name] = Tensor(tensor.shape, partial(_encode, name, tensor, own, pool), own.name)
        write_file(out, general | metadata, encoded, progress)


def _tensor_type(name: str, tensor: Tensor, wanted: Type) -> Type:
    if tensor.encoded:
        return Type[tensor.encoded]
    if len(tensor.shape) not in (2, 3) or not name.endswith(".weight") or _ALWAYS_F32.search(name):
        return Type.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Type.F16 if tensor.shape[-1] % block else wanted


def _size(values: int, type: Type) -> int:
    block, block_bytes = gguf.GGML_QUANT_SIZES[type]
    return values // block * block_bytes


def _encode(name: str, tensor: Tensor, type: Type, pool: Executor) -> Array:
    values = tensor.load().ravel()
    if values.dtype == _FLOATS.get(type, np.uint8):
        return values.view(np.uint8)
    encoded = np.empty(_size(values.size, type), np.uint8)
    largest = np.finfo(np.float32 if type in (Type.F32, Type.BF16) else np.float16).max  # Blocks have F16 scales.

    def encode_chunk(start: int) -> None:
        chunk = values[start : start + _CHUNK].astype(np.float32, copy=False)
        if not np.abs(chunk).max() <= largest:
            raise ModelFileError(f"{name} has values that are not finite or too large for {type.name}")
        data = chunk.astype(_FLOATS[type], copy=False) if type in _FLOATS else gguf.quantize(chunk, type)
        encoded[_size(start, type) :][: data.nbytes] = data.view(np.uint8)

    list(pool.map(encode_chunk, range(0, values.size, _CHUNK)))
    return encoded
