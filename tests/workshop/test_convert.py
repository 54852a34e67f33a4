"""Conversion: weight types, shards, vocabularies, and folders that are odd or broken."""

import copy
import json
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import llama_cpp, relative_error, vocabularies
from support.tiny import VARIANTS, build, tiny

import puna
from puna.errors import PunaError
from puna.gguf import read
from puna.workshop.convert.api import convert


@pytest.fixture
def folder(request, tmp_path):
    """A copy of a tiny model's folder, to be changed."""
    return shutil.copytree(tiny(getattr(request, "param", "llama")).folder, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def converted(folder, type=None):
    convert(folder, folder.with_suffix(".gguf"), type)
    return read(folder.with_suffix(".gguf"))


def contents(file):
    return {name: (tensor.format.name, tensor.shape, tensor.data.tobytes()) for name, tensor in file.tensors.items()}


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("type", ["f16", "BF16"])
def test_floats_are_encoded_as_llama_cpp_encodes_them(type, tmp_path):
    model = tiny("llama", wide=True)
    convert(model.folder, tmp_path / "ours.gguf", type)
    ours = read(tmp_path / "ours.gguf")
    theirs = read(llama_cpp.quantize(model.gguf, tmp_path / "theirs.gguf", type.upper(), pure=True))
    assert ours.metadata["general.file_type"] == theirs.metadata["general.file_type"]
    assert contents(ours) == contents(theirs)


@pytest.mark.parametrize("type", ["q8_0", "Q4_K_M", "nvfp4"])
def test_converting_to_a_mix_is_converting_and_then_quantizing(type, tmp_path):
    model = tiny("llama", wide=True)
    convert(model.folder, tmp_path / "direct.gguf", type)
    puna.quantize(model.gguf, tmp_path / "later.gguf", type)
    assert (tmp_path / "direct.gguf").read_bytes() == (tmp_path / "later.gguf").read_bytes()


def test_small_tensors_stay_f32_and_odd_widths_get_f16(tmp_path):
    model = build(VARIANTS["granitehybrid"].but(intermediate_size=40))
    convert(model.folder, tmp_path / "out.gguf", "q8_0")
    found = types(tmp_path / "out.gguf")
    assert (found["blk.0.ffn_up_exps.weight"], found["blk.0.ffn_down_exps.weight"]) == ("Q8_0", "F16")
    for name in ("ffn_gate_inp.weight", "ssm_conv1d.weight", "ssm_norm.weight", "ssm_a", "ssm_dt.bias"):
        assert found[f"blk.0.{name}"] == "F32"
    assert relative_error(llama_cpp.logits(tmp_path / "out.gguf", model.tokens[:1]), model.expected[:1]) < 0.05


@pytest.mark.parametrize(("dtype", "type"), [(torch.float32, "F32"), (torch.float16, "F16"), (torch.bfloat16, "BF16")])
def test_shards_of_each_precision(dtype, type, tmp_path):
    model = tiny("gemma2")
    rounded = copy.deepcopy(model.model).to(dtype)
    for name in ("sharded", "whole"):
        model.tokenizer.save_pretrained(tmp_path / name)
    rounded.save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    rounded.float().save_pretrained(tmp_path / "whole")
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 2
    assert contents(converted(tmp_path / "sharded")) == contents(converted(tmp_path / "whole", type))


def test_progress_reaches_the_total(tmp_path):
    calls = []
    convert(tiny("llama").folder, tmp_path / "out.gguf", progress=lambda done, total: calls.append((done, total)))
    total = sum(tensor.data.size for tensor in read(tmp_path / "out.gguf").tensors.values())
    assert calls == sorted(calls)
    assert calls[-1] == (total, total)


def test_conversion_and_family_files_import_little(tmp_path):
    script = """
import sys
from puna.models.registry import import_families
import_families()
assert not {"gguf", "safetensors", "puna.workshop"} & set(sys.modules)
from puna.workshop.convert.api import convert
convert(*sys.argv[1:])
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tiny("llama").folder, tmp_path / "out.gguf"], check=True)


@pytest.mark.parametrize("name", ["llama", "llama-tied", "gemma2", "t5", "bert"])
def test_llama_cpp_tokenizes_as_transformers_does(name):
    model = tiny(name)
    text = "Then the herds listen;  where's\nthe ﬁrst grassland?" + " ".join(vocabularies.CORPUS)
    metadata = read(model.gguf).metadata
    first, last = (
        [metadata[f"tokenizer.ggml.{role}_token_id"]] if metadata[f"tokenizer.ggml.add_{role}_token"] else []
        for role in ("bos", "eos")
    )
    assert first + llama_cpp.tokenize(model.gguf, text) + last == model.tokenizer.encode(text)


def test_end_tokens_sampling_and_templates(folder):
    edit(
        folder / "generation_config.json", eos_token_id=[0, 2, 7, 9], temperature=0.5, top_k=20, repetition_penalty=1.25
    )
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool-use.jinja").write_text("tools")
    metadata = converted(folder).metadata
    assert [metadata[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [2, 0, 7]
    assert list(metadata["tokenizer.ggml.eos_token_ids"]) == [2, 0, 7, 9]
    assert [metadata[f"general.sampling.{key}"] for key in ("temp", "top_k", "penalty_repeat")] == [0.5, 20, 1.25]
    assert metadata["tokenizer.chat_template"] == vocabularies.CHAT_TEMPLATE
    assert metadata["tokenizer.chat_template.tool_use"] == "tools"


def test_only_a_stated_do_sample_false_means_greedy(folder):
    assert "general.sampling.temp" not in converted(folder).metadata
    edit(folder / "generation_config.json", do_sample=False, temperature=0.7)
    assert converted(folder).metadata["general.sampling.temp"] == 0


def test_byte_order_marks_and_crlf_change_nothing(folder):
    clean = converted(folder).path.read_bytes()
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert converted(folder).path.read_bytes() == clean


@pytest.mark.parametrize("folder", ["llama-yarn", "llama-llama3"], indirect=True)
def test_rope_settings_as_older_transformers_wrote_them(folder):
    current = converted(folder).path.read_bytes()
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    rope["type"] = rope.pop("rope_type")
    edit(folder / "config.json", rope_theta=int(rope.pop("rope_theta")), rope_scaling=rope, rope_parameters=None)
    assert converted(folder).path.read_bytes() == current


@pytest.mark.parametrize(("folder", "scaled"), [("t5", True), ("t5-tied", False)], indirect=["folder"])
def test_t5_heads_whose_scale_does_not_follow_their_tying(folder, scaled):
    model = tiny("t5" if scaled else "t5-tied")
    edit(folder / "config.json", scale_decoder_outputs=scaled)
    logits = llama_cpp.logits(converted(folder).path, model.tokens, model.decoder_tokens)
    root = np.sqrt(model.model.config.d_model)
    assert relative_error(logits, model.expected / root if scaled else model.expected * root) < 1e-3


def configured(**changes):
    return lambda folder: edit(folder / "config.json", **changes)


def written(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def removed(name):
    return lambda folder: (folder / name).unlink()


def with_tensor(name, value):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: value}))


def without_tensor(name):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(name))


def indexed(shard):
    def change(folder):
        (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))

    return change


def cut_weights(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


@pytest.mark.parametrize(
    ("folder", "damage", "message"),
    [
        ("llama", configured(architectures=["OtherForCausalLM"]), "OtherForCausalLM"),
        ("llama", configured(rope_parameters={"rope_type": "dynamic"}), "'dynamic' rope"),
        ("llama", configured(hidden_act="gelu"), "hidden_act"),
        ("llama", configured(hidden_size="64"), "bad hidden_size"),
        ("llama", configured(head_dim=24), "has the shape"),
        ("llama", configured(num_hidden_layers=1), "model.layers.1"),
        ("llama", configured(num_hidden_layers=10**9), "1000000000 layers"),
        ("llama", configured(vocab_size=10**9), "token embeddings"),
        ("llama", configured(quantization_config={}), "quantized"),
        ("llama", removed("config.json"), "config.json"),
        ("llama", removed("tokenizer.json"), "tokenizer.json"),
        ("llama", removed("model.safetensors"), "model.safetensors is missing"),
        ("llama", written("config.json", b"{"), "config.json is damaged"),
        ("llama", written("config.json", '{"é": 1}'.encode("cp1252")), "not UTF-8"),
        ("llama", cut_weights, "download it again"),
        ("llama", indexed("../outside.safetensors"), "not a safetensors file in that folder"),
        ("llama", indexed("part.safetensors"), "part.safetensors is missing"),
        ("llama", with_tensor("model.extra.weight", torch.ones(2)), "model.extra.weight"),
        ("llama", with_tensor("lm_head.weight", torch.ones(512, 64, dtype=torch.int8)), "I8"),
        ("llama", with_tensor("lm_head.weight", torch.full((512, 64), 1e6)), "too large for F16"),
        ("llama", without_tensor("lm_head.weight"), "lacks the tensor lm_head.weight"),
        ("qwen3next", without_tensor("model.layers.1.mlp.experts.2.up_proj.weight"), "4 experts"),
        ("bert", written("1_Pooling/config.json", b'{"pooling_mode_max_tokens": true}'), "max_tokens"),
        ("bert", written("modules.json", b'[{"type": "models.Dense", "path": "2_Dense"}]'), "Dense"),
        ("bert", written("modules.json", b'[{"type": "models.Pooling", "path": ".."}]'), "plain folder"),
    ],
    indirect=["folder"],
)
def test_a_bad_folder_gives_one_line_and_leaves_the_output_alone(folder, damage, message, tmp_path):
    damage(folder)
    out = tmp_path / "out.gguf"
    out.write_bytes(b"earlier")
    with pytest.raises(PunaError, match=message) as raised:
        convert(folder, out, "f16")
    assert "\n" not in str(raised.value)
    assert out.read_bytes() == b"earlier"
    assert not list(tmp_path.glob(".*"))


def test_bad_arguments(folder, tmp_path):
    for out, type, message in [
        (tmp_path / "out.gguf", "Q4_X", "'Q4_X'; choose one of F32"),
        (folder / "model.safetensors", None, "own files"),
        (tmp_path, None, "is a folder"),
        (tmp_path / "absent" / "out.gguf", None, "cannot write"),
    ]:
        with pytest.raises(PunaError, match=message):
            convert(folder, out, type)


def places(value):
    """Each container and key in a JSON value, looking at only the first few entries of long ones."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    for key in keys[:2] if len(keys) > 100 else keys:
        yield value, key
        yield from places(value[key])


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    name=st.sampled_from(["llama-llama3", "llama-yarn-tuned", "gemma2", "qwen3next", "granitehybrid", "t5", "bert"]),
    value=st.sampled_from([None, True, -1, 0, 1, 3, 2**31 - 1, 2**70, 0.5, 1e300, "", "\ud800", [], [[]], {}]),
    data=st.data(),
)
def test_any_changed_setting_converts_or_is_refused(name, value, data, tmp_path):
    folder = shutil.copytree(tiny(name).folder, tmp_path / name, dirs_exist_ok=True)
    path = folder / data.draw(st.sampled_from(["config.json", "tokenizer.json", "tokenizer_config.json"]))
    content = json.loads(path.read_text())
    found = list(places(content))
    container, key = found[data.draw(st.integers(0, len(found) - 1))]
    container[key] = value
    path.write_text(json.dumps(content))
    try:
        convert(folder, tmp_path / "out.gguf")
    except PunaError as error:
        assert "\n" not in str(error)
    else:
        assert read(tmp_path / "out.gguf").tensors
