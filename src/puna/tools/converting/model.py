"""Turns a Hugging Face folder into a GGUF file, and a projector if the model sees, one tensor at a time."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from puna.errors import ModelFileError, ModelNotFoundError, RequestError, UnsupportedError
from puna.files import check_output
from puna.models.checkpoint import Checkpoint, Tensor
from puna.models.settings import Real, Settings, Whole
from puna.models.vision import registry as vision
from puna.tools.arguments import checking_arguments
from puna.tools.converting import peft
from puna.tools.converting.encoding import write
from puna.tools.converting.folder import find_converter, read_weights, sources
from puna.tools.converting.scaled import repacked
from puna.tools.converting.schemes import read_scheme
from puna.tools.converting.vocabulary import describe_vocabulary
from puna.tools.quantizing.mixes import find_mix
from puna.tools.writer import Progress

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_ARCHITECTURES["mllama"] = gguf.MODEL_ARCH.LLAMA
# How the names start that these architectures have besides those in gguf's map.
_OWN_NAMES = {"clip": r"v\.|mm\.", "mllama": r"blk\.\d+\.cross_attn_|image_embd\."}
_UNPREFIXED = ("tokenizer.", "diffusion.")
_SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


@checking_arguments
def convert(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str | None = None,
    progress: Progress | None = None,
    *,
    name: str | None = None,
    base: str | os.PathLike[str] | None = None,
) -> list[Path]:
    """Write the model in `folder` to `out`, with weights of `type` (by default, the precision they are stored in).

    Returns the files written. An image encoder goes beside `out`, with "mmproj-" before the name, in 8 bits or more.
    `progress` is called with the bytes of a file's weights written and their total. `name` defaults to the folder's.
    A PEFT folder becomes an adapter's file, by default in F32; `base` is its model's folder or GGUF file.
    """
    folder, out = Path(folder), Path(out)
    if peft.is_adapter(folder):
        from puna.tools.converting.adapter import convert_adapter

        return convert_adapter(folder, out, type, progress, None if base is None else Path(base))
    if base is not None:
        raise RequestError(f"only an adapter has a base, and {folder} has no {peft.CONFIG}; leave it out")
    asked = None if type is None else find_mix(type)
    _check_paths(folder, out)
    config = Settings.read(folder / "config.json")
    architecture, rewrite = find_converter(config)
    tensors, stored = read_weights(folder, read_scheme(config))
    model = Checkpoint(folder, config, tensors, name=name or folder.resolve().name)
    projector = _projector(Checkpoint(folder, Settings.read(config.path), dict(tensors), name=model.name))
    rewrite(model)
    architecture = model.architecture or architecture
    layers = max(model.metadata["block_count"], model.metadata.get("decoder_block_count", 0))
    model.tensors = with_gguf_names(model, architecture, layers)
    if type is None:
        model.tensors = repacked(model.tensors)

    generation = Settings.read(folder / "generation_config.json", optional=True)
    metadata = {
        "general.type": "model",
        "general.name": model.name,
        **_sampling_defaults(generation),
        **{key if key.startswith(_UNPREFIXED) else f"{architecture}.{key}": v for key, v in model.metadata.items()},
        **describe_vocabulary(config, generation, _vocabulary_size(model), model.metadata.get("tokenizer.ggml.model")),
        **_four_bit_type(model),
    }
    wanted = find_mix(stored) if asked is None else asked
    made = [out]
    if projector:  # first, so that a job which is cut short never leaves a model without it
        made.append(out.with_name(f"mmproj-{out.name}"))
        described = {f"clip.{key}": value for key, value in projector.metadata.items()}
        described |= {"general.type": "mmproj", "general.name": model.name}
        described["clip.vision.projection_dim"] = model.metadata["embedding_length"]
        fine = find_mix("Q8_0") if wanted.main.quantized else wanted
        write(made[1], "clip", described, projector.tensors, fine, progress)
    write(out, architecture, metadata, model.tensors, wanted, progress)
    return made


def _projector(model: Checkpoint) -> Checkpoint | None:
    found = (
        vision.converter(model.config.get("architectures", list[str])[0]) if "vision_config" in model.config else None
    )
    if "audio_config" in model.config or ("text_config" in model.config and not found):
        kept = "its text model and its image encoder are" if found else "its text model is"
        logging.getLogger("puna").warning("%s takes more than text; only %s converted", model.folder, kept)
    if not found:
        return None
    model.metadata |= {"has_vision_encoder": True, "projector_type": found.kind}
    found.rewrite(model)
    model.tensors = with_gguf_names(model, "clip", model.metadata["vision.block_count"])
    return model


def _check_paths(folder: Path, out: Path) -> None:
    if not folder.is_dir():
        raise ModelNotFoundError(f"{folder} is not a folder; give the one that holds config.json")
    check_output(out, sources(folder))


def with_gguf_names(model: Checkpoint, architecture: str, layers: int) -> dict[str, Tensor]:
    """The tensors under their GGUF names, layer by layer."""
    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], layers)
    renamed: dict[str, Tensor] = {}
    for theirs, tensor in model.tensors.items():
        ours = names.get_name(theirs, try_suffixes=(".weight", ".bias", ".scale"))
        # A family gives GGUF's own names to what the map lacks: fused tensors, classifiers and drafting heads.
        classifies = theirs.startswith("cls.") and "classifier.output_labels" in model.metadata
        if (
            classifies
            or (architecture in _OWN_NAMES and re.match(_OWN_NAMES[architecture], theirs))
            or (ours is None and _is_gguf_name(theirs, layers))
        ):
            ours = theirs
        if ours is None or len(tensor.shape) > 4:  # GGUF has no more axes
            raise UnsupportedError(f"the tensor {theirs!r} has no place in a {architecture} model of {layers} layers")
        if ours in renamed:
            raise ModelFileError(f"{model.folder} holds two tensors that are both {ours}")
        renamed[ours] = tensor
    order = sorted(renamed, key=lambda name: ([int(layer) for layer in re.findall(r"blk\.(\d+)", name)], name))
    return {name: renamed[name] for name in order}


def _is_gguf_name(name: str, layers: int) -> bool:
    found = re.fullmatch(r"blk\.(\d{1,9})(\..+?)(\.weight|\.bias|\.scale)?", name)
    return bool(found and int(found[1]) < layers and "blk.{bid}" + found[2] in gguf.TENSOR_NAMES.values())


def _vocabulary_size(model: Checkpoint) -> int:
    size, shape = model.config.count("vocab_size"), model.tensor("token_embd.weight").shape
    if shape != (size, model.metadata["embedding_length"]):
        raise ModelFileError(f"the token embeddings have the shape {shape}, against {model.config.path}")
    return size


def _four_bit_type(model: Checkpoint) -> dict[str, int]:
    """Weights that were kept as FP4 give the file its type."""
    kept = {tensor.encoded for tensor in model.tensors.values()}
    types = {"MXFP4": gguf.LlamaFileType.MOSTLY_MXFP4_MOE, "NVFP4": gguf.LlamaFileType.MOSTLY_NVFP4}
    found = [int(type) for format, type in types.items() if format in kept]
    return {"general.file_type": found[-1]} if found else {}


def _sampling_defaults(generation: Settings) -> dict[str, Any]:
    defaults = {ours: generation.get(theirs, Real) for theirs, ours in _SAMPLING_KEYS.items() if theirs in generation}
    if "top_k" in generation:
        # Some models write -1 for no limit, as vLLM does.
        defaults["top_k"] = np.int32(0 if generation.values["top_k"] == -1 else generation.get("top_k", Whole))
    if not generation.get("do_sample", bool, True):
        defaults["temp"] = 0.0
    return {f"general.sampling.{key}": value for key, value in defaults.items()}
