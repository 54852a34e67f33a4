"""`puna quantize`: its files in both engines, its options, sizes, and refusals."""

import itertools
import os
import shutil

import numpy as np
import pytest
from support import llama_cpp, relative_error
from support.command import puna_command, refusal
from support.edits import arrays, dequantized, loaded_with
from support.stores import write_gguf
from support.sweeps import sweep
from support.tiny import tiny

import puna
from puna.gguf import imatrix_file, read
from puna.gguf.lazy_tensor import LazyTensor
from puna.gguf.writer import rewrite
from puna.models.model_file import read_model
from puna.quant import FORMATS
from puna.workshop.quantize import sensitivity
from puna.workshop.quantize.size_budget import allocate

UP = "blk.0.ffn_up.weight"
DOWN = "blk.0.ffn_down.weight"


@pytest.fixture
def model():
    return tiny("llama", wide=True)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def weights(path, name):
    return arrays(path)[name]


def changed(path, out, **new):
    rewrite(read(path), out, tensors={name: LazyTensor(x.shape, x.view) for name, x in new.items()})
    return out


def logits(path, tokens):
    with puna.load(path, threads=1) as loaded:
        return loaded.logits(tokens)


def imatrix(path, **sums):
    entries = {name: imatrix_file.Entry(x, np.ones(len(x), np.float32)) for name, x in sums.items()}
    imatrix_file.write(path, imatrix_file.Imatrix(entries, ["some.txt"], 3, 512))
    return path


@pytest.mark.parametrize(("name", "type"), [("llama", "Q3_K_M"), ("qwen3moe", "Q4_K_M"), ("mamba2", "Q5_0")])
def test_llama_cpp_runs_our_file_as_well_as_its_own(name, type, out):
    model = tiny(name, wide=True)
    result = puna.quantize(model.gguf, out, type)
    theirs = llama_cpp.quantize(model.gguf, out.with_name("theirs.gguf"), type)
    assert result.size == out.stat().st_size == theirs.stat().st_size
    assert read(out).metadata["general.file_type"] == read(theirs).metadata["general.file_type"]
    ours, peers = (relative_error(llama_cpp.logits(path, model.tokens), model.expected) for path in (out, theirs))
    assert ours < 1.1 * peers


@pytest.mark.parametrize(
    "name", sweep(["llama", "llama-biases", "mixtral", "qwen3", "qwen3moe", "qwen35moe", "gemma2"], every=4)
)
def test_llama_cpp_applies_every_second_scale(name, out):
    model = tiny(name, wide=True)
    written = puna.quantize(model.gguf, out, "NVFP4").tensors
    assert any(name.endswith(".scale") for name in written) == (name not in ("gemma2", "llama-biases"))
    theirs = llama_cpp.logits(out, model.tokens)
    exact = loaded_with(model.gguf, tensors=dequantized(out), device="reference").logits(model.tokens)
    assert relative_error(puna.load(out, device="reference").logits(model.tokens), exact) < 1e-3
    # Both engines also round activations, which can change a choice of experts.
    assert relative_error(theirs, exact) < (0.05 if "moe" in name or name == "mixtral" else 1e-3)
    assert relative_error(theirs, logits(out, model.tokens)) < 0.15


def test_a_second_scale_keeps_small_weights_precise(model, out):
    small = weights(model.gguf, UP) / 1000
    puna.quantize(changed(model.gguf, out.with_name("small.gguf"), **{UP: small}), out, "NVFP4")
    assert relative_error(weights(out, UP) * weights(out, "blk.0.ffn_up.scale"), small) < 0.1


def test_each_expert_has_its_own_importance(out):
    model = tiny("qwen3moe", wide=True)
    name = "blk.0.ffn_up_exps.weight"
    exact = weights(model.gguf, name)
    sums = np.eye(len(exact), exact.shape[-1], dtype=np.float32) * 1000 + 1
    puna.quantize(model.gguf, out, "Q4_K_S", imatrix=imatrix(out.with_name("i.gguf"), **{name: sums}))
    errors = np.square(weights(out, name) - exact).mean(1)
    assert (errors.argmin(1) == range(len(exact))).all() and errors.min(1).max() < errors.mean() / 10
    assert read(out).metadata["quantize.imatrix.file"] == "i.gguf"
    puna.quantize(out, again := out.with_name("again.gguf"), "Q8_0", requantize=True)
    assert "quantize.imatrix.file" not in read(again).metadata


