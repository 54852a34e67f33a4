"""Perplexity and divergence, against transformers and llama.cpp, and files of logits."""

import json
import re
import shutil
import subprocess
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import vocabularies
from support.command import puna_command
from support.tiny import long, tiny

import puna
from puna.workshop import text_chunks
from puna.workshop.perplexity import saved_logits

TEXT = "\n\n".join(vocabularies.CORPUS * 8)
IDS = np.random.default_rng(0).integers(5, 200, 700).tolist()


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    path = tmp_path_factory.mktemp("rounded") / "q4_0.gguf"
    puna.convert(long("llama").folder, path, "q4_0")
    return path


@pytest.fixture(scope="module")
def model():
    with puna.load(long("llama").gguf, threads=1) as loaded:
        yield loaded


def llama_perplexity(label, model, *arguments):
    """The figure and error after a label. On a busy machine the program may exit before its last lines are logged."""
    program = shutil.which("llama-perplexity") or pytest.skip("llama-perplexity is not on PATH")
    command = [program, "-m", model, "-c", "64", "-b", "64", "-t", "1", "--no-escape", *arguments]
    for _ in range(40):
        result = subprocess.run(command, check=True, capture_output=True, text=True)
        if found := re.search(label + r" *([\d.]+) \S+ +([\d.]+)", result.stdout + result.stderr):
            return [float(number) for number in found.groups()]
    pytest.fail(result.stdout + result.stderr)


def chunks_of(model, context, stride):
    opening = [model.tokenizer.bos] * model.tokenizer.add_bos
    return [opening + IDS[i + len(opening) : i + context] for i in range(0, len(IDS) - context + 1, stride)]


@pytest.mark.parametrize(
    ("name", "context", "stride"), [("llama", 33, None), ("llama", 40, 39), ("llama", 700, None), ("mamba2", 600, 550)]
)
def test_perplexity_is_that_of_transformers(name, context, stride):
    with puna.load(long(name).gguf, threads=1) as model:
        found = puna.perplexity(model, IDS, context=context, stride=stride)
        losses = []
    first = context - 1 - stride if stride else context // 2
    for ids in chunks_of(model, context, stride or context):
        logits = torch.tensor(long(name).reference(ids))
        losses += torch.nn.functional.cross_entropy(logits[first:-1], torch.tensor(ids[first + 1 :]), reduction="none")
    expected = np.exp(np.mean(losses))
    assert (found.tokens, found.base) == (len(losses), None)
    assert found.perplexity == pytest.approx(expected, rel=1e-3)
    assert found.error == pytest.approx(expected * np.std(losses, ddof=1) / len(losses) ** 0.5, rel=1e-2)


def test_divergence_is_that_of_torch(model, rounded):
    with puna.load(rounded, threads=1) as other:
        found = puna.perplexity(other, IDS, base=model, context=100).base
        p, q = (
            torch.tensor(np.concatenate([m.logits(ids)[50:-1] for ids in chunks_of(m, 100, 100)]))
            .double()
            .log_softmax(1)
            for m in (model, other)
        )
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(1).numpy()
    expected = [kl.mean(), *np.percentile(kl, [50, 99, 100]), (p - q).abs().max().item()]
    assert [found.kl, found.kl_median, found.kl_99, found.kl_max, found.difference] == pytest.approx(expected, rel=1e-3)
    assert found.same_top == pytest.approx((p.argmax(1) == q.argmax(1)).double().mean().item())
    assert found.perplexity == puna.perplexity(model, IDS, context=100).perplexity


def test_llama_cpp_agrees_and_files_go_both_ways(model, rounded, tmp_path):
    text = tmp_path / "text"
    ours = tmp_path / "ours"
    theirs = tmp_path / "theirs"
    text.write_text(TEXT, encoding="utf-8")
    said = llama_perplexity("PPL =", long("llama").gguf, "-f", text, "--chunks", "6", "--kl-divergence-base", theirs)
    found = puna.perplexity(model, TEXT, context=64, chunks=6, save=ours, save_format="llama.cpp")
    assert [found.perplexity, found.error] == pytest.approx(said, rel=5e-3)
    assert ours.stat().st_size == theirs.stat().st_size
    assert abs(puna.perplexity(model, TEXT, base=theirs).base.kl) < 1e-4
    kl, _ = llama_perplexity("Mean +KLD:", rounded, "--kl-divergence-base", ours, "--kl-divergence")
    # The two engines round activations differently.
    assert puna.perplexity(rounded, base=ours, threads=1).base.kl == pytest.approx(kl, rel=0.05)


