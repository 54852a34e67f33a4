"""The files of a Hugging Face model folder, and its weights as lazy tensors."""

import math
import re
from collections import Counter
from collections.abc import Container, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from puna.errors import ModelFileError, UnsupportedError
from puna.models.checkpoint import Array, Tensor
from puna.models.registry import Converter, converter
from puna.models.settings import Settings
from puna.tools import dream_vocabulary

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_DESCRIPTION = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|chat_template|modules)\.json"
    r"|(pre)?processor_config\.json"
    r"|(chat_template|additional_chat_templates/[\w-]+)\.jinja|\d+_\w+/config\.json|\d+_Dense/model\.safetensors|"
    r"rwkv_vocab_v\d+\.txt|tokenization_dream\.py|" + re.escape(INDEX)
)
_MXFP4_PART = re.compile(r"_proj_(blocks|scales)$")
_SHARD = re.compile(r"\w[\w.-]*\.safetensors")


def descriptions(names: Iterable[str]) -> list[str]:
    """Those of a folder's or repository's files, the main weights aside, that conversion reads."""
    present = set(names)
    return sorted({*filter(_DESCRIPTION.fullmatch, present), *present.intersection(tokenizer_files(present))})


def tokenizer_files(names: Container[str]) -> list[str]:
    """Those that a folder or repository with these files cannot be converted without."""
    return dream_vocabulary.FILES if dream_vocabulary.is_among(names) else ["tokenizer.json"]


def shards(folder: Path) -> list[str]:
    """The names of the weight files, which need not be there yet."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    names = sorted(set(Settings.read(folder / INDEX).get("weight_map", dict[str, str]).values()))
    for name in names:
        if not _SHARD.fullmatch(name):
            raise ModelFileError(f"{folder / INDEX} lists {name!r}, which is not a safetensors file in that folder")
    return names


def sources(folder: Path) -> list[Path]:
    """Every file of a folder that conversion reads."""
    present = (path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern))
    return [folder / name for name in descriptions(present) + shards(folder) if (folder / name).exists()]


def find_converter(config: Settings) -> Converter:
    """The converter for the model that a config.json describes."""
    if "quantization_config" in config and config.section("quantization_config").values.get("quant_method") != "mxfp4":
        raise UnsupportedError(f"{config.path} describes quantized weights; use the original model or a GGUF file")
    classes = config.get("architectures", list[str])
    return converter(classes[0] if classes else "")


def read_weights(folder: Path) -> tuple[dict[str, Tensor], str]:
    """The folder's tensors by name, and the precision in which most of their values are stored."""
    tensors: dict[str, Tensor] = {}
    values: Counter[str] = Counter()
    # The projections of a sentence-transformers model have files of their own, whose folder starts their names.
    modules = {path: f"{path.parent.name}/" for path in sorted(folder.glob(f"*_Dense/{WEIGHTS}"))}
    for path in [folder / shard for shard in shards(folder)] + list(modules):
        for key, (tensor, stored) in read_safetensors(path).items():
            name = modules.get(path, "") + key
            if name in tensors:
                raise ModelFileError(f"{folder} holds the tensor {name!r} twice")
            tensors[name] = tensor
            values[stored] += math.prod(tensor.shape)
    return tensors, max(("F32", "F16", "BF16"), key=values.__getitem__)


def read_safetensors(path: Path) -> dict[str, tuple[Tensor, str]]:
    """Each tensor of one file, with the type that it is stored in."""
    file, tensors = _open(path), {}
    for name in file.offset_keys():
        header = file.get_slice(name)
        shape = tuple(header.get_shape())
        if not 0 < len(shape) <= 4 or 0 in shape:
            raise ModelFileError(f"{path} gives the tensor {name!r} the unusable shape {shape}")
        tensors[name] = Tensor(shape, partial(_load, file, name)), header.get_dtype()
    return tensors


def _open(path: Path) -> Any:
    import ml_dtypes  # noqa: F401  (It gives NumPy the bfloat16 that safetensors asks for by name.)
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise ModelFileError(f"{path} is missing; puna converts weights in the safetensors format only")
    try:
        # Reading, unlike mapping, leaves nothing of a tensor in memory once it is written.
        return safe_open(path, "numpy", backend="pread")
    except (SafetensorError, OSError) as error:
        raise ModelFileError(f"cannot read {path} ({error}); download it again") from error


def _load(file: Any, name: str) -> Array:
    stored = file.get_slice(name).get_dtype()
    if stored not in (("U8",) if _MXFP4_PART.search(name) else ("F32", "F16", "BF16")):
        raise UnsupportedError(f"the tensor {name!r} is stored as {stored}; puna converts F32, F16 and BF16")
    values: Array = file.get_tensor(name)
    return values
