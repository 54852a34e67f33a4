"""Where a projector comes from."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from support.edits import arrays, loaded_with, reconverted
from support.tiny import tiny
from support.vision_models import vision_model

import puna
from puna import gguf, store
from puna.models.vision import registry
from puna.store import sidecars


@pytest.fixture
def model():
    return vision_model("smolvlm")


def logits(model, loaded):
    with loaded:
        return loaded.logits(model.prompt, images=model.images)


@pytest.mark.parametrize(
    ("name", "others", "found"),
    [
        ("SmolVLM-256M-Instruct-Q8_0", ["mmproj-SmolVLM-256M-Instruct-f16", "mmproj-SmolVLM-500M-Instruct-f16"], 0),
        ("gemma-3-4b-it-UD-Q4_K_XL", ["mmproj-BF16", "mmproj-F16", "gemma-3-4b-it-Q8_0"], 1),
        ("Qwen2.5-VL-7B.IQ4_XS", ["Qwen2.5-VL-7B.mmproj-Q8_0", "llama"], 0),
        ("big-Q4_K_M-00001-of-00002", ["MMPROJ-model-f16", "big-Q4_K_M-00002-of-00002"], 0),
        ("model", ["mmproj-f16", "mmproj-model"], 1),
        ("SmolLM2-135M-Q8_0", ["mmproj-SmolVLM-256M-Instruct-f16"], None),
    ],
)
def test_the_names_that_publishers_give(tmp_path, name, others, found):
    paths = [tmp_path / f"{stem}.gguf" for stem in (name, *others)]
    for path in paths:
        path.touch()
    assert sidecars.projectors(paths[0]) == ([] if found is None else [paths[1 + found]])


def test_among_other_models_a_nameless_one_must_fit(model, tmp_path):
    sources = {"seeing": model.gguf, "wider": tiny("llama", wide=True).gguf, "mmproj-F16": model.projector}
    seeing, wider, projector = (shutil.copy(path, tmp_path / f"{name}.gguf") for name, path in sources.items())
    assert (sidecars.projectors(seeing), sidecars.projectors(wider)) == ([projector], [])
    with pytest.raises(puna.ModelFileError, match="projector of another model"):
        puna.load(wider, projector=projector)


def test_one_that_cannot_be_used_leaves_the_text_model(model, caplog):
    with loaded_with(model.gguf, {"clip.projector_type": "periscope"}, edited=model.projector) as loaded:
        assert "cannot take images" in caplog.text and "periscope" in caplog.text
        assert not loaded.sees and loaded.generate("Why", max_tokens=1).tokens


@pytest.mark.parametrize("name", ["qwen2.5vl", "qwen3vl", "gemma3", "mistral3", "llama4"])
def test_a_folder_without_its_processor_gets_the_familys_colours(name, tmp_path):
    model = vision_model(name)
    folder = shutil.copytree(model.folder, tmp_path / "model", ignore=shutil.ignore_patterns("*processor*"))
    metadata = gguf.read(puna.convert(folder, tmp_path / "model.gguf")[1]).metadata
    for key in ("image_mean", "image_std"):
        assert metadata[f"clip.vision.{key}"] == pytest.approx(getattr(model.image_processor, key))


def test_a_folder_without_its_encoders_weights_gives_the_text_model(tmp_path, caplog):
    def text_only(tensors):
        return {name: x for name, x in tensors.items() if "visual" not in name}

    path = reconverted(vision_model("qwen3.5"), tmp_path, text_only)
    assert list(tmp_path.glob("*.gguf")) == [path] and "only its text model" in caplog.text


def test_early_files_swap_the_feed_forward_matrices(model):
    swapped = {
        name.replace(old, new): values
        for name, values in arrays(model.projector).items()
        for old, new in [("ffn_up", "ffn_down"), ("ffn_down", "ffn_up")]
        if old in name
    }
    early = loaded_with(model.gguf, tensors=swapped, edited=model.projector)
    assert np.array_equal(logits(model, early), logits(model, puna.load(model.gguf)))


def test_a_folder_and_a_stored_model_keep_theirs(model):
    stored = store.create_from_modelfile("seeing", f"FROM {model.folder}", model.folder)
    assert "vision" in store.show(stored).capabilities
    expected = logits(model, puna.load(model.gguf))
    for name in (model.folder, "seeing"):
        assert np.array_equal(logits(model, puna.load(name)), expected)
    store.delete("seeing")


def test_it_is_planned_for_but_compiled_only_for_an_image(model, tmp_path):
    with_it = puna.fit(model.gguf)
    without = puna.fit(shutil.copy(model.gguf, tmp_path))
    assert with_it.weights > without.weights and with_it.scratch > without.scratch
    with puna.load(model.gguf) as loaded:
        loaded.generate("Why", max_tokens=1)
        assert not loaded._runtime.engine._scheduler.runner.encoder_runner._compiled


def test_an_encoder_within_the_models_own_file(model, tmp_path, monkeypatch):
    text = gguf.read(shutil.copy(model.gguf, tmp_path))
    projector = gguf.read(model.projector)
    keys = {key.replace("clip.", "llama."): value for key, value in projector.metadata.items() if ".vision." in key}
    tensors = {name.replace(".ln1.", ".layer_norm1."): tensor for name, tensor in projector.tensors.items()}
    combined = replace(text, metadata=gguf.Metadata({**text.metadata, **keys}), embedded=tensors)
    expected = logits(model, puna.load(model.gguf))
    monkeypatch.setattr(gguf, "read", lambda path: combined)
    assert not puna.load(text.path).sees
    translator = registry.Translator("idefics3", lambda draft: draft.rename(r"\.layer_norm1\.", ".ln1."))
    monkeypatch.setitem(registry._translators, "llama", translator)
    assert np.array_equal(logits(model, puna.load(text.path)), expected)
