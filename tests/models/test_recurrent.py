"""What the recurrent families need beyond the tests that all families take."""

import json
import re

import numpy as np
import pytest
import torch
from support import llama_cpp, relative_error
from support.edits import arrays, loaded_with, reconverted
from support.tiny import tiny

import puna
from puna.gguf import read
from puna.workshop.convert.api import convert


def logits(model, path=None, **edits):
    with loaded_with(path or model.gguf, **edits) as loaded:
        return loaded.logits(model.tokens)


def test_early_rwkv6_files_keep_their_shares_apart():
    model = tiny("rwkv6")
    apart = {}
    for name, values in arrays(model.gguf).items():
        if "lerp_fused" in name:
            shares = values.reshape(5, -1)
            apart |= {name: None} | {name.replace("fused", x): share for x, share in zip("wkvrg", shares)}
    np.testing.assert_array_equal(logits(model, tensors=apart), logits(model))


def test_halving_the_residual_of_rwkv6_changes_nothing(tmp_path):
    model = tiny("rwkv6")
    assert relative_error(logits(model, reconverted(model, tmp_path, rescale_every=0)), model.expected) < 1e-3


def test_rwkv7_converts_from_the_layout_of_its_original_code(tmp_path):
    def original(tensors):
        for name in [name for name in tensors if name.endswith("attn.x_r")]:
            tensors[name[:-1] + "x"] = torch.vstack([tensors.pop(name[:-1] + x)[0] for x in "rwkvag"])
        for name in [name for name in tensors if "_lora" in name]:
            number = {"0.weight": "1", "2.weight": "2", "2.bias": "0"}[name.split("lora.")[-1]]
            tensors[re.sub(r"_lora.*", number, name)] = tensors.pop(name).t().contiguous()
        return {name.replace(".layers.", ".blocks."): values for name, values in tensors.items()}

    model = tiny("rwkv7")
    path = reconverted(model, tmp_path, original, architectures=["Rwkv7ForCausalLM"], head_dim=None, head_size=32)
    np.testing.assert_array_equal(logits(model, path), logits(model))


def test_qwen35_converts_from_a_checkpoint_with_a_vision_tower(tmp_path):
    def nest(tensors):
        nested = {name.replace("model.", "model.language_model."): values for name, values in tensors.items()}
        return nested | dict.fromkeys(["model.visual.pos_embed.weight"], torch.ones(4))

    model = tiny("qwen35")
    text = json.loads((model.folder / "config.json").read_text())
    outer = {"architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": text}
    path = reconverted(model, tmp_path, nest, **dict.fromkeys(text) | outer)
    np.testing.assert_array_equal(logits(model, path), logits(model))


def test_nemotron_h_converts_from_its_first_settings(tmp_path):
    model = tiny("nemotron_h")
    first = {"hybrid_override_pattern": "M*-", "attention_head_dim": 16, "time_step_limit": [0.0, float("inf")]}
    path = reconverted(model, tmp_path, layers_block_type=None, head_dim=None, **first)
    np.testing.assert_array_equal(logits(model, path), logits(model))


@pytest.mark.parametrize("name", ["nemotron_h", "nemotron_h_moe"])
def test_nemotron_h_is_named_for_whether_it_has_experts(name):
    assert read(tiny(name).gguf).metadata["general.architecture"] == name


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("mamba2", {"time_step_limit": [0.001, 0.1]}, "time step"),
        ("falcon-h1", {"mamba_norm_before_gate": True}, "mamba_norm_before_gate"),
        ("nemotron_h", {"layers_block_type": ["mamba", "moe", "mlp"]}, "beside"),
        ("lfm2", {"layer_types": ["conv"]}, "1 of 2 layers"),
    ],
)
def test_settings_that_gguf_cannot_hold_are_refused(name, settings, cause, tmp_path):
    with pytest.raises(puna.PunaError, match=cause):
        reconverted(tiny(name), tmp_path, **settings)


def test_convolutions_that_look_ahead_are_refused():
    with pytest.raises(puna.UnsupportedError, match="look ahead"):
        loaded_with(tiny("lfm2").gguf, {"lfm2.attention.causal": False})


@pytest.mark.parametrize("name", ["lfm2", "kimi-linear", "rwkv6", "rwkv7"])
def test_a_16_bit_conversion_keeps_in_float32_what_llama_cpp_needs_so(name, tmp_path):
    model = tiny(name)
    convert(model.folder, tmp_path / "half.gguf", "f16")
    exact = llama_cpp.logits(model.gguf, model.tokens)
    assert relative_error(llama_cpp.logits(tmp_path / "half.gguf", model.tokens), exact) < 1e-2
