"""Turns a PEFT folder into llama.cpp's adapter file.

The family's own converter is run on the changes as if they were weights, so they are renamed, reordered, split and
scaled as the weights were. All of that is linear, so what comes out still has a low rank, and is factored again.
"""

import logging
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from puna.errors import ModelFileError, ModelNotFoundError, PunaError, RequestError, UnsupportedError
from puna.files import check_output
from puna.gguf.adapters import is_table
from puna.gguf.lazy_tensor import Array, LazyTensor
from puna.gguf.writer import Progress, write_file
from puna.models.checkpoint import Checkpoint
from puna.models.model_file import read_model_metadata
from puna.models.settings import JsonConfig, Real
from puna.nn import Config
from puna.workshop.convert import peft
from puna.workshop.convert.folder import find_converter
from puna.workshop.convert.tensor_names import with_gguf_names

# Families whose matrices are converted by what their GGUF files also state, so that no config.json is needed.
_SELF_DESCRIBING = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "gemma": "GemmaForCausalLM",
    "gemma3": "Gemma3ForCausalLM",
}
FLOATS: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_NOT_FOR_TEXT = re.compile(r"vision|visual|audio|multi_modal|pooler")  # no result for a text depends on these
_T5_ENDS = re.compile(r"shared|embed_tokens|lm_head")  # which GGUF joins and scales by what else a checkpoint has
_MOST_LAYERS = 1024
_SPARE_PROBES = 8  # beyond the rank, so that random ones surely span a matrix's range


class _Changes(Checkpoint):
    """A checkpoint of only the weights that change. The others, which converters may ask for, are empty."""

    def tensor(self, name: str) -> LazyTensor:
        return self.tensors.get(name, LazyTensor((1, 1), partial(np.zeros, (1, 1))))


def sources(folder: Path, base: Path | None = None) -> list[Path]:
    """The files on this machine that conversion may read."""
    own = [folder / name for name in (peft.CONFIG, peft.WEIGHTS, "config.json")]
    return list(filter(os.path.isfile, [*own, base, base / "config.json"] if base else own))


def convert_adapter(
    folder: Path,
    out: Path,
    type: str | None = None,
    progress: Progress | None = None,
    base: Path | None = None,
    search: bool = True,
) -> list[Path]:
    """`base` is the model's folder or GGUF file. With `search`, the model that the adapter names may stand in."""
    if (type := (type or "f32").upper()) not in FLOATS:
        raise UnsupportedError(f"cannot convert an adapter to {type!r}; choose one of {', '.join(FLOATS)}")
    settings = peft.read_settings(folder)
    config = _base_config(settings, base, search)
    check_output(out, [config.path, *sources(folder, base)])
    architecture, factors = _converted(peft.read_changes(settings, config), config, progress)
    alpha = settings.get("lora_alpha", Real) or 1.0
    tensors = {}
    for name, (left, right) in factors.items():
        left = left * (left.shape[-1] / alpha)  # readers multiply by the inverse
        for half, values in zip("ab", (left, right.T) if is_table(name) else (right, left)):
            tensors[f"{name}.lora_{half}"] = LazyTensor(values.shape, partial(in_floats, name, values, type), type)
    metadata = {"general.architecture": architecture, "general.type": "adapter", "general.name": folder.resolve().name}
    return write_file(out, metadata | {"adapter.type": "lora", "adapter.lora.alpha": float(alpha)}, tensors)


def in_floats(name: str, values: Array, type: str) -> Array:
    if not np.abs(values).max() <= (np.finfo(np.float16).max if type == "F16" else 1e38):
        raise ModelFileError(f"the adapter gives {name} values that are not finite or too large for {type}")
    return values.astype(FLOATS[type])


def _base_config(settings: JsonConfig, base: Path | None, search: bool) -> JsonConfig:
    if base and not base.exists():
        raise ModelNotFoundError(f"there is nothing at {base}; give the base model's folder or GGUF file")
    for folder in (base, settings.path.parent):
        if folder and (folder / "config.json").is_file():
            return JsonConfig.read(folder / "config.json")
    if base and (config := _config_in(base)):
        return config
    if search and (name := settings.get("base_model_name_or_path", str, "")):
        with suppress(OSError, ValueError):
            return JsonConfig.read(_config_of(name, settings.get("revision", str, None)))
    raise ModelNotFoundError(
        f"converting the adapter {settings.path.parent.name} needs its base model's config.json, which was not found;"
        f" put that file beside {peft.CONFIG}"
    )