def test_a_neuron_with_large_input_weights_is_guessed_to_matter(model, out):
    up = weights(model.gguf, UP).copy()
    up[5] *= 50
    puna.quantize(changed(model.gguf, out.with_name("loud.gguf"), **{UP: up}), out, "Q4_K_S")
    errors = np.square(weights(out, DOWN) - weights(model.gguf, DOWN)).mean(0)
    assert errors[5] < errors.mean() / 10


def test_overrides_pure_and_dry_run(model, out):
    overrides = {r"blk\.0\.attn_v": "f32", "attn_[vk]": "q8_0"}
    plan = puna.quantize(model.gguf, out, "q4_k_m", overrides=overrides, pure=True, dry_run=True)
    assert not list(out.parent.iterdir())
    calls = []
    made = puna.quantize(model.gguf, out, "q4_k_m", overrides=overrides, pure=True, progress=lambda *a: calls.append(a))
    found = {name: tensor.format.name for name, tensor in read(out).tensors.items()}
    assert made == plan and found == {name: change.after for name, change in plan.tensors.items()}
    names = "blk.0.attn_v", "blk.1.attn_v", "blk.0.attn_k", "output", "output_norm"
    assert [found[f"{name}.weight"] for name in names] == ["F32", "Q8_0", "Q8_0", "Q4_K", "F32"]
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1]


