"""What Gemma, Mistral 3 and Llama 4 need beyond the tests that every family takes."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from support import relative_error
from support.edits import arrays, loaded_with
from support.vision_models import Model, gemma, picture, vision_model

import puna
from puna import gguf
from puna.quant import FORMATS

_SIZES = {"block_count": 2, "embedding_length": 64, "attention.head_count": 4, "patch_size": 4}
_ATTENTION = {r"(self_attn|attention)\.([qkv])_proj": r"attn_\2", r"(self_attn|attention)\.o(ut)?_proj": "attn_output"}
# What Ollama's converter writes: its keys, and its replacements in transformers' names.
_OLLAMA = {
    "gemma3": (
        {"vision.image_size": 32, "vision.attention.layer_norm_epsilon": 1e-6, "mm.tokens_per_image": 16},
        {r"vision_tower(\.vision_model)?(\.embeddings)?": "v", r"encoder\.layers": "blk", "n_weight": "n.weight"},
    ),
    "mistral3": (
        {"vision.image_size": 64, "vision.attention.key_length": 16, "spatial_merge_size": 2},
        {
            "vision_tower": "v",
            r"transformer\.layers": "blk",
            "ln_pre": "encoder_norm",
            "attention_norm": "attn_norm",
            r"feed_forward\.(\w+)_proj": r"ffn_\1",
        },
    ),
    "llama4": (
        {"vision.image_size": 32, "vision.layer_norm_epsilon": 1e-5, "vision.pixel_shuffle_ratio": 0.5},
        {
            "vision_model": "v",
            r"model\.layers": "blk",
            r"embedding\.linear": "embedding",
            "input_layernorm": "attn_norm",
            "post_attention_layernorm": "ffn_norm",
        },
    ),
}


def combine(monkeypatch, model, keys, encoder):
    """Make every file read as the language model with these keys and tensors in it too."""
    file = gguf.read(model.gguf)
    keys = {f"vision.{key}": value for key, value in _SIZES.items()} | keys
    stated = {f"{file.metadata['general.architecture']}.{key}": value for key, value in keys.items()}
    more = {name: gguf.Tensor(name, x.shape, FORMATS["F32"], x.ravel().view(np.uint8)) for name, x in encoder.items()}
    combined = replace(file, metadata=gguf.Metadata({**file.metadata, **stated}), tensors={**file.tensors, **more})
    monkeypatch.setattr(gguf, "read", lambda _: combined)


@pytest.mark.parametrize("name", _OLLAMA)
def test_ollamas_combined_files(name, monkeypatch, tmp_path):
    model = vision_model(name)
    (keys, replacements) = _OLLAMA[name]
    encoder = {}
    for tensor, values in safetensors.numpy.load_file(model.folder / "model.safetensors").items():
        for old, new in (replacements | _ATTENTION | {"multi_modal_projector": "mm"}).items():
            tensor = re.sub(old, new, tensor)
        if tensor.startswith(("v.", "mm.")):
            encoder[tensor] = values + ("soft_emb_norm" in tensor)
    combine(monkeypatch, model, keys, encoder)
    assert model.error(puna.load(shutil.copy(model.gguf, tmp_path), image_tokens=7 * 16)) < 1e-3


@pytest.mark.parametrize("name", ["gemma4-small", "gemma4-large"])
def test_ollamas_gemma_4_does_not_say_whether_it_is_causal(name, monkeypatch, tmp_path):
    model = vision_model(name)
    encoder = {key.replace("v.std", "model.vision_tower.std"): x for key, x in arrays(model.projector).items()}
    keys = {"vision.feed_forward_length": 96, "vision.attention.layer_norm_epsilon": 1e-6}
    combine(monkeypatch, model, keys, encoder | {"v.clamp_data": np.zeros(60, np.float32)})
    assert model.error(puna.load(shutil.copy(model.gguf, tmp_path), image_tokens=70)) < 1e-3


def test_llama_4_as_llama_cpp_now_converts_it():
    model = vision_model("llama4")
    norms = {name: x for name, x in arrays(model.projector).items() if ".ln2." in name}
    renamed = dict.fromkeys(norms) | {name.replace("ln2", "attn_post_norm"): x for name, x in norms.items()}
    assert model.error(loaded_with(model.gguf, tensors=renamed, edited=model.projector)) < 1e-3


def test_gemma_3s_states_may_pass_what_float16_holds():
    model = vision_model("gemma3")
    added = r"^v\..*(_embd|attn_out|ffn_down)\."
    larger = {name: x * 2**20 for name, x in arrays(model.projector).items() if re.search(added, name)}
    assert model.error(loaded_with(model.gguf, tensors=larger, edited=model.projector)) < 1e-3


def test_gemma_4_without_an_encoder():
    """transformers' `forward` masks an image unlike its `generate`. In a long window, that changes no text's row."""
    model = Model(gemma.UNIFIED)
    is_text = model.inputs(model.prompt, model.images)["mm_token_type_ids"][0].numpy() == 0
    with puna.load(model.gguf) as loaded:
        assert relative_error(loaded.logits(model.prompt, images=model.images)[is_text], model.expected[is_text]) < 1e-3


@pytest.mark.parametrize(("name", "least"), [("gemma4-small", 1), ("mistral3", 1), ("llama4", 16)])
def test_an_image_keeps_to_image_tokens(name, least):
    model = vision_model(name)
    for most in (1, 50):
        with puna.load(model.gguf, image_tokens=most) as loaded:
            for size in [(1, 1), (900, 2), (50, 170), (300, 300)]:
                text = loaded._runtime.prompts.completion(model.variant.placeholder, [picture(*size)])
                assert 0 < sum(placeholder.tokens.length for placeholder in text.placeholders) <= max(most, least)