def _config_in(path: Path) -> JsonConfig | None:
    metadata = read_model_metadata(path)
    c = Config(metadata, metadata.text("general.architecture"))
    if c.architecture not in _SELF_DESCRIBING or c.key("expert_count") in metadata:
        return None
    sizes = {
        "num_hidden_layers": c.blocks,
        "max_position_embeddings": c.context,
        "vocab_size": c.vocabulary,
        "hidden_size": c.width,
        "intermediate_size": c.ffn_width,
        "num_attention_heads": c.heads,
        "head_dim": c.key_width,
    }
    return JsonConfig(path, {"architectures": [_SELF_DESCRIBING[c.architecture]], **sizes})


def _config_of(name: str, revision: str | None) -> Path:
    if os.path.isdir(name):
        return Path(name) / "config.json"

    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "config.json", revision=revision))


def _converted(
    changes: dict[str, peft.LoraDelta], config: JsonConfig, progress: Progress | None
) -> tuple[str, dict[str, tuple[Array, Array]]]:
    """The architecture, and the two factors of each change, by its GGUF name."""
    loaded: list[str] = []

    def dense(name: str) -> Array:
        loaded.append(name)
        return np.matmul(*changes[name].factors())

    given = {name: LazyTensor(change.shape, partial(dense, name)) for name, change in changes.items()}
    untouched = {tensor: name for name, tensor in given.items()}
    results = {}
    architecture, tensors = _rewritten(given, config)
    for done, (name, tensor) in enumerate(tensors.items(), 1):
        start = len(loaded)
        if tensor in untouched:
            loaded.append(untouched[tensor])
            results[name] = changes[loaded[-1]].factors()
        elif (values := tensor.load()).size and loaded[start:]:
            results[name] = _factored(name, values, max(changes[source].rank for source in loaded[start:]))
        if progress:
            progress(done, len(tensors))
    _check_left_out(changes.keys() - loaded)
    return architecture, results


def _rewritten(given: dict[str, LazyTensor], config: JsonConfig) -> tuple[str, dict[str, LazyTensor]]:
    architecture, rewrite = find_converter(config)
    if architecture == "t5" and any(map(_T5_ENDS.search, given)):
        raise UnsupportedError("the adapter changes a T5 model's embeddings or head; merge it with PEFT")
    # Converters take a checkpoint that has fewer tensors than layers for a damaged one.
    padding = {f"padding {i}": LazyTensor((1,), partial(np.zeros, 1)) for i in range(_MOST_LAYERS)}
    model = _Changes(config.path.parent, config, given | padding)
    try:
        rewrite(model)
        model.drop("^padding ")
        architecture = model.architecture or architecture
        return architecture, with_gguf_names(model, architecture)
    except PunaError as error:
        raise RequestError(f"the adapter cannot be converted for this {architecture} model: {error}") from error


def _check_left_out(names: set[str]) -> None:
    if needed := [name for name in names if not _NOT_FOR_TEXT.search(name)]:
        raise UnsupportedError(f"the adapter changes {min(needed)[:200]!r}, which has no place in the GGUF model")
    if names:
        logging.getLogger("puna").warning("the changes to %s (and %d more) are left out", min(names), len(names) - 1)


def _factored(name: str, values: Array, rank: int) -> tuple[Array, Array]:
    """A basis of the range of a matrix, or of each in a stack, and the matrix in that basis."""
    probes = np.random.default_rng(0).standard_normal((values.shape[-1], rank + _SPARE_PROBES), np.float32)
    if values.ndim > 1:
        basis, lengths, _ = np.linalg.svd(values @ probes, full_matrices=False)
        if (lengths[..., rank:] <= 1e-4 * lengths[..., :1]).all():
            return basis[..., :rank], basis[..., :rank].swapaxes(-1, -2) @ values
    raise UnsupportedError(f"the change to {name} is not of rank {rank} in the GGUF model; merge it with PEFT")
