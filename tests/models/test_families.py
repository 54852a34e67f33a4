"""transformers, puna, and llama.cpp reading what puna converted all agree."""

import re

import numpy as np
import pytest
from support import llama_cpp, relative_error
from support.edits import arrays, dequantized, disturbed, loaded_with
from support.outputs import puna_output
from support.sweeps import sweep
from support.tiny import FAMILIES, STATES, VARIANTS, build, tiny

import puna
from puna.gguf import read

BOTH = [name for name, variant in VARIANTS.items() if variant.oracle == "both"]
QUANTIZED = [name for name in FAMILIES if VARIANTS[name].output != "scores"]


def llama_cpp_output(model, path=None):
    if model.variant.output == "logits":
        return llama_cpp.logits(path or model.gguf, model.tokens, model.decoder_tokens)
    return llama_cpp.embedding(path or model.gguf, model.tokens)


@pytest.mark.parametrize("device", sweep(["cpu", "reference"], quick=["cpu"]))
@pytest.mark.parametrize("name", sweep(VARIANTS, quick=FAMILIES))
def test_puna_agrees_with_the_oracle(name, device):
    model = tiny(name)
    assert relative_error(puna_output(model, puna.load(model.gguf, device=device)), model.expected) < 1e-3


@pytest.mark.parametrize("name", sweep(BOTH, quick=lambda name: name in STATES))
def test_llama_cpp_agrees_with_transformers(name):
    model = tiny(name)
    assert relative_error(llama_cpp_output(model), model.expected) < 1e-3


def test_yarn_parameters_are_stored_though_llama_cpp_ignores_them():
    tuned = tiny("llama-yarn-tuned")
    plain = tiny("llama-yarn")
    metadata = read(tuned.gguf).metadata
    stored = [metadata[f"llama.rope.scaling.yarn_{key}"] for key in ("beta_fast", "beta_slow", "attn_factor")]
    assert stored == pytest.approx([4, 2, 1.3])
    assert relative_error(llama_cpp_output(tuned), plain.expected) < 1e-3


def test_llama_cpp_leaves_out_the_scale_of_a_tied_t5_head():
    model = tiny("t5-tied")
    assert "output.weight" not in read(model.gguf).tensors
    assert relative_error(llama_cpp_output(model) / model.model.config.d_model**0.5, model.expected) < 1e-3


def test_a_decoder_deeper_than_its_encoder_keeps_its_last_layer():
    model = tiny("t5-deep-decoder")  # conda-forge's llama.cpp cannot load it.
    file = read(model.gguf)
    assert (file.metadata["t5.block_count"], file.metadata["t5.decoder_block_count"]) == (2, 3)
    query = model.model.decoder.block[2].layer[1].EncDecAttention.q.weight
    assert file.tensors["dec.blk.2.cross_attn_q.weight"].data.tobytes() == query.detach().numpy().tobytes()


@pytest.mark.parametrize("name", ["qwen3next", "granitehybrid"])
def test_experts_saved_in_transformers_own_layout_give_the_same_file(name):
    fused = build(VARIANTS[name])
    fused.model.save_pretrained(fused.folder, save_original_format=False)
    assert (fused.folder / "model.safetensors").read_bytes() != (tiny(name).folder / "model.safetensors").read_bytes()
    np.testing.assert_array_equal(llama_cpp_output(fused), llama_cpp_output(tiny(name)))


@pytest.mark.parametrize("name", sweep(QUANTIZED, quick=["llama", "qwen3moe"]))
def test_a_quantized_mix_is_as_close_to_the_oracle_as_in_llama_cpp(name, tmp_path):
    model = tiny(name, wide=True)
    path = llama_cpp.quantize(model.gguf, tmp_path / "mix.gguf", "Q4_K_M")
    assert {tensor.format.name.upper() for tensor in read(path).tensors.values()} >= {"Q4_K", "Q6_K"}
    exact = puna_output(model, loaded_with(model.gguf, tensors=dequantized(path), device="reference"))
    assert relative_error(puna_output(model, puna.load(path, device="reference")), exact) < 1e-3

    # The CPU also rounds activations, as llama.cpp does.
    theirs = exact if model.variant.oracle == "transformers" else llama_cpp_output(model, path)
    loss = relative_error(theirs, model.expected)
    for ours in (exact, puna_output(model, puna.load(path))):
        assert relative_error(ours, model.expected) < 1.1 * loss and relative_error(ours, theirs) < loss / 2


@pytest.mark.parametrize("name", sweep([*FAMILIES, "llama-biases", "llama-llama3", "gemma4-experts"], ["llama"]))
def test_disturbing_any_one_tensor_is_noticed(name):
    model = tiny(name)
    random = np.random.default_rng(0)
    tensors = arrays(model.gguf)
    # Layers are alike, so most families try each kind of tensor in the first layer that has it.
    kinds = {re.sub(r"blk\.\d+", "", key): key for key in reversed(tensors)}
    for key in tensors if name in STATES else kinds.values():
        if re.search(model.variant.idle, key):
            continue
        output = puna_output(model, loaded_with(model.gguf, tensors={key: disturbed(tensors[key], random)}))
        assert relative_error(output, model.expected) > 1e-3, key
