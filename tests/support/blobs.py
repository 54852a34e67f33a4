"""Turning a converted model into the file that Ollama would have made of it."""

import re
from typing import NamedTuple

import numpy as np

from puna.gguf import read
from support.stores import write_gguf


class Blob(NamedTuple):
    """A file on its way to Ollama's form. Keys lack the architecture's prefix, and the tokenizer's lack theirs."""

    keys: dict
    tokenizer: dict
    tensors: dict

    @classmethod
    def of(cls, path):
        file = read(path)

        def under(prefix):
            entries = ((key.removeprefix(prefix), v) for key, v in file.metadata.items() if key.startswith(prefix))
            return {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in entries}

        tensors = {name: t.format.decode(t.data).reshape(t.shape) for name, t in file.tensors.items()}
        return cls(under(file.metadata["general.architecture"] + "."), under("tokenizer.ggml."), tensors)

    def rename(self, names):
        for ours, theirs in names.items():
            found = [(entries, key) for entries in (self.keys, self.tensors) for key in entries if re.search(ours, key)]
            assert found, ours
            for entries, key in found:
                entries[re.sub(ours, theirs, key)] = entries.pop(key)

    def drop(self, *keys):
        for key in keys:
            del self.keys[key]

    def add_media_token(self):
        for key in self.tokenizer.keys() & {"tokens", "scores", "token_type"}:
            self.tokenizer[key].append("<image_soft_token>" if key == "tokens" else self.tokenizer[key][-1])

    def write(self, folder, architecture):
        metadata = {f"{architecture}.{key}": value for key, value in self.keys.items()}
        metadata |= {f"tokenizer.ggml.{key}": value for key, value in self.tokenizer.items()}
        return write_gguf(folder / "blob.gguf", architecture, metadata, self.tensors)
