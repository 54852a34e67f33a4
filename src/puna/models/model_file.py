"""Reads a model's GGUF file with llama.cpp's names for its keys and tensors, even if Ollama converted it."""

import os
from dataclasses import replace

from puna import gguf
from puna.models import registry
from puna.models.ollama import Translation


def read_model(path: str | os.PathLike[str]) -> gguf.ModelFile:
    """Open a model, given its file or any of its shards."""
    return translated(gguf.read(path))


def read_model_metadata(path: str | os.PathLike[str]) -> gguf.Metadata:
    """Only the metadata, without the changes that depend on which tensors the file has."""
    return translated(gguf.ModelFile((), gguf.read_metadata(path), {})).metadata


def translated(file: gguf.ModelFile) -> gguf.ModelFile:
    """The tensors that llama.cpp would keep in another file, such as an image encoder's, move to `embedded`."""
    architecture = file.metadata.get("general.architecture")
    translate = registry.translator(architecture) if isinstance(architecture, str) else None
    if translate is None:
        return file
    translation = Translation(file.metadata, file.tensors)
    translate(translation)
    embedded = file.embedded | translation.embedded
    return replace(file, metadata=translation.metadata, tensors=translation.tensors, embedded=embedded)
