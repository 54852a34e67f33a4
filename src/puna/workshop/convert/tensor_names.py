"""Gives a checkpoint's tensors their GGUF names, once its family has rewritten them."""

import re

import gguf

from puna.errors import ModelFileError, UnsupportedError
from puna.gguf.lazy_tensor import LazyTensor
from puna.models.checkpoint import Checkpoint

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_ARCHITECTURES |= {
    "mllama": gguf.MODEL_ARCH.LLAMA,
    "eagle3": gguf.MODEL_ARCH.LLAMA,
    "dflash": gguf.MODEL_ARCH.QWEN3,
    "gemma4-assistant": gguf.MODEL_ARCH.GEMMA4,
}
# The prefixes of the names that these architectures have besides those in gguf's map.
_OWN_NAMES = {
    "clip": r"v\.|mm\.",
    "mllama": r"blk\.\d+\.cross_attn_|image_embd\.",
    "eagle3": r"fc\.|enc\.|d2t$",
    "dflash": r"fc\.|enc\.",
    "gemma4-assistant": r"nextn\.",
}


def with_gguf_names(model: Checkpoint, architecture: str) -> dict[str, LazyTensor]:
    """Layer by layer. A family gives GGUF's own names to what the gguf package's map lacks or gets wrong."""
    layers = max(model.metadata.get(key, 0) for key in ("block_count", "decoder_block_count", "vision.block_count"))
    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], layers)
    own = r"cls\." if "classifier.output_labels" in model.metadata else _OWN_NAMES.get(architecture)

    def gguf_name(name: str) -> str | None:
        if own and re.match(own, name):
            return name
        mapped = names.get_name(name, try_suffixes=(".weight", ".bias", ".scale"))
        return mapped or (name if _is_gguf_name(name, layers) else None)

    renamed: dict[str, LazyTensor] = {}
    for theirs, tensor in model.tensors.items():
        if (ours := gguf_name(theirs)) is None or len(tensor.shape) > 4:  # GGUF has no more axes
            raise UnsupportedError(f"the tensor {theirs!r} has no place in a {architecture} model of {layers} layers")
        if ours in renamed:
            raise ModelFileError(f"{model.folder} holds two tensors that are both {ours}")
        renamed[ours] = tensor
    order = sorted(renamed, key=lambda name: ([int(layer) for layer in re.findall(r"blk\.(\d+)", name)], name))
    return {name: renamed[name] for name in order}


def _is_gguf_name(name: str, layers: int) -> bool:
    found = re.fullmatch(r"blk\.(\d{1,9})(\..+?)(\.weight|\.bias|\.scale)?", name)
    return bool(found and int(found[1]) < layers and "blk.{bid}" + found[2] in gguf.TENSOR_NAMES.values())
