"""Loading a model as if its file had been edited."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import puna
from puna import gguf
from puna.quant import FORMATS


def loaded_with(path, metadata=(), tensors=(), edited=None, **settings):
    """Both are dicts of replacements, in which None removes. The tensors are arrays or whole, and the file must be F32.

    `edited` is the file that they apply to, if it is not the model's own.
    """
    file, read, f32 = gguf.read(edited or path), gguf.read, FORMATS["F32"]
    made = {
        name: gguf.Tensor(name, x.shape, f32, x.astype(np.float32).ravel().view(np.uint8))
        if isinstance(x, np.ndarray)
        else x
        for name, x in dict(tensors).items()
    }
    changed = replace(file, metadata=gguf.Metadata(_with(file.metadata, metadata)), tensors=_with(file.tensors, made))
    with mock.patch.object(gguf, "read", lambda asked: changed if Path(asked) in file.paths else read(asked)):
        return puna.load(path, **settings)


def _with(entries, changes):
    return {key: value for key, value in {**entries, **dict(changes)}.items() if value is not None}
