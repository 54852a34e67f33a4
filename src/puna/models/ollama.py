"""The steps by which a family gives llama.cpp's names to a file that Ollama converted itself.

Each family that needs them registers a function with `@from_ollama`, and `model_file.read_model` applies it.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from puna.errors import ModelFileError
from puna.gguf import Metadata, Tensor

Tensors = dict[str, Tensor]

TOKENIZER = "tokenizer.ggml."
VISION = ("v.", "mm.")  # how the names of an image encoder's tensors start
KV_HEADS = "attention.head_count_kv"
_ARCHITECTURE = "general.architecture"


class Translation:
    """A file whose names are being changed. Keys are given without the architecture's name in front."""

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        self.values = dict(metadata)
        self.tensors = dict(tensors)
        self.embedded: Tensors = {}

    @property
    def metadata(self) -> Metadata:
        return Metadata(self.values)

    def key(self, name: str) -> str:
        return f"{self.values[_ARCHITECTURE]}.{name}"

    def has(self, *names: str) -> bool:
        return any(self.key(name) in self.values for name in names)

    def count(self, name: str) -> int:
        return self.metadata.integer(self.key(name), low=0)

    def set(self, name: str, value: Any) -> None:
        self.values[self.key(name)] = value

    def default(self, name: str, value: Any) -> None:
        if value is not None:
            self.values.setdefault(self.key(name), value)

    def alias(self, theirs: str, ours: str) -> None:
        self.default(ours, self.values.get(self.key(theirs)))

    def rows(self, tensor: str) -> int | None:
        shape = self.tensors[tensor].shape if tensor in self.tensors else ()
        return shape[-2] if len(shape) > 1 else None

    def take_rows(self, tensor: str, start: int, end: int, name: str) -> None:
        table = self.tensors[tensor]
        if len(table.shape) != 2:
            raise ModelFileError(f"the tensor {tensor} has the shape {table.shape}; download the model again")
        data = table.data.reshape(table.shape[-2], -1)[start:end].ravel()
        self.tensors[name] = replace(table, name=name, shape=(end - start, table.shape[-1]), data=data)

    def rename_architecture(self, architecture: str) -> None:
        old = self.key("")
        moved = {f"{architecture}.{key.removeprefix(old)}": v for key, v in self.values.items() if key.startswith(old)}
        self.values = moved | {key: value for key, value in self.values.items() if not key.startswith(old)}
        self.values[_ARCHITECTURE] = architecture

    def rename(self, pattern: str, replacement: str) -> None:
        """A tensor whose new name is taken keeps its own, for the model to refuse."""
        for old in list(self.tensors):
            if (new := re.sub(pattern, replacement, old)) not in self.tensors:
                self.tensors[new] = replace(self.tensors.pop(old), name=new)

    def set_aside(self, *prefixes: str) -> bool:
        """Move these tensors out of the language model. Returns whether there were any."""
        names = [name for name in self.tensors if name.startswith(prefixes)]
        self.embedded |= {name: self.tensors.pop(name) for name in names}
        return bool(names)

    def add_mtp_layer(self) -> str | None:
        """Add a last layer for the multi-token prediction head under `mtp.`, if there is one. Returns its prefix."""
        if self.has("nextn_predict_layers") and any(".nextn." in name for name in self.tensors):
            return None
        if not any(name.startswith("mtp.layers.0.") for name in self.tensors):
            return None
        layers = len({name.split(".")[1] for name in self.tensors if name.startswith("blk.")})
        self.set("block_count", layers + 1)
        self.set("nextn_predict_layers", 1)
        for name in (KV_HEADS, "feed_forward_length"):
            if isinstance(self.values.get(self.key(name)), np.ndarray):
                sizes = self.metadata.integers(self.key(name))[:layers]
                self.set(name, np.append(sizes, sizes.max(initial=0)))
        self.rename(r"^(mtp\.layers\.\d+)\.\w+\.experts\.(\d+)\.(gate|up|down)_proj\.", r"\1.ffn_\3_exps.\2.")
        return f"blk.{layers}."

    def default_pretokenizer(self, name: str) -> None:
        if self.metadata.text(TOKENIZER + "pre", "") in ("", "default"):
            self.values[TOKENIZER + "pre"] = name

    def trim_vocabulary(self, size: int | None) -> None:
        """Ollama also lists the tokens for images and sound, which have no rows."""
        for key in (TOKENIZER + name for name in ("tokens", "scores", "token_type")):
            if isinstance(self.values.get(key), list | np.ndarray):
                self.values[key] = self.values[key][:size]

    def pad_rope_sections(self, name: str) -> None:
        sections = self.metadata.integers(self.key(name), None)
        if sections is not None and len(sections) == 3:
            self.set("rope.dimension_sections", np.append(sections, 0))

    def alias_yarn_betas(self) -> None:
        for end in ("beta_fast", "beta_slow"):
            self.alias(f"rope.scaling.{end}", f"rope.scaling.yarn_{end}")
