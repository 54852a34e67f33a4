"""The files of a Hugging Face model folder, and its weights as lazy tensors."""

import json
import math
import re
from collections import Counter
from collections.abc import Container, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from puna.errors import ModelFileError, UnsupportedError
from puna.gguf.lazy_tensor import Array, LazyTensor
from puna.models import sentence_settings
from puna.models.registry import Converter, converter, draft_forward
from puna.models.settings import JsonConfig
from puna.workshop.convert import scaled, scripted_vocabulary
from puna.workshop.convert.schemes import QuantizationScheme, read_scheme

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_DESCRIPTION = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|chat_template|modules)\.json"
    rf"|{sentence_settings.FILES}"
    r"|(pre)?processor_config\.json|hf_quant_config\.json"
    r"|(chat_template|additional_chat_templates/[\w-]+)\.jinja|\d+_\w+/config\.json|\d+_Dense/model\.safetensors|"
    r"rwkv_vocab_v\d+\.txt|tokenization_(dream|kimi|moonshot)\.py|" + re.escape(INDEX)
)
_FLOATS = ("F32", "F16", "BF16")
_INDICES = ("I32", "I64")  # for the vocabulary of an EAGLE-3 draft
_MXFP4_PART = re.compile(r"_proj_(blocks|scales)$")
_SHARD = re.compile(r"\w[\w.-]*\.safetensors")
# Weights under any other name, but not an adapter's, Mistral's own layout or the dot files that macOS leaves.
_OTHER_WEIGHTS = re.compile(
    r"(?!\.|adapter_model\.|consolidated[.-])(?P<stem>[^/\\:]+?)(?:-\d{5}-of-(?P<count>\d{5}))?\.safetensors"
)


def descriptions(names: Iterable[str]) -> list[str]:
    """The files among these that conversion reads, apart from the main weights."""
    present = set(names)
    return sorted({*filter(_DESCRIPTION.fullmatch, present), *present.intersection(tokenizer_files(present))})


def tokenizer_files(names: Container[str]) -> list[str]:
    """The tokenizer files that are needed to convert a folder or repository with these files."""
    return scripted_vocabulary.tables(names) or ["tokenizer.json"]


def needed_tokenizer_files(names: Container[str], converter: Converter) -> list[str]:
    """A draft that is trained for one model has that model's vocabulary, so it may come without a tokenizer."""
    files = tokenizer_files(names)
    return [file for file in files if file in names] if draft_forward(converter.architecture) else files


def shards(folder: Path) -> list[str]:
    """The names of the weight files, which need not be there yet."""
    if (folder / WEIGHTS).exists() or (folder / INDEX).exists():
        return declared_shards(folder)
    return other_weights((path.name for path in folder.glob("*.safetensors")), folder) or [WEIGHTS]


