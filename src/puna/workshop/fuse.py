"""Adds LoRA adapters into a copy of a model's weights."""

import os
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np

from puna import gguf
from puna.api.adapters import Adapters, located, opened, stored_with
from puna.api.loading import Name, Progress
from puna.errors import RequestError, UnsupportedError
from puna.gguf.adapters import EMBEDDINGS, HEAD, Lora, Pair, is_table, second_scales
from puna.gguf.lazy_tensor import Array, LazyTensor
from puna.gguf.writer import rewrite
from puna.models.model_file import read_model
from puna.store import resolve
from puna.validation import check_path
from puna.workshop.convert.adapter import FLOATS, in_floats

_CHUNK = 1 << 22  # numbers worked on at a time


def fuse(model: Name, adapters: Adapters, out: Name, *, progress: Progress | None = None) -> None:
    """Write a copy of a model whose weights include these LoRA adapters, and any that it is stored with."""
    check_path(out, "out")
    source = resolve(model, progress)
    files = {opened(adapter): adapter for adapter in stored_with(source) + located(adapters, model, progress)}
    scales = {file: adapter.scale for file, adapter in files.items() if isinstance(file, Lora)}
    if len(scales) < len(files):
        raise RequestError("a control vector changes no weight, so it cannot be fused; give it to the model at load")
    if not scales:
        raise RequestError("there is nothing to fuse; give an adapter")
    _write_fused(read_model(source.path), scales, out, progress)


def _write_fused(
    model: gguf.ModelFile, scales: Mapping[Lora, float], out: str | os.PathLike[str], progress: Progress | None
) -> None:
    """A quantized matrix that changes becomes F16, since rounding it as before would lose much of the change."""
    changes: dict[str, list[Pair]] = defaultdict(list)
    for lora, scale in scales.items():
        lora.check_architecture(model.metadata.text("general.architecture"))
        for name in lora.pairs:
            if name in (EMBEDDINGS, HEAD) and _is_tied(model):
                raise UnsupportedError(
                    f"{lora.path} changes {name}, but the model has one matrix for its embeddings and its head;"
                    " use the adapter without fusing it"
                )
            if name not in model.tensors:
                raise lora.misplaced(name)
            pair = lora.pair_for(name, model.tensors[name])
            changes[name].append(pair._replace(factor=pair.factor * scale))
    tensors = {}
    for name, pairs in changes.items():
        weight = model.tensors[name]
        type = "F16" if weight.format.quantized else weight.format.name
        tensors[name] = LazyTensor(weight.shape, partial(_fused, model, weight, pairs, type), type)
    rewrite(model, out, tensors=tensors, progress=progress, inputs=[lora.path for lora in scales])


def _is_tied(model: gguf.ModelFile) -> bool:
    """A model that pools has no head."""
    pools = model.metadata.integer(f"{model.metadata.text('general.architecture')}.pooling_type", 0)
    return HEAD not in model.tensors and not pools


@np.errstate(all="ignore")  # a result that is not finite is refused
def _fused(model: gguf.ModelFile, weight: gguf.Tensor, pairs: list[Pair], type: str) -> Array:
    rows, depth = (1, *weight.shape)[-2:]
    stored = weight.data.reshape(-1, rows, depth // weight.format.block * weight.format.size)
    factors = [_factors(weight, pair, len(stored)) for pair in pairs]
    left = np.concatenate([f[0] for f in factors], 2)
    right = np.concatenate([f[1] for f in factors], 1)
    if (later := second_scales(weight, model.tensors)) is not None:
        left /= later[:, None, None]
    result = np.empty((len(stored), rows, depth), FLOATS[type])
    step = max(1, _CHUNK // depth)
    for expert in range(len(stored)):
        for part in (np.s_[expert, start : start + step] for start in range(0, rows, step)):
            result[part] = in_floats(weight.name, weight.format.decode(stored[part]) + left[part] @ right[expert], type)
    return result


def _factors(weight: gguf.Tensor, pair: Pair, experts: int) -> tuple[Array, Array]:
    a, b = (t.format.decode(t.data).reshape(experts, *t.shape[-2:]) for t in (pair.a, pair.b))
    return (a * pair.factor, b.swapaxes(1, 2)) if is_table(weight.name) else (b * pair.factor, a)
