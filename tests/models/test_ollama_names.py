"""Ollama's own names become llama.cpp's, as the gguf package lists them."""

import gguf
import numpy as np
import pytest
from support.stores import write_gguf

from puna.errors import UnsupportedError
from puna.models.model_file import read_model, read_model_metadata

ROW = np.ones(4)


def test_gpt_oss(tmp_path):
    names = ["attn_out.weight", "attn_out.bias", "attn_sinks", "ffn_norm.weight"]
    tensors = {f"blk.0.{name}": ROW for name in names} | {"blk.0.ffn_gate_exps.weight": np.ones((2, 8, 4))}
    file = read_model(write_gguf(tmp_path / "m.gguf", "gptoss", {"gptoss.block_count": 1}, tensors))
    architecture = gguf.MODEL_ARCH.GPT_OSS
    known = {gguf.TENSOR_NAMES[tensor].format(bid=0) for tensor in gguf.MODEL_TENSORS[architecture]}
    assert len(file.tensors) == 5 and {name.rpartition(".")[0] for name in file.tensors} <= known
    assert file.metadata["general.architecture"] == gguf.MODEL_ARCH_NAMES[architecture]
    assert file.metadata["gpt-oss.block_count"] == 1
    assert read_model_metadata(file.path)["tokenizer.ggml.pre"] == "gpt-4o"


def test_vision_is_set_aside_with_the_tokens_that_only_it_uses(tmp_path):
    metadata = {
        "gemma3.context_length": 131072,
        "gemma3.rope.local.freq_base": 5.0,
        "tokenizer.ggml.tokens": ["a", "b", "<image>"],
    }
    tensors = {"token_embd.weight": np.ones((2, 4)), "v.blk.0.ln1.weight": ROW, "mm.norm.weight": ROW}
    file = read_model(write_gguf(tmp_path / "m.gguf", "gemma3", metadata, tensors))
    assert list(file.tensors) == ["token_embd.weight"] and len(file.embedded) == 2
    assert file.metadata["tokenizer.ggml.tokens"] == ["a", "b"]
    assert [file.metadata[f"gemma3.rope.{key}"] for key in ("freq_base_swa", "scaling.factor")] == [5, 8]


@pytest.mark.parametrize(
    ("layers", "window", "factor", "cap"), [(26, 512, None, None), (34, 1024, 8, None), (32, 8192, None, 30)]
)
def test_what_gemma_3s_files_state_wrongly(layers, window, factor, cap, tmp_path):
    keys = {"block_count": layers, "context_length": 8192, "attention.sliding_window": window}
    keys |= {"rope.local.freq_base": 1e4, "final_logit_softcapping": 30.0}
    metadata = read_model_metadata(
        write_gguf(tmp_path / "m.gguf", "gemma3", {f"gemma3.{k}": v for k, v in keys.items()})
    )
    assert [metadata.get(f"gemma3.{key}") for key in ("rope.scaling.factor", "final_logit_softcapping")] == [
        factor,
        cap,
    ]


def test_a_hybrid_states_its_heads_once(tmp_path):
    metadata = {"qwen35.attention.head_count_kv": [0, 2], "qwen35.rope.dimension_sections": [3, 2, 1]}
    file = read_model(write_gguf(tmp_path / "m.gguf", "qwen35", metadata, {"blk.0.ssm_dt": ROW}))
    assert list(file.tensors) == ["blk.0.ssm_dt.bias"] and file.metadata["qwen35.attention.head_count_kv"] == 2
    assert list(file.metadata["qwen35.rope.dimension_sections"]) == [3, 2, 1, 0]


def test_llama_cpps_own_file_is_left_alone(tmp_path):
    file = read_model(
        write_gguf(tmp_path / "m.gguf", "gemma3", {"gemma3.context_length": 131072}, {"output.weight": ROW})
    )
    assert set(file.metadata) == {"general.architecture", "gemma3.context_length"}


def test_the_first_gpt_oss_files_are_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "gptoss", {}, {"experts": ROW})
    data = bytearray(path.read_bytes())
    data[data.index(b"experts") + len(b"experts") + 4 + 8] = 4  # its type, which follows its one dimension
    path.write_bytes(data)
    with pytest.raises(UnsupportedError, match="pull the model again"):
        read_model(path)


def test_the_first_mixtral_files_are_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="a tensor for each expert"):
        read_model(write_gguf(tmp_path / "m.gguf", "llama", {}, {"blk.0.ffn_up.0.weight": ROW}))