def declared_shards(folder: Path) -> list[str]:
    """The weight files that transformers would read."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    names = sorted(set(JsonConfig.read(folder / INDEX).get("weight_map", dict[str, str]).values()))
    for name in names:
        if not _SHARD.fullmatch(name):
            raise ModelFileError(f"{folder / INDEX} lists {name!r}, which is not a safetensors file in that folder")
    return names


def other_weights(names: Iterable[str], where: object) -> list[str]:
    """The one file or series of shards, if any, that holds the weights of a folder or repository with no index."""
    found = [match for name in sorted(names) if (match := _OTHER_WEIGHTS.fullmatch(name))]
    files = [match.string for match in found]
    if len({match.groups() for match in found}) > 1:
        raise ModelFileError(f"{where} has several sets of weights ({', '.join(files[:5])}); rename one to {WEIGHTS}")
    if found and len(files) != (count := int(found[0]["count"] or 1)):
        raise ModelFileError(f"{where} has {len(files)} of the {count} shards of its weights; download the rest")
    return files


def sources(folder: Path) -> list[Path]:
    """Every file of a folder that conversion reads."""
    present = (path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern))
    return [folder / name for name in descriptions(present) + shards(folder) if (folder / name).exists()]


def find_converter(config: JsonConfig) -> Converter:
    """The converter for the model that a config.json describes."""
    read_scheme(config)  # so that an unknown one is refused before any weights are downloaded
    classes = config.get("architectures", list[str])
    if "draft_vocab_size" in config and classes == ["LlamaForCausalLM"]:  # the first EAGLE-3 drafts name no own class
        return converter("LlamaForCausalLMEagle3")
    return converter(classes[0] if classes else "")


def read_weights(folder: Path, scheme: QuantizationScheme | None) -> tuple[dict[str, LazyTensor], str]:
    """The folder's tensors by name, joined with their scales, and the precision of most values that have none."""
    stored: scaled.Stored = {}
    # The projections of a sentence-transformers model have files of their own, whose folder starts their names.
    modules = {path: f"{path.parent.name}/" for path in sorted(folder.glob(f"*_Dense/{WEIGHTS}"))}
    for path in [folder / shard for shard in shards(folder)] + list(modules):
        for key, found in _stored(path).items():
            if stored.setdefault(name := modules.get(path, "") + key, found) is not found:
                raise ModelFileError(f"{folder} holds the tensor {name!r} twice")
    tensors = scaled.join(stored, scheme) if scheme else {}
    values: Counter[str] = Counter()
    for name, (tensor, type) in stored.items():
        tensors[name] = _plain(name, tensor, type)
        values[type] += math.prod(tensor.shape)
    return tensors, max(_FLOATS, key=values.__getitem__)


def read_safetensors(path: Path) -> dict[str, tuple[LazyTensor, str]]:
    """Each tensor of one file, with the type that it is stored in."""
    return {name: (_plain(name, tensor, type), type) for name, (tensor, type) in _stored(path).items()}


def _stored(path: Path) -> scaled.Stored:
    """Types of one byte are loaded as bytes."""
    file = _open(path)
    tensors = {}
    starts = cache(partial(_starts, path))

    def load(name: str, type: str, shape: tuple[int, ...]) -> Array:
        if type in scaled.BYTES:  # the library cannot give FP8 to NumPy
            return np.fromfile(path, np.uint8, math.prod(shape), offset=starts()[name]).reshape(shape)
        return file.get_tensor(name) if type in _usable_types(name) else _refuse(name, type)

    for name in file.offset_keys():
        header = file.get_slice(name)
        shape = tuple(header.get_shape())
        type = header.get_dtype()
        if len(shape) > 5 or 0 in shape:  # a kernel for video has five axes
            raise ModelFileError(f"{path} gives the tensor {name!r} the unusable shape {shape}")
        tensors[name] = LazyTensor(shape, partial(load, name, type, shape)), type
    return tensors


def _starts(path: Path) -> dict[str, int]:
    """Where each tensor's bytes begin, in a file that the library has checked."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {
            name: file.tell() + entry["data_offsets"][0] for name, entry in header.items() if name != "__metadata__"
        }


def _plain(name: str, tensor: LazyTensor, type: str) -> LazyTensor:
    """A type is refused only if the tensor is used: some checkpoints hold buffers of integers."""
    if not tensor.shape:  # GGUF has no scalars
        return _plain(name, LazyTensor((1,), lambda: tensor.load().reshape(1)), type)
    return tensor if type in _usable_types(name) else LazyTensor(tensor.shape, partial(_refuse, name, type))


def _usable_types(name: str) -> tuple[str, ...]:
    return ("U8",) if _MXFP4_PART.search(name) else _INDICES if name == "d2t" else _FLOATS


def _refuse(name: str, type: str) -> NoReturn:
    raise UnsupportedError(
        f"the tensor {name!r} is stored as {type}; puna converts F32, F16 and BF16, and FP8 or FP4 with their scales"
    )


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
