"""The sound files that are mutated, all made from the tests' tiny models."""

import shutil

import numpy as np
from support import vision_models
from support.adapters import TEXT, adapted
from support.tiny import DECODERS, GENERATORS, VARIANTS, long, tiny

import puna
from fuzz.case import SETTINGS
from puna.gguf.imatrix_file import read as read_imatrix


def make_all(folder):
    make(folder, VARIANTS, vision_models.VARIANTS)


def make(folder, families, seeing):
    for name in ("models", "projectors", "folders", "adapters", "states", "imatrices", "logits"):
        (folder / name).mkdir(parents=True)
    for name in families:
        _add_model(folder, name, tiny(name))
        if name in DECODERS:
            _add_adapters(folder, name)
        if name in GENERATORS:
            with puna.load(tiny(name).gguf, **SETTINGS) as model:
                model.save_state(folder / "states" / name, list(range(5, 80)))
    for name in seeing:
        _add_model(folder, f"seeing-{name}", vision_models.vision_model(name))
        shutil.copy(vision_models.vision_model(name).projector, folder / "projectors" / f"seeing-{name}")
    shutil.copy(long("llama").gguf, folder / "chat.gguf")
    vision_models.picture(21, 13).save(folder / "picture.png")
    _add_measures(folder)


def _add_model(folder, name, model):
    shutil.copy(model.gguf, folder / "models" / name)
    shutil.copytree(model.folder, folder / "folders" / name)


def _add_adapters(folder, name):
    lora = adapted(tiny(name))
    shutil.copy(lora.gguf, folder / "adapters" / f"{name}.lora")
    shutil.copytree(lora.folder, folder / "adapters" / f"{name}.peft")
    puna.control_vector(tiny(name).gguf, ["the sky"], ["a dog"], folder / "adapters" / f"{name}.vector", **SETTINGS)


def _add_measures(folder):
    with puna.load(folder / "chat.gguf", **SETTINGS) as model:
        puna.imatrix(model, TEXT, folder / "imatrices" / "gguf", context=32, chunks=1)
        for form in ("puna", "llama.cpp"):
            puna.perplexity(model, TEXT, context=8, chunks=2, save=folder / "logits" / form, save_format=form)
    entries = read_imatrix(folder / "imatrices" / "gguf").entries
    old = [np.int32(len(entries))]
    for name, (sums, _) in entries.items():
        old += [np.int32(len(name)), name.encode(), np.int32([1, sums.size]), sums]
    (folder / "imatrices" / "dat").write_bytes(
        b"".join(part if type(part) is bytes else part.tobytes() for part in old)
    )
