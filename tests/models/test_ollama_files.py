"""Each architecture that Ollama stores in its own way gives the same results as llama.cpp's file of that model."""

import base64

import numpy as np
import pytest
from support.blobs import Blob
from support.tiny import VARIANTS, build, tiny

import puna

MEDIA = dict.fromkeys(["v.blk.0.ln1.weight", "mm.norm.weight"], np.ones(4))
SOUND = {"a.blk.0.ln1.weight": np.ones(4)}


def gptoss(blob):
    blob.rename({"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"})
    blob.drop("rope.scaling.type", "expert_feed_forward_length")


def gemma3(blob):
    blob.rename({"^rope.freq_base$": "rope.global.freq_base", "^rope.freq_base_swa": "rope.local.freq_base"})
    blob.keys["final_logit_softcapping"] = 30.0
    blob.tensors.update(MEDIA)
    blob.add_media_token()


def gemma3n(blob):
    blob.add_media_token()
    blob.tensors.update(
        MEDIA | SOUND | {"token_embd.weight": np.pad(blob.tensors["token_embd.weight"], [(0, 1), (0, 0)])}
    )


def gemma4(blob):
    blob.rename({"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"})
    blob.tensors.update(MEDIA | SOUND | {"model.vision_tower.std_bias": np.ones(4)})
    blob.tokenizer["model"] = "llama"


def qwen_hybrid(blob):
    blob.rename({"ssm_dt.bias": "ssm_dt"})
    heads = blob.keys["attention.head_count_kv"]
    layers = range(blob.keys["block_count"])
    blob.keys["attention.head_count_kv"] = [heads * (f"blk.{i}.attn_output.weight" in blob.tensors) for i in layers]
    if "rope.dimension_sections" in blob.keys:
        blob.keys["rope.dimension_sections"].pop()
        blob.tensors.update(MEDIA)


def glm4moelite(blob):
    sizes = {f"attention.{name}": blob.keys[f"attention.{name}"] for name in ("key_length", "key_length_mla")}
    blob.keys.update(zip(sizes, reversed(sizes.values())))
    blob.keys["attention.head_count_kv"] = blob.keys["attention.head_count"]
    blob.drop("expert_gating_func")


def lfm2(blob):
    blob.rename({"token_embd_norm": "output_norm"})
    blob.keys["feed_forward_length"] = 140  # before rounding


def nemotron_h_moe(blob):
    blob.rename({"ffn_latent_down": "ffn_latent_in", "ffn_latent_up": "ffn_latent_out"})
    blob.drop("moe_latent_size")


def without_scaling(blob):
    blob.keys.update({"rope.scaling.type": "", "rope.scaling.factor": 0.0, "rope.scaling.yarn_beta_fast": 0.0})


def with_media(blob):
    blob.tensors.update(MEDIA)


def omni(blob):
    blob.tensors.update(MEDIA | SOUND)


def results(path):
    with puna.load(path, device="reference") as model:
        return model.logits(list(range(5, 25)))


@pytest.mark.parametrize(
    ("name", "architecture", "change"),
    [
        ("gpt-oss-yarn", "gptoss", gptoss),
        ("gemma3", "gemma3", gemma3),
        ("gemma3n", "gemma3n", gemma3n),
        ("gemma4-experts", "gemma4", gemma4),
        ("llama4", "llama4", with_media),
        ("olmo3", "olmo3", lambda blob: None),
        ("qwen3moe", "qwen3moe", lambda blob: blob.drop("expert_feed_forward_length")),
        ("mistral", "mistral3", without_scaling),
        ("lfm2", "lfm2", lfm2),
        ("qwen3next", "qwen3next", qwen_hybrid),
        ("qwen35", "qwen35", qwen_hybrid),
        ("qwen35moe", "qwen35moe", qwen_hybrid),
        ("nemotron_h_moe-latent", "nemotron_h_moe", nemotron_h_moe),
        ("nemotron_h_moe", "nemotron_h_omni", omni),
        ("nemotron_h", "nemotron_h_omni", omni),
    ],
)
def test_the_same_logits(name, architecture, change, tmp_path):
    blob = Blob.of(tiny(name).gguf)
    change(blob)
    np.testing.assert_array_equal(results(blob.write(tmp_path, architecture)), results(tiny(name).gguf))


def test_mistral3_has_other_names_for_its_rope(tmp_path):
    blob = Blob.of(tiny("mistral3").gguf)
    blob.drop("rope.scaling.yarn_attn_factor")  # which only puna's conversion states
    expected = results(blob.write(tmp_path, "mistral3"))
    blob.rename({"attention.temperature_scale": "rope.scaling_beta", "yarn_log_multiplier": "mscale_all_dim"})
    with_media(blob)
    np.testing.assert_array_equal(results(blob.write(tmp_path, "mistral3")), expected)


def test_glm4moelite_states_the_widths_of_heads_the_other_way_round(tmp_path):
    model = build(VARIANTS["deepseek2"].but(v_head_dim=48))  # as wide as a key, which Ollama takes for granted
    blob = Blob.of(model.gguf)
    glm4moelite(blob)
    np.testing.assert_array_equal(results(blob.write(tmp_path, "glm4moelite")), results(model.gguf))


def test_glmocr_keeps_the_gate_apart(tmp_path):
    blob = Blob.of(tiny("glm4").gguf)
    blob.keys["rope.dimension_sections"] = [4, 2, 2, 0]
    expected = results(blob.write(tmp_path, "glm4"))
    blob.rename({"attn_output": "attn_out", "post_attention_norm": "post_attn_norm", "post_ffw": "post_ffn"})
    blob.keys["rope.mrope_section"] = blob.keys.pop("rope.dimension_sections")[:3]
    for up in [name for name in blob.tensors if "ffn_up" in name]:
        blob.tensors[up.replace("_up", "_gate")], blob.tensors[up] = np.split(blob.tensors[up], 2)
    with_media(blob)
    np.testing.assert_allclose(results(blob.write(tmp_path, "glmocr")), expected, atol=1e-3)


def test_embeddinggemma_is_stored_as_gemma3(tmp_path):
    blob = Blob.of(tiny("embeddinggemma").gguf)
    random = np.random.default_rng(0)
    first = random.standard_normal((96, 64))
    second = random.standard_normal((64, 96))
    blob.rename({"^output_norm": "norm"})
    blob.tensors.update({"dense.0.weight": first, "dense.1.weight": second})
    plain, projected = (
        puna.load(path, device="reference").embed("the sky is blue", normalize=False)[0]
        for path in (tiny("embeddinggemma").gguf, blob.write(tmp_path, "gemma3"))
    )
    np.testing.assert_allclose(projected, second @ first @ plain, atol=1e-2)


def test_arctic_embed_has_its_character_map_in_base_64(tmp_path):
    path = tiny("xlm-roberta").gguf
    text = "ｔｈｅ ﬁrst"
    blob = Blob.of(path)
    blob.tokenizer["precompiled_charsmap"] = list(
        base64.b64encode(bytes(blob.tokenizer["precompiled_charsmap"])).decode()
    )
    theirs, ours = (puna.load_tokenizer(each) for each in (blob.write(tmp_path, "bert"), path))
    assert theirs.tokenize(text) == ours.tokenize(text) == ours.tokenize("the first")
