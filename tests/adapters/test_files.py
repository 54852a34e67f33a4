"""Adapters' files: where their base model is found, and what is refused."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from support import relative_error
from support.adapters import adapted, output
from support.tiny import tiny

import puna
from puna import gguf
from puna.gguf.lazy_tensor import LazyTensor
from puna.gguf.writer import rewrite

V = "blk.0.attn_v.weight"


@pytest.fixture(scope="module")
def adapter():
    return adapted(tiny("llama"))


def edited(adapter, folder, tensors=(), **settings):
    shutil.copytree(adapter.folder, folder)
    config = folder / "adapter_config.json"
    weights = folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    safetensors.numpy.save_file(safetensors.numpy.load_file(weights) | dict(tensors), weights)
    return folder


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "phi3", "gemma", "gemma3"])
def test_the_gguf_file_of_a_common_family_is_base_enough(name, tmp_path):
    adapter = adapted(tiny(name))
    puna.convert(adapter.folder, tmp_path / "out.gguf", base=adapter.base.gguf)
    assert (tmp_path / "out.gguf").read_bytes() == adapter.gguf.read_bytes()


def test_other_families_need_their_config(tmp_path):
    adapter = adapted(tiny("granite"))
    with pytest.raises(puna.ModelNotFoundError, match=r"config\.json"):
        output(adapter.base, adapters=adapter.folder)
    named = edited(adapter, tmp_path / "named", base_model_name_or_path=str(adapter.base.folder))
    shutil.copy(adapter.base.folder / "config.json", beside := edited(adapter, tmp_path / "beside"))
    for model, folder in [(adapter.base.folder, adapter.folder), (None, named), (None, beside)]:
        assert relative_error(output(adapter.base, model, adapters=folder), adapter.expected) < 1e-3


def test_a_folder_is_converted_again_once_it_changes(adapter, tmp_path):
    folder = edited(adapter, tmp_path / "copy")
    assert relative_error(output(adapter.base, adapters=folder), adapter.expected) < 1e-3
    config = folder / "adapter_config.json"
    config.write_text("\ufeff" + json.dumps(json.loads(config.read_text()) | {"lora_alpha": 3}), "utf-8")
    assert relative_error(output(adapter.base, adapters=puna.Adapter(folder, 2)), adapter.expected) < 1e-3


@pytest.mark.parametrize(("type", "error"), [("f16", 2e-3), ("BF16", 2e-2)])
def test_an_adapter_may_be_stored_in_half_precision(adapter, tmp_path, type, error):
    puna.convert(adapter.folder, out := tmp_path / "out.gguf", type, base=adapter.base.folder)
    assert {tensor.type for tensor in puna.show(out).tensors.values()} == {type.upper()}
    assert relative_error(output(adapter.base, adapters=out), adapter.expected) < error


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_next_years_idea": True}, "use_next_years_idea"),
        ({"r": 2}, "not of rank 2"),
        ({"rank_pattern": {"(": 2}}, "bad pattern"),
        ({"alpha_pattern": {"(.*.*)+x": 2}}, "intricate"),
        ({"tensors": {"model.norm.weight": np.ones(64, "f4")}}, "model.norm.weight"),
        ({"tensors": {"lm_head.lora_A.weight": np.ones((4, 64), "f4")}}, "whole pairs"),
        ({"tensors": {f"lm_head.lora_{half}.weight": np.full((4, 4), np.nan, "f4") for half in "AB"}}, "not finite"),
        ({"tensors": {f"model.odd.lora_{half}.weight": np.ones((4, 4), "f4") for half in "AB"}}, "model.odd"),
    ],
)
def test_what_plain_lora_cannot_express_is_refused_by_name(adapter, tmp_path, settings, cause):
    with pytest.raises(puna.PunaError, match=cause):
        puna.convert(edited(adapter, tmp_path / "copy", **settings), tmp_path / "out.gguf", base=adapter.base.folder)
    assert not (tmp_path / "out.gguf").exists()


def ones(*shape):
    return LazyTensor(shape, np.ones(shape, "f4").view)


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "qwen2"}, {}, "is for a 'qwen2' model"),
        ({"general.type": "model"}, {}, "neither a LoRA"),
        ({"general.type": [1, 2]}, {}, "general.type, which must be text"),
        ({"adapter.lora.alpha": 1e30}, {}, "alpha, which must be at most"),
        ({"adapter.type": "other"}, {}, "only LoRA"),
        ({"adapter.alora.invocation_tokens": [1]}, {}, "aLoRA"),
        ({}, {f"{V}.lora_a": ones(4, 32)}, "where the model needs"),
        ({}, {f"{V}.lora_a": ones(3, 64)}, "where the model needs"),
        ({}, {"x.weight.lora_a": ones(4, 64)}, "not a pair"),
        ({}, {f"blk.7.attn_v.weight.lora_{half}": ones(4, 4) for half in "ab"}, "not among"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(adapter, tmp_path, metadata, tensors, cause):
    rewrite(gguf.read(adapter.gguf), path := tmp_path / "bad.gguf", metadata=metadata, tensors=tensors)
    for use in (puna.load, lambda model, adapters: puna.fuse(model, adapters, tmp_path / "out.gguf")):
        with pytest.raises(puna.PunaError, match=cause):
            use(adapter.base.gguf, adapters=path)


@pytest.mark.parametrize(
    ("given", "cause"),
    [(3, "not int"), ({"sql": "x.gguf"}, "no 'sql'"), (puna.Adapter("x", np.inf), "scale"), ("absent", "no file")],
)
def test_a_bad_argument_is_refused(adapter, given, cause):
    with pytest.raises(puna.PunaError, match=cause):
        puna.load(adapter.base.gguf, adapters=given)
