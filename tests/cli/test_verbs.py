import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from support import relative_error
from support.command import puna_command, refusal
from support.tiny import tiny

import puna
from puna.files import home


def test_help_imports_nothing_slow():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "puna", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "msgspec", "llvmlite", "tokenizers", "prompt_toolkit", "huggingface_hub"}
    assert all(
        f"  {verb} " in result.stdout for verb in ["bench", "convert", "doctor", "embed", "fit", "run", "tokenize"]
    )


DAMAGE = {
    "cut header": (lambda data: data[:200], ""),
    "cut weights": (lambda data: data[:-1000], ""),
    "not GGUF": (lambda data: b"<html>" + data, "GGUF"),
    "huge count": (lambda data: data[:8] + b"\xff" * 8 + data[16:], ""),
    "architecture": (lambda data: data.replace(b"llama", b"yeti9"), "yeti9"),
    "missing tensor": (lambda data: data.replace(b"blk.1.ffn_up.weight", b"blk.1.ffn_xx.weight"), "blk.1.ffn_up"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_one_line(path, tmp_path, kind):
    damage, cause = DAMAGE[kind]
    damaged = tmp_path / "damaged.gguf"
    damaged.write_bytes(damage(path.read_bytes()))
    assert (cause or "damaged.gguf") in refusal("run", damaged, "Hi")


def test_a_missing_file_is_one_line(tmp_path):
    assert "no file or folder" in refusal("fit", tmp_path / "absent.gguf")


def test_convert(path, tmp_path):
    out, err = puna_command("convert", tiny("llama").folder, "-o", tmp_path / "m.gguf", "--type", "F32")
    assert (out, err) == ("", "Converting\n")
    assert (tmp_path / "m.gguf").read_bytes() == path.read_bytes()
    assert "cannot write" in refusal("convert", tiny("llama").folder, "-o", tmp_path / "absent" / "m.gguf")


def test_tokenize(path):
    text = "Grüße, <|im_end|>\nsky"
    expected = tiny("llama").tokenizer.encode(text, add_special_tokens=False)
    assert json.loads(puna_command("tokenize", path, "--parse-special", input=text.encode())[0]) == expected
    assert int(puna_command("tokenize", path, text, "--show", "count")[0]) > len(expected)
    lines = [line.split("\t") for line in puna_command("tokenize", path, "a\nsky", "--show", "pieces")[0].splitlines()]
    assert "".join(json.loads(piece) for _, piece in lines) == "a\nsky"


def test_embed():
    bert = tiny("bert")
    out, _ = puna_command("embed", bert.gguf, "--no-normalize", input=b"\xef\xbb\xbfthe sky\r\n\r\na small dog\r\n")
    lines = [json.loads(line) for line in out.splitlines()]
    assert [line["text"] for line in lines] == ["the sky", "a small dog"]
    for line in lines:
        assert relative_error(np.array(line["embedding"]), bert.reference(bert.tokenizer.encode(line["text"]))) < 1e-3


def test_fit(path):
    plan = json.loads(puna_command("fit", path, "--memory", "1.5GiB", "--context", 100, "--json")[0])
    assert (plan["available"], plan["context"], plan["weights"]) == (3 << 29, 100, puna.fit(path).weights)
    assert "256 tokens" in puna_command("fit", path)[0]
    assert "needs at least" in refusal("fit", path, "--memory", "1M")


@pytest.mark.slow
def test_doctor(monkeypatch):
    out, _ = puna_command("doctor")
    assert str(home()) in out and "agree with the reference" in out
    monkeypatch.setenv("PUNA_CPU", "abacus")
    assert "abacus" in puna_command("doctor", status=1)[1]


def test_warnings_go_to_standard_error(path, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PUNA_HOME", str(tmp_path / "file"))
    out, err = puna_command("run", path, "Hi", "--max-tokens", 1)
    assert "Warning: new kernels will be compiled on every start" in err and "Warning" not in out


def test_bench_sweeps_and_compares(path, tmp_path):
    quick = ["bench", path, "--prompt", 9, "--tokens", 3, "--runs", 1, "--format", "json"]
    old = tmp_path / "old.json"
    new = tmp_path / "new.json"
    old.write_text(puna_command(*quick, "--depth", "0,40", "--streams", "1,3", "--threads", "1,2")[0])
    new.write_text(puna_command(*quick, "--threads", 1)[0])
    before, after = (json.loads(file.read_text())["results"] for file in (old, new))
    assert len({(line["threads"], line["streams"], line["depth"]) for line in before}) == 8

    lines = list(csv.DictReader(puna_command("bench", "--compare", old, new, "--format", "csv")[0].splitlines()))
    assert float(lines[0]["prefill_ratio"]) == pytest.approx(after[0]["prefill"] / before[0]["prefill"], abs=1e-3)
    assert [line["prefill_new"] for line in lines[1:]] == [""] * 7
    assert len(puna_command("bench", "--compare", old, new)[0].splitlines()) == 9


def test_bench_refuses(path, tmp_path):
    (tmp_path / "other.json").write_text("{}")
    assert "not a run saved by" in refusal("bench", "--compare", *[tmp_path / "other.json"] * 2)
    assert "the context holds 256" in refusal("bench", path, "--format", "json")
