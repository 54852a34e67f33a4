"""Loading a model as if its file had been edited."""

from dataclasses import replace
from unittest import mock

import numpy as np

import puna
from puna import gguf


def loaded_with(path, metadata=(), tensors=(), **settings):
    """Both are dicts of replacements, in which None removes. The tensors are arrays, and the file must be F32."""
    file = gguf.read(path)
    f32 = file.tensors["token_embd.weight"].format
    made = {
        name: None if x is None else gguf.Tensor(name, x.shape, f32, x.astype(np.float32).ravel().view(np.uint8))
        for name, x in dict(tensors).items()
    }
    edited = replace(file, metadata=gguf.Metadata(_with(file.metadata, metadata)), tensors=_with(file.tensors, made))
    with mock.patch.object(gguf, "read", return_value=edited):
        return puna.load(path, **settings)


def _with(entries, changes):
    return {key: value for key, value in {**entries, **dict(changes)}.items() if value is not None}
