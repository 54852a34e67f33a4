"""Values read out of a model, and what is made of them: hidden states, importance matrices and control vectors."""

import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import relative_error
from support.adapters import TEXT, llama_cpp_difference, run_llama_cpp
from support.stepping import bits, ids
from support.tiny import FAMILIES, VARIANTS, build, long, tiny

import puna
from puna.gguf import imatrix_file
from puna.gguf.adapters import read_adapter

POSITIVE = ["The mill is very good", "I love the river"]
NEGATIVE = ["The mill is bad", "I hate the cold, wet river"]


def transformers_states(model):
    decoding = {"decoder_input_ids": torch.tensor([model.decoder_tokens])} if model.decoder_tokens else {}
    with torch.no_grad():
        result = model.model(input_ids=torch.tensor([model.tokens]), output_hidden_states=True, **decoding)
    stacks = [result.encoder_hidden_states, result.decoder_hidden_states] if decoding else [result.hidden_states]
    # Gemma 3n has several streams, of which the first runs through the layers.
    return [[x.reshape(-1, *x.shape[-2:])[0].numpy() for x in stack] for stack in stacks]


@pytest.mark.parametrize("name", [name for name in FAMILIES if VARIANTS[name].oracle != "llama.cpp"])
def test_hidden_states_are_those_of_transformers(name):
    model = tiny(name)
    with puna.load(model.gguf, device="reference") as loaded:
        stacks = [loaded.hidden_states(model.tokens)]
        if model.decoder_tokens:
            stacks.append(loaded.hidden_states(model.decoder_tokens, source=model.tokens))
    for ours, theirs in zip(stacks, transformers_states(model), strict=True):
        if name == "mamba":  # transformers starts after the first layer, and gives the last before and after its norm
            ours = ours[1:]
            theirs = theirs[:-2] + theirs[-1:]
        if name in ("gemma3n", "falcon-h1"):  # its last has no norm; the head's multiplier is in the file's norm
            ours = ours[:-1]
            theirs = theirs[:-1]
        assert max(relative_error(*pair) for pair in zip(ours, theirs, strict=True)) < 1e-3


@pytest.mark.parametrize("name", ["t5", "bert", "llada", "rwkv7", "qwen3next"])
def test_the_cpu_reads_what_the_reference_reads(name):
    model = tiny(name)
    ours, reference = (puna.load(model.gguf, device=device, threads=1) for device in ("cpu", "reference"))
    assert relative_error(ours.hidden_states(model.tokens), reference.hidden_states(model.tokens)) < 1e-3


def test_reading_and_generating_do_not_disturb_each_other():
    tokens = ids(700)
    options = {"max_tokens": 40, "seed": 1, "logprobs": 1, "ignore_eos": True, "cache": False}
    with puna.load(long("llama").gguf, threads=1) as model, ThreadPoolExecutor(4) as pool:
        every = model.hidden_states(tokens)
        reply = model.generate(tokens[:9], **options)
        writing = pool.submit(model.generate, tokens[:9], **options)
        wanted = [1, [-1, 0, 2], -3]
        for layers, states in zip(wanted, pool.map(lambda layers: model.hidden_states(tokens, layers), wanted)):
            np.testing.assert_array_equal(states, every[layers])
        assert every.shape == (3, 700, 64) and bits(writing.result()) == bits(reply)
        for layers in (3, [], [-4], "all"):
            with pytest.raises(puna.RequestError, match="layers"):
                model.hidden_states(tokens, layers)


@pytest.mark.parametrize("name", ["llama", "mixtral", "deepseek2"])
def test_an_importance_matrix_is_that_of_llama_cpp(name, tmp_path):
    model = tiny(name).gguf
    ours = tmp_path / "ours.gguf"
    theirs = tmp_path / "theirs.gguf"
    (tmp_path / "text").write_text(TEXT)
    run_llama_cpp("llama-imatrix", model, "-f", tmp_path / "text", "--chunks", "3", "--process-output", "-o", theirs)
    puna.imatrix(model, TEXT, ours, context=64, chunks=3, with_head=True, threads=1)
    # llama.cpp reads our file, and writes it again in the older form.
    run_llama_cpp("llama-imatrix", model, "--in-file", ours, "--output-format", "dat", "-o", tmp_path / "old.dat")
    made, *others = map(imatrix_file.read, (ours, theirs, tmp_path / "old.dat"))
    assert (made.chunk_count, made.chunk_size) == (3, 64)
    for other in others:
        assert made.entries.keys() == other.entries.keys()
        for key, tensor in puna.show(model).tensors.items():
            if key in made.entries:
                assert relative_error(made.importance(key, tensor.shape), other.importance(key, tensor.shape)) < 5e-3


