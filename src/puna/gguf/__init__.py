"""GGUF files: a reader that trusts nothing in them, and the one writer."""

from puna.gguf.mapping import fetch
from puna.gguf.metadata import Metadata
from puna.gguf.reader import ModelFile, Tensor, read, read_metadata

__all__ = ["Metadata", "ModelFile", "Tensor", "fetch", "read", "read_metadata"]
