"""Other ways in which published files and folders hold the same models."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import llama_cpp, relative_error
from support.blobs import Blob
from support.edits import agrees, arrays, loaded_with, reconverted
from support.tiny import VARIANTS, build, tiny
from support.variants import YARN
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import puna
from puna.engine.prepared_model import prepare
from puna.gguf import read
from puna.options.loading import Settings


def test_gate_and_up_experts_in_one_tensor():
    model = tiny("qwen3moe")
    edits = {}
    stored = arrays(model.gguf)
    for layer in ("blk.0", "blk.1"):
        names = [f"{layer}.ffn_{part}_exps.weight" for part in ("gate", "up")]
        edits |= {f"{layer}.ffn_gate_up_exps.weight": np.concat([stored[name] for name in names], 1)}
        edits |= dict.fromkeys(names)
    assert agrees(model, tensors=edits)


def test_early_latent_attention_has_one_matrix_and_still_caches_only_the_latent():
    model = tiny("deepseek-v2-lite")
    tensors = {}
    for i, layer in enumerate(model.model.model.layers):
        tensors[f"blk.{i}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.detach().numpy()
        tensors |= dict.fromkeys([f"blk.{i}.attn_k_b.weight", f"blk.{i}.attn_v_b.weight"])
    keys = {"key_length_mla": None, "value_length_mla": None, "key_length": 48, "value_length": 16, "head_count_kv": 4}
    metadata = {f"deepseek2.attention.{key}": value for key, value in keys.items()}
    metadata |= dict.fromkeys(["deepseek2.expert_gating_func", "deepseek2.rope.scaling.yarn_attn_factor"])
    assert agrees(model, metadata=metadata, tensors=tensors)
    with loaded_with(model.gguf, metadata, tensors) as loaded:
        layers = 2
        tokens = 256
        latent = 64 + 32
        half = 2
        assert loaded.plan.cache == puna.fit(model.gguf).cache == layers * tokens * latent * half


def test_early_gemma3n_files_count_their_shared_layers_in_a_real_number():
    assert agrees(tiny("gemma3n"), metadata={"gemma3n.attention.shared_kv_layers": 2.0})


def test_longrope_takes_the_short_factors_if_the_file_has_no_long_context():
    rope = VARIANTS["phi3"].config["rope_parameters"]
    model = build(VARIANTS["phi3"].but(original_max_position_embeddings=256, rope_parameters=rope))
    assert agrees(model)


@pytest.mark.parametrize("context", [32, 33])
def test_longrope_follows_the_context_that_is_loaded(context):
    model = tiny("phi3")  # transformers goes by the length of the text, and its original context is 32
    with puna.load(model.gguf, context=context) as loaded:
        logits = loaded.logits(model.tokens[:context])
        assert relative_error(logits, model.reference(model.tokens[:context])) < 1e-3
        assert np.array_equal(loaded.logits(model.tokens[:16]), logits[:16])


def test_a_state_saved_with_the_short_factors_does_not_suit_the_long_ones():
    file = read(tiny("phi3").gguf)
    short, shorter, long = (prepare(file, None, Settings(context=context)).fingerprint() for context in (32, 16, 33))
    assert short == shorter != long


@pytest.mark.parametrize("factor", [0.8, 1.0, 1.2])
def test_vllms_attn_factor_multiplies_as_llama_cpps_own_factor_does(factor, tmp_path):
    model = tiny("llama-yarn")
    path = reconverted(model, tmp_path, rope_parameters=YARN | {"attn_factor": factor})
    blob = Blob.of(model.gguf)
    blob.keys["rope.scaling.attn_factor"] = factor
    expected = llama_cpp.logits(blob.write(tmp_path, "llama"), model.tokens)
    assert relative_error(puna.load(path).logits(model.tokens), expected) < 1e-3


def test_an_original_context_of_zero_is_one_that_is_not_stated():
    assert agrees(tiny("llama"), metadata={"llama.rope.scaling.original_context_length": 0})


def test_a_rope_base_for_gpt_osss_windows_is_not_ignored():
    with pytest.raises(puna.ModelFileError, match="rope base of their own"):
        loaded_with(tiny("gpt-oss").gguf, {"gpt-oss.rope.freq_base_swa": 77.0})


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_is_taken_from_one_that_sees(prefix, tmp_path, caplog):
    model = tiny("gemma3")

    def tensors(text):
        return {name.replace("model.", prefix, 1): x for name, x in text.items()} | {"vision_tower.x": torch.ones(2)}

    def config(text):
        return {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}

    path = reconverted(model, tmp_path, tensors, config)
    np.testing.assert_equal(arrays(path), arrays(model.gguf))
    assert "only its text model" in caplog.text


def test_mxfp4_experts_are_kept_bit_for_bit(tmp_path):
    model = tiny("gpt-oss")
    generator = torch.Generator().manual_seed(0)
    plain = load_file(model.folder / "model.safetensors")
    packed = {}
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, depth, rows = plain[name].shape
        blocks = torch.randint(256, (experts, rows, depth // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()
    packed |= {name: x for name, x in plain.items() if not name.endswith("_proj")}
    small = reconverted(model, tmp_path / "packed", lambda _: packed, quantization_config={"quant_method": "mxfp4"})
    large = reconverted(model, tmp_path / "plain", lambda _: plain)
    assert read(small).tensors["blk.0.ffn_up_exps.weight"].format.name == gguf.GGMLQuantizationType.MXFP4.name
    np.testing.assert_equal(arrays(small), arrays(large))
    # On the CPU only the packed file's activations are rounded, which can change a token's choice of experts.
    logits = [puna.load(path, device="reference").logits(model.tokens) for path in (small, large)]
    assert relative_error(*logits) < 1e-5


def test_embeddinggemma_projects_as_its_dense_modules_do():
    model = build(VARIANTS["embeddinggemma"])
    text = "the sky is blue"
    expected = model.reference(model.tokenizer(text).input_ids)
    modules = json.loads((model.folder / "modules.json").read_text())
    for folder, shape in {"2_Dense": (96, 64), "3_Dense": (32, 96)}.items():
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        settings = {
            "in_features": shape[1],
            "out_features": shape[0],
            "activation_function": "torch.nn.modules.linear.Identity",
        }
        (model.folder / folder).mkdir()
        (model.folder / folder / "config.json").write_text(json.dumps(settings))
        save_file({"linear.weight": weight}, model.folder / folder / "model.safetensors")
        modules.append({"path": folder, "type": "sentence_transformers.models.Dense"})
        expected = weight.numpy() @ expected
    (model.folder / "modules.json").write_text(json.dumps(modules))
    with puna.load(model.gguf) as loaded:
        assert relative_error(loaded.embed(text, normalize=False)[0], expected) < 1e-3


@pytest.mark.parametrize("name", ["gemma4", "xlm-roberta"])
def test_a_family_with_its_own_tokenizer_cuts_text_as_transformers_does(name):
    model = tiny(name)
    text = "Why is the sky blue?\n\nGrüße aus Köln, über  alles."
    ids = model.tokenizer(text, add_special_tokens=False).input_ids
    assert puna.load_tokenizer(model.gguf).tokenize(text) == llama_cpp.tokenize(model.gguf, text) == ids


def test_xlm_roberta_joins_a_pair_as_transformers_does():
    model = tiny("xlm-roberta-reranker")
    pair = ("Why is the sky blue?", "Air scatters light.")
    with puna.load(model.gguf) as loaded:
        assert (
            relative_error(loaded.rerank(pair[0], pair[1:]), model.reference(model.tokenizer(*pair).input_ids)) < 1e-3
        )