def test_an_importance_matrix_covers_an_encoder_and_its_decoder(tmp_path):
    model = tiny("t5").gguf
    entries = puna.imatrix(model, TEXT, tmp_path / "out.gguf", context=32, chunks=2, threads=1).entries
    matrices = {name for name, t in puna.show(model).tensors.items() if "blk" in name and len(t.shape) == 2}
    assert entries.keys() == {name for name in matrices if "rel_b" not in name}
    assert {entry.counts.item() for entry in entries.values()} == {64}
    with pytest.raises(puna.RequestError, match="own files"):
        puna.imatrix(model, TEXT, model, context=32)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 33), st.binary(max_size=4), st.integers(0, 34))
def test_a_damaged_importance_matrix_is_read_or_refused(tmp_path_factory, at, junk, length):
    sound = struct.pack("<ii1sii2fii1s", 1, 1, b"w", 2, 2, 4.0, 6.0, 7, 1, b"t")
    (path := tmp_path_factory.getbasetemp() / "damaged.dat").write_bytes(
        (sound[:at] + junk + sound[at + len(junk) :])[:length]
    )
    try:
        entries = imatrix_file.read(path).entries
    except puna.ModelFileError:
        return
    assert entries and all((entry.sums >= 0).all() for entry in entries.values())


@pytest.fixture(scope="module")
def deep():
    return build(VARIANTS["llama"].but(num_hidden_layers=5)).gguf


def test_a_control_vector_by_the_mean_is_that_of_llama_cpp(deep, tmp_path):
    for name, prompts in {"positive": POSITIVE, "negative": NEGATIVE}.items():
        (tmp_path / name).write_text("\n".join(prompts))
    files = ["--positive-file", tmp_path / "positive", "--negative-file", tmp_path / "negative"]
    run_llama_cpp("llama-cvector-generator", deep, *files, "--method", "mean", "-o", tmp_path / "theirs.gguf")
    puna.control_vector(deep, POSITIVE, NEGATIVE, tmp_path / "ours.gguf", method="mean", threads=1)
    ours, theirs = (read_adapter(tmp_path / f"{name}.gguf").directions for name in ("ours", "theirs"))
    assert list(ours) == list(theirs) == [1, 2, 3, 4]
    assert [ours[layer] @ theirs[layer] for layer in ours] == pytest.approx([1] * 4, abs=1e-3)


def test_a_control_vector_by_pca_is_the_longest_axis_of_the_differences(deep, tmp_path):
    with puna.load(deep, threads=1) as model:
        pair = ["The mill is very good", "The mill was very old"]
        one, other = (model.tokenize(text, add_special=True) for text in pair)
        space = model.tokenize(" ")
        one, other = one + space * (len(other) - len(one)), other + space * (len(one) - len(other))
        differences = model.hidden_states(one) - model.hidden_states(other)
        puna.control_vector(model, pair[:1], pair[1:], tmp_path / "vector.gguf")
    for layer, direction in read_adapter(tmp_path / "vector.gguf").directions.items():
        assert abs(direction @ np.linalg.svd(differences[layer])[2][0]) == pytest.approx(1, abs=1e-3)
        assert direction @ differences[layer].mean(0) > 0


@pytest.mark.parametrize("layers", [None, (2, 3)])
def test_a_control_vector_is_applied_as_in_llama_cpp(deep, layers, tmp_path):
    puna.control_vector(deep, POSITIVE, NEGATIVE, path := tmp_path / "vector.gguf", threads=1)
    flags = ["--control-vector-scaled", f"{path}:-3", *(["--control-vector-layer-range", "2", "3"] if layers else [])]
    assert llama_cpp_difference(deep, flags, puna.Adapter(path, -3, layers=layers), tmp_path) < 0.02


def test_control_vectors_that_cannot_work_are_refused(deep, tmp_path):
    path = tmp_path / "vector.gguf"
    for negative, cause in [(POSITIVE, "must differ"), (NEGATIVE[:1], "give pairs")]:
        with pytest.raises(puna.RequestError, match=cause):
            puna.control_vector(deep, POSITIVE, negative, path, threads=1)
    assert not list(tmp_path.iterdir())
    puna.control_vector(deep, POSITIVE, NEGATIVE, path, threads=1)
    with pytest.raises(puna.RequestError, match="layers 0 to 1"):
        puna.load(tiny("llama").gguf, adapters=path)
    with pytest.raises(puna.RequestError, match="from 1 to 4"):
        puna.load(deep, adapters=puna.Adapter(path, layers=(7, 9)))
    with pytest.raises(puna.RequestError, match="cannot be fused"):
        puna.fuse(deep, path, tmp_path / "fused.gguf")
