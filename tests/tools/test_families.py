"""llama.cpp, reading what puna converted, agrees with transformers."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from support import llama_cpp, relative_error
from support.tiny import VARIANTS, build, tiny

from puna.gguf import read

# llama.cpp departs from transformers on these; each has a test of its own that shows how.
DEPARTURES = {"llama-yarn-tuned", "t5-tied", "t5-deep-decoder"}
FAMILIES = ["llama", "gemma2", "qwen3next", "granitehybrid", "t5", "t5encoder", "bert-reranker"]


def llama_cpp_output(model, path=None):
    if model.variant.output == "logits":
        return llama_cpp.logits(path or model.gguf, model.tokens, model.decoder_tokens)
    return llama_cpp.embedding(path or model.gguf, model.tokens)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in DEPARTURES])
def test_llama_cpp_agrees_with_transformers(name):
    model = tiny(name)
    assert relative_error(llama_cpp_output(model), model.expected) < 1e-3


def test_yarn_parameters_are_stored_though_llama_cpp_ignores_them():
    tuned, plain = tiny("llama-yarn-tuned"), tiny("llama-yarn")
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


@pytest.mark.parametrize("name", FAMILIES)
def test_wide_models_take_k_quants(name, tmp_path):
    model = tiny(name, wide=True)
    path = llama_cpp.quantize(model.gguf, tmp_path / "q6_k.gguf", "Q6_K", pure=True)
    assert {tensor.format.name.upper() for tensor in read(path).tensors.values()} == {"F32", "Q6_K"}


@pytest.mark.parametrize("name", [*FAMILIES, "llama-biases"])
def test_every_tensor_of_a_tiny_model_matters(name):
    model = dataclasses.replace(tiny(name), model=copy.deepcopy(tiny(name).model))
    torch.manual_seed(0)
    for tensor, parameter in model.model.named_parameters():
        if tensor.endswith("self.key.bias"):  # Without rope it shifts all of a query's scores alike.
            continue
        original = parameter.data
        parameter.data = original + 0.1 * torch.randn_like(original).sign()
        disturbed = model.reference(model.tokens, model.decoder_tokens)
        parameter.data = original
        assert relative_error(disturbed, tiny(name).expected) > 1e-3, tensor