def test_a_later_run_is_checked_against_saved_logits(model, rounded, tmp_path):
    saved = tmp_path / "saved"
    first = puna.perplexity(model, TEXT, context=48, stride=20, chunks=3, save=saved)
    again = json.loads(puna_command("perplexity", long("llama").gguf, "--base", saved, "--tolerance", 0, "--json")[0])
    assert (again["perplexity"], again["base"]["difference"], again["base"]["same_top"]) == (first.perplexity, 0, 1)
    assert "more than 0.01" in puna_command("perplexity", rounded, "--base", saved, "--tolerance", 0.01, status=1)[1]
    direct = puna.perplexity(rounded, TEXT, base=model, context=48, stride=20, chunks=2, threads=1)
    assert puna.perplexity(rounded, TEXT, base=saved, chunks=2, threads=1) == direct


def test_refusals(model, rounded, tmp_path):
    saved = tmp_path / "saved"
    puna.perplexity(model, IDS, context=16, chunks=2, save=saved)
    for cause, text, arguments in [
        ("no text", None, {}),
        ("too few", "short", {}),
        ("stride must", IDS, {"context": 8, "stride": 8}),
        ("less than 3", IDS, {"context": 2}),
        ("token id", [10**6] * 600, {}),
        ("another text", IDS[1:], {"base": saved}),
        ("another context", None, {"base": saved, "context": 8}),
        ("own files", None, {"base": saved, "save": saved}),
        ("does not hold logits", IDS, {"save": rounded}),
        ("no place for a stride", IDS, {"stride": 3, "save": saved, "save_format": "llama.cpp"}),
        ("loaded already", IDS, {"threads": 1}),
        ("another vocabulary", IDS, {"base": tiny("gemma2").gguf, "context": 16}),
    ]:
        with pytest.raises(puna.RequestError, match=cause):
            puna.perplexity(model, text, **arguments)
    with pytest.raises(puna.RequestError, match="another vocabulary"):
        puna.perplexity(tiny("gemma2").gguf, base=saved)
    assert list(tmp_path.iterdir()) == [saved]


@pytest.mark.parametrize("format", saved_logits.FORMATS)
def test_damaged_logits_are_refused_or_read(format, model, tmp_path):
    path = tmp_path / "saved"
    puna.perplexity(model, IDS, context=4, chunks=1, save=path, save_format=format)
    sound = path.read_bytes()

    @settings(derandomize=True, deadline=None, max_examples=60)
    @given(st.integers(8, 90), st.binary(max_size=4), st.integers(0, 4))
    def check(place, data, removed):
        path.write_bytes(sound[:place] + data + sound[place + removed :])
        try:
            assert np.isfinite(puna.perplexity(model, base=path).base.kl)
            assert len(data) == removed
        except puna.PunaError as error:
            assert "\n" not in str(error)

    check()


@pytest.mark.parametrize("name", ["llama", "gemma2", "phi3"])
def test_tokenizing_in_pieces_changes_nothing(name, monkeypatch):
    monkeypatch.setattr(text_chunks, "_PIECE", 301)
    tokenizer = puna.load_tokenizer(tiny(name).gguf)
    text = TEXT + "日本語" * 300 + " \n\n" * 200 + "end"
    assert text_chunks.tokenized(tokenizer, text).tolist() == tokenizer.tokenize(text, add_special=True)


def test_memory_does_not_follow_the_text(model):
    def peak(chunks):
        tracemalloc.start()
        puna.perplexity(model, IDS * 8, base=model, context=128, chunks=chunks)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(40) < 1.2 * peak(2)