@pytest.mark.slow
def test_a_size_goes_where_it_matters(model, out, monkeypatch):
    """The first layer's MLP adds next to nothing here, so its precision is worth next to nothing."""
    source = changed(model.gguf, out.with_name("in.gguf"), **{DOWN: weights(model.gguf, DOWN) / 30})
    mix = puna.quantize(source, usual := out.with_name("usual.gguf"), "Q4_K_M")
    sized = puna.quantize(source, out, size=mix.size, threads=1)
    assert 0.98 * mix.size < sized.size == out.stat().st_size <= mix.size
    assert sized.tensors[UP].size < 0.6 * sized.tensors["blk.1.ffn_up.weight"].size
    exact = logits(source, model.tokens)
    ours, usual = (relative_error(llama_cpp.logits(path, model.tokens), exact) for path in (out, usual))
    assert ours < 0.8 * usual

    monkeypatch.delattr(sensitivity._Reader, "divergence")  # what was measured is kept
    smaller = puna.quantize(source, None, size=mix.size // 2, overrides={"ffn_down": "Q2_K"}, dry_run=True)
    assert smaller.size <= mix.size // 2 and smaller.tensors[DOWN].after == "Q2_K"


def test_a_size_for_a_model_that_predicts_no_text(out, caplog):
    model = tiny("bert", wide=True)
    size = puna.quantize(model.gguf, None, "Q5_K_M", dry_run=True).size
    assert 0.95 * size < puna.quantize(model.gguf, out, size=size).size <= size
    assert "count alike" in caplog.text


def test_a_size_does_not_starve_a_drafting_head(model, out):
    (source,) = rewrite(read(model.gguf), out, metadata={"llama.nextn_predict_layers": 1})
    size = puna.quantize(source, None, "Q5_K_M", dry_run=True).size
    changes = puna.quantize(source, None, size=size, dry_run=True, threads=1).tensors
    head = changes["blk.1.ffn_up.weight"]
    assert 8 * head.size > 4 * np.prod(head.shape)


def test_one_of_ollamas_files_still_reads_as_it_did(out):
    """Its translation cuts this table to the length of the other, and the vocabulary with it."""
    metadata = {"tokenizer.ggml.tokens": list("abcd"), "tokenizer.ggml.token_type": [1] * 4}
    tensors = {"token_embd.weight": np.ones((4, 32)), "per_layer_token_embd.weight": np.ones((3, 32))}
    puna.quantize(write_gguf(out.with_name("in.gguf"), "gemma3n", metadata, tensors), out, "Q8_0")
    file = read_model(out)
    table = file.tensors["token_embd.weight"]
    assert (table.format.name, table.shape, len(file.metadata["tokenizer.ggml.tokens"])) == ("Q8_0", (3, 32), 3)


def test_allocation_is_within_a_step_of_the_best():
    rng = np.random.default_rng(0)
    formats = [FORMATS[name] for name in ("Q2_K", "Q3_K", "Q4_K", "Q6_K")]
    for _ in range(20):
        sizes = rng.integers(1, 4, 5)
        harms = rng.lognormal(0, 1, 5)
        options = {
            str(i): {f: (int(f.size * size), harm * 4 ** (-f.size / 32)) for f in formats}
            for i, (size, harm) in enumerate(zip(sizes, harms))
        }
        least = sum(choices[formats[0]][0] for choices in options.values())
        room = int(rng.integers(0, least))
        size, harm = np.sum([options[name][format] for name, format in allocate(options, room).items()], 0)
        everything = np.sum(list(itertools.product(*(choices.values() for choices in options.values()))), 1)
        step = 3 * (formats[3].size - formats[2].size)
        assert size <= least + room
        assert harm <= everything[everything[:, 0] <= least + max(room - step, 0), 1].min() * (1 + 1e-9)


def test_refusals(model, out, tmp_path):
    def broken(name, value):
        values = weights(model.gguf, name).copy()
        values.flat[-1] = value
        return changed(model.gguf, tmp_path / f"{name}-{value}.gguf", **{name: values})

    os.link(source := shutil.copy(model.gguf, tmp_path / "in.gguf"), link := tmp_path / "link.gguf")
    puna.quantize(source, eight := tmp_path / "eight.gguf", "Q8_0")
    sound = imatrix(tmp_path / "sound.gguf", **{UP: np.ones((1, 256), np.float32)})
    out.write_bytes(b"earlier")
    for arguments, message in [
        ({"type": None}, "either a type"),
        ({"size": 10**6}, "either a type"),
        ({"type": "Q4_X"}, "choose one of F32"),
        ({"type": None, "size": 1000}, "needs at least"),
        ({"type": None, "size": -1}, "invalid size"),
        ({"type": None, "size": 10**6, "pure": True}, "no use"),
        ({"threads": 0}, "threads"),
        ({"out": None}, "name the file"),
        ({"out": link}, "own files"),
        ({"out": sound, "imatrix": sound}, "own files"),
        ({"out": tmp_path / "absent" / "out.gguf"}, "cannot write"),
        ({"model": eight}, "already Q8_0"),
        ({"model": sound}, "no matrices"),
        ({"model": broken(UP, np.nan)}, f"{UP} has values that are not finite"),
        ({"model": broken("output.weight", 1e9)}, "too large for Q6_K"),
        ({"model": broken("output_norm.weight", np.inf)}, "output_norm.weight has values that are not finite"),
        ({"overrides": {"attn_x": "Q8_0"}}, "finds no matrix"),
        ({"overrides": {"(": "Q8_0"}}, "not a regular expression"),
        ({"overrides": {"attn": "Q4_K_M"}}, "no format 'Q4_K_M'"),
        ({"imatrix": imatrix(tmp_path / "other.gguf", other=np.ones((1, 4), np.float32))}, "none of this model's"),
        ({"imatrix": imatrix(tmp_path / "narrow.gguf", **{UP: np.ones((1, 4), np.float32)})}, "does not fit"),
    ]:
        with pytest.raises(puna.PunaError, match=message):
            puna.quantize(**{"model": source, "out": out, "type": "Q4_K_M"} | arguments)
    assert out.read_bytes() == b"earlier" and not list(tmp_path.glob(".*"))


def test_the_command(out):
    source = tiny("llama").gguf
    listing, notes = puna_command("quantize", source, out, "q4_k_m", "--dry-run", "--override", "attn_q=q4_1")
    assert "blk.0.attn_q.weight 64 x 64 F32 Q4_1 2,560" in " ".join(listing.split()) and not out.exists()
    assert "tensors get Q5_0, since Q4_K needs widths that 256 divides" in notes
    summary, _ = puna_command("quantize", source, out, "Q8_0")
    assert f"({out.stat().st_size:,} bytes)" in summary
    assert "needs at least" in refusal("quantize", source, out, "--size", "1KB")
