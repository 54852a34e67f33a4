"""Models whose files or folders have been edited."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import gguf as gguf_package
import numpy as np
import safetensors.torch

import puna
from puna import gguf
from puna.quant import FORMATS
from support import relative_error


def loaded_with(path, metadata=(), tensors=(), edited=None, **settings):
    """Both are dicts of replacements, in which None removes. The tensors are arrays or whole, and the file must be F32.

    `edited` is the file that they apply to, if it is not the model's own.
    """
    file = gguf.read(edited or path)
    read = gguf.read
    f32 = FORMATS["F32"]
    made = {
        name: gguf.Tensor(name, x.shape, f32, x.astype(np.float32).ravel().view(np.uint8))
        if isinstance(x, np.ndarray)
        else x
        for name, x in dict(tensors).items()
    }
    changed = replace(file, metadata=gguf.Metadata(_with(file.metadata, metadata)), tensors=_with(file.tensors, made))
    with mock.patch.object(gguf, "read", lambda asked: changed if Path(asked) in file.paths else read(asked)):
        return puna.load(path, **{"threads": 1} | settings)


def agrees(model, **edits):
    """Whether a tiny model still gives its oracle's logits."""
    with loaded_with(model.gguf, **edits) as loaded:
        return relative_error(loaded.logits(model.tokens), model.expected) < 1e-3


def arrays(path):
    return {name: t.format.decode(t.data).reshape(t.shape) for name, t in gguf.read(path).tensors.items()}


def dequantized(path):
    """A file's tensors as the gguf package decodes them, times their second scales if they have any."""
    tensors = {t.name: gguf_package.dequantize(t.data, t.tensor_type) for t in gguf_package.GGUFReader(path).tensors}
    for name in [name for name in tensors if name.endswith(".scale")]:
        weight = name.removesuffix("scale") + "weight"
        if weight in tensors and tensors[weight].ndim > 1:
            tensors[weight] = tensors[weight] * tensors.pop(name).reshape(*tensors[weight].shape[:-2], 1, 1)
    return tensors


def disturbed(values, random):
    return values + random.choice(np.float32([-0.1, 0.1]), values.shape)


def reconverted(model, parent, tensors=dict, config=dict, **settings):
    """The F32 file of a copy of the model's folder, whose PyTorch tensors and config have passed through these.

    `settings` replace those of the config, and None removes one.
    """
    folder = shutil.copytree(model.folder, parent / "copy")
    weights = folder / "model.safetensors"
    stated = folder / "config.json"
    safetensors.torch.save_file(tensors(safetensors.torch.load_file(model.folder / weights.name)), weights)
    changed = config(json.loads(stated.read_text())) | settings
    stated.write_text(json.dumps({key: value for key, value in changed.items() if settings.get(key, 0) is not None}))
    return puna.convert(folder, parent / "copy.gguf", "f32")[0]


def _with(entries, changes):
    return {key: value for key, value in {**entries, **dict(changes)}.items() if value is not None}
