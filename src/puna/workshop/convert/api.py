"""Turns a Hugging Face folder into a GGUF file, and a projector if the model takes images, one tensor at a time."""

import logging
import os
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from puna.errors import ModelFileError, ModelNotFoundError, RequestError
from puna.files import check_output
from puna.gguf.writer import Progress
from puna.models.checkpoint import Checkpoint
from puna.models.registry import draft_forward
from puna.models.sentence_settings import SentenceSettings
from puna.models.settings import JsonConfig, Real, Whole
from puna.models.vision import registry as vision
from puna.validation import check_callback, check_each, check_optional_paths, check_path
from puna.workshop.convert import peft
from puna.workshop.convert.adapter import convert_adapter
from puna.workshop.convert.folder import find_converter, read_weights, sources
from puna.workshop.convert.output import write
from puna.workshop.convert.scaled import repacked
from puna.workshop.convert.schemes import read_scheme
from puna.workshop.convert.tensor_names import with_gguf_names
from puna.workshop.convert.vocabulary import describe_vocabulary
from puna.workshop.quantize.mixes import Mix, find_mix

log = logging.getLogger("puna")

_UNPREFIXED = ("tokenizer.", "diffusion.")
_SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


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
    check_path(folder, "folder")
    check_path(out, "out")
    check_optional_paths(base=base)
    check_each(str | None, type=type, name=name)
    check_callback(progress)
    folder = Path(folder)
    out = Path(out)
    if peft.is_adapter(folder):
        return convert_adapter(folder, out, type, progress, None if base is None else Path(base))
    if base is not None:
        raise RequestError(f"only an adapter has a base, and {folder} has no {peft.CONFIG}; leave it out")
    asked = None if type is None else find_mix(type)
    _check_paths(folder, out)
    config = JsonConfig.read(folder / "config.json")
    architecture, rewrite = find_converter(config)
    tensors, stored = read_weights(folder, read_scheme(config))
    model = Checkpoint(folder, config, tensors, name=name or folder.resolve().name)
    projector = _projector(Checkpoint(folder, JsonConfig.read(config.path), dict(tensors), name=model.name))
    rewrite(model)
    if "pooling_type" in model.metadata:
        model.metadata |= SentenceSettings.from_folder(folder).metadata(model.metadata["context_length"])
    architecture = model.architecture or architecture
    model.tensors = with_gguf_names(model, architecture)
    if type is None:
        model.tensors = repacked(model.tensors)
    mix = asked or find_mix(stored)
    metadata = _metadata(model, architecture, config)
    # The projector comes first, so that a job which is cut short never leaves a model without it.
    beside = [_write_projector(projector, model, out, mix, progress)] if projector else []
    write(out, architecture, metadata, model.tensors, mix, progress)
    return [out, *beside]


def _metadata(model: Checkpoint, architecture: str, config: JsonConfig) -> dict[str, Any]:
    """`config` is the whole of config.json, of which the model may have kept only the text's section."""
    generation = JsonConfig.read(model.folder / "generation_config.json", optional=True)
    return {
        "general.type": "model",
        "general.name": model.name,
        **_sampling_defaults(generation),
        **{key if key.startswith(_UNPREFIXED) else f"{architecture}.{key}": v for key, v in model.metadata.items()},
        **_vocabulary(model, architecture, config, generation),
        **_four_bit_type(model),
    }


def _vocabulary(model: Checkpoint, architecture: str, config: JsonConfig, generation: JsonConfig) -> dict[str, Any]:
    """A draft that lacks embeddings or a tokenizer takes both from the model that it is trained for."""
    is_whole = "token_embd.weight" in model.tensors and (model.folder / "tokenizer.json").exists()
    if draft_forward(architecture) and not is_whole:
        return {}
    return describe_vocabulary(config, generation, _vocabulary_size(model), model.metadata.get("tokenizer.ggml.model"))


def _projector(model: Checkpoint) -> Checkpoint | None:
    """None also if the encoder's weights were taken out, as they are of some fine-tuned models."""
    config = model.config
    has_vision = "vision_config" in config and model.matching("vision|visual")
    found = vision.converter(config.get("architectures", list[str])[0]) if has_vision else None
    if "audio_config" in config or (not found and ("text_config" in config or "vision_config" in config)):
        kept = "its text model and its image encoder are" if found else "its text model is"
        log.warning("%s takes more than text; only %s converted", model.folder, kept)
    if not found:
        return None
    model.metadata |= {"has_vision_encoder": True, "projector_type": found.kind}
    found.rewrite(model)
    model.tensors = with_gguf_names(model, "clip")
    return model


def _write_projector(projector: Checkpoint, model: Checkpoint, out: Path, mix: Mix, progress: Progress | None) -> Path:
    metadata = {f"clip.{key}": value for key, value in projector.metadata.items()}
    metadata |= {"general.type": "mmproj", "general.name": model.name}
    metadata["clip.vision.projection_dim"] = model.metadata["embedding_length"]
    beside = out.with_name(f"mmproj-{out.name}")
    write(beside, "clip", metadata, projector.tensors, find_mix("Q8_0") if mix.main.quantized else mix, progress)
    return beside


def _check_paths(folder: Path, out: Path) -> None:
    if not folder.is_dir():
        raise ModelNotFoundError(f"{folder} is not a folder; give the one that holds config.json")
    if not (folder / "config.json").exists():
        raise ModelNotFoundError(f"{folder} has no config.json; give a Hugging Face model's folder, or a GGUF file")
    check_output(out, sources(folder))


def _vocabulary_size(model: Checkpoint) -> int:
    size = model.config.count("vocab_size")
    shape = model.tensor("token_embd.weight").shape
    if shape != (size, model.metadata["embedding_length"]):
        raise ModelFileError(f"the token embeddings have the shape {shape}, against {model.config.path}")
    return size


def _four_bit_type(model: Checkpoint) -> dict[str, int]:
    """Weights that were kept as FP4 give the file its type."""
    kept = {tensor.encoded for tensor in model.tensors.values()}
    types = {"MXFP4": gguf.LlamaFileType.MOSTLY_MXFP4_MOE, "NVFP4": gguf.LlamaFileType.MOSTLY_NVFP4}
    found = [int(type) for format, type in types.items() if format in kept]
    return {"general.file_type": found[-1]} if found else {}


def _sampling_defaults(generation: JsonConfig) -> dict[str, Any]:
    defaults = {ours: generation.get(theirs, Real) for theirs, ours in _SAMPLING_KEYS.items() if theirs in generation}
    if "top_k" in generation:
        # Some models write -1 for no limit, as vLLM does.
        defaults["top_k"] = np.int32(0 if generation.values["top_k"] == -1 else generation.get("top_k", Whole))
    if not generation.get("do_sample", bool, True):
        defaults["temp"] = 0.0
    return {f"general.sampling.{key}": value for key, value in defaults.items()}
