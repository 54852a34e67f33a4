"""What published files and folders state, or fail to, that transformers' tiny ones do not."""

import json
import shutil

import numpy as np
from support.edits import agrees, loaded_with, reconverted
from support.stores import write_gguf
from support.tiny import VARIANTS, build, tiny
from support.variants import YARN

import puna
from puna.gguf import read
from puna.store import ModelSource


def test_olmo_3s_files_state_yarns_whole_magnitude_as_a_factor():
    assert agrees(tiny("olmo3"), metadata={"olmo2.rope.scaling.attn_factor": 1 + 0.1 * np.log(YARN["factor"])})


def test_yarn_added_to_a_config_lengthens_the_context(tmp_path):
    """Qwen's model cards say to add the scaling, and to leave the rest as it is."""
    model = tiny("llama-yarn")
    path = reconverted(model, tmp_path, max_position_embeddings=80)
    assert read(path).metadata["llama.context_length"] == 64 * 4


def test_early_qwen_2_experts_state_no_widths():
    keys = (f"qwen2moe.expert_{kind}feed_forward_length" for kind in ("", "shared_"))
    assert agrees(tiny("qwen2moe"), metadata=dict.fromkeys(keys))


def test_the_first_qwen_1_5_files_state_no_rope_base(caplog):
    model = build(VARIANTS["qwen2"].but(rope_parameters={"rope_type": "default", "rope_theta": 1e6}))
    assert agrees(model, metadata={"qwen2.rope.freq_base": None}) and "rope base" in caplog.text


def test_gemma_4_opens_a_text_whatever_its_file_says():
    with loaded_with(tiny("gemma4").gguf, {"tokenizer.ggml.add_bos_token": False}) as loaded:
        assert loaded.tokenize("the sky", add_special=True) == [loaded.tokenizer.bos, *loaded.tokenize("the sky")]


def test_llavas_first_projector_is_named_as_unsupported_and_its_text_model_runs(tmp_path, caplog):
    model = tiny("llama")
    projector = write_gguf(tmp_path / "mmproj.gguf", "clip", {"clip.has_llava_projector": True})
    with puna.load(ModelSource(path=model.gguf, projectors=[projector]), threads=1) as loaded:
        assert loaded.generate(model.tokens, max_tokens=1, temperature=0).tokens == [model.expected[-1].argmax()]
    assert "of the kind 'mlp'" in caplog.text


def test_suppressed_tokens_are_never_written(tmp_path):
    model = tiny("llama")
    first, second, third = np.argsort(-model.expected[-1])[:3].tolist()
    folder = shutil.copytree(model.folder, tmp_path / "m")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [first, second]}))
    with puna.load(puna.convert(folder, tmp_path / "m.gguf")[0], threads=1) as loaded:
        assert loaded.generate(model.tokens, max_tokens=1, temperature=0).tokens == [third]
