"""Splitting, merging and editing GGUF files."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
from support import llama_cpp
from support.command import puna_command, refusal
from support.tiny import tiny

import puna
from puna.gguf.lazy_tensor import LazyTensor
from puna.gguf.writer import Shards, rewrite
from puna.models.model_file import read_model


def gguf_split(*arguments):
    program = shutil.which("llama-gguf-split") or pytest.skip("llama-gguf-split is not on PATH")
    subprocess.run([program, *arguments], check=True, capture_output=True)


def fields(path):
    """As the gguf package reads them."""
    found = gguf.GGUFReader(path).fields.items()
    return {key: (field.types, field.contents()) for key, field in found if not key.startswith(("GGUF.", "split."))}


@pytest.fixture
def model():
    return tiny("llama").gguf


@pytest.fixture
def odd(tmp_path):
    """Every type of value, a wide alignment, and a name that Ollama's files have."""
    writer = gguf.GGUFWriter(tmp_path / "odd.gguf", "gptoss")
    writer.add_custom_alignment(128)
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = "é" if kind.name == "STRING" else 1
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    writer.add_array("nested", [[1, 2], [3]])
    for i in range(3):
        writer.add_tensor(f"blk.{i}.attn_out.weight", np.full((3, 5), i, np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "odd.gguf"


def test_shards_are_llama_cpps(model, tmp_path):
    ours = puna.split(model, tmp_path / "ours.gguf", max_tensors=8)
    gguf_split("--split-max-tensors", "8", model, tmp_path / "theirs")
    theirs = sorted(tmp_path.glob("theirs-*"))
    assert len(ours) == len(theirs) > 2
    for a, b in zip(ours, theirs):
        assert fields(a) == fields(b)
        assert [t.name for t in gguf.GGUFReader(a).tensors] == [t.name for t in gguf.GGUFReader(b).tensors]
    puna.merge(theirs[1], tmp_path / "a.gguf")
    gguf_split("--merge", ours[0], tmp_path / "b.gguf")
    puna.merge(tmp_path / "b.gguf", tmp_path / "c.gguf")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "c.gguf").read_bytes() == model.read_bytes()


def test_shards_keep_within_a_size(model, tmp_path):
    limit = max(tensor.size for tensor in puna.show(model).tensors.values()) + 1000
    paths = puna_command("split", model, tmp_path / "v1.5", "--max-size", limit)[0].split()
    assert sorted(map(str, tmp_path.glob("v1.5-*"))) == paths
    assert max(path.stat().st_size for path in tmp_path.iterdir()) <= limit
    assert np.array_equal(llama_cpp.logits(paths[0], [5, 6]), llama_cpp.logits(model, [5, 6]))
    with pytest.raises(puna.RequestError, match="alone"):
        puna.split(model, tmp_path / "small", max_size=limit - 1000)


def test_every_type_survives(odd, tmp_path):
    puna.merge(puna.split(odd, tmp_path / "part", max_tensors=1)[2], tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == odd.read_bytes()


def test_tensors_are_replaced_under_the_names_they_are_read_by(odd, tmp_path):
    new = LazyTensor((3, 5), lambda: np.full((3, 5), 7, np.float32))
    seen = []
    changes = {"blk.1.attn_output.weight": new, "more": new}
    rewrite(read_model(odd), tmp_path / "out.gguf", tensors=changes, progress=lambda *counts: seen.append(counts))
    found = {t.name: t.data.mean() for t in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
    assert found == {"blk.0.attn_out.weight": 0, "blk.1.attn_out.weight": 7, "blk.2.attn_out.weight": 2, "more": 7}
    assert seen == [(30, 180), (90, 180), (120, 180), (180, 180)]


def test_a_failure_leaves_no_shard(odd, tmp_path):
    with pytest.raises(ZeroDivisionError):
        rewrite(read_model(odd), tmp_path / "out", tensors={"last": LazyTensor((1,), lambda: 1 / 0)}, shards=Shards(1))
    assert list(tmp_path.iterdir()) == [odd]


def test_no_input_is_overwritten(odd, tmp_path):
    shards = puna.split(odd, tmp_path / "part", max_tensors=1)
    (tmp_path / "link").symlink_to(shards[2])
    for out in (shards[1], tmp_path / "link", tmp_path):
        with pytest.raises(puna.RequestError, match=r"own files|folder"):
            puna.merge(shards[0], out)
    with pytest.raises(puna.RequestError, match="own files"):
        puna.split(shards[0], tmp_path / "part", max_tensors=1)


def test_keys_keep_their_types(odd, tmp_path):
    texts = {"one.INT8": "-5", "one.FLOAT64": "2", "one.BOOL": "False", "one.STRING": "12", "many.UINT16": "[4, 5]"}
    texts |= {"new.count": "3", "new.less": "-3", "new.text": "a=b", "new.quoted": '"1.0"', "new.list": '["a"]'}
    flags = [part for pair in texts.items() for part in ("--set", "=".join(pair))]
    puna_command("edit", odd, tmp_path / "out.gguf", *flags, "--remove", "nested")
    before = fields(odd)
    after = fields(tmp_path / "out.gguf")
    kinds = gguf.GGUFValueType
    assert [after[key][1] for key in texts] == [-5, 2.0, False, "12", [4, 5], 3, -3, "a=b", "1.0", ["a"]]
    assert before.keys() - after.keys() == {"nested"}
    assert all(after[key][0] == before[key][0] for key in before.keys() - {"nested"})
    assert (after["new.count"][0], after["new.less"][0]) == ([kinds.UINT32], [kinds.INT32])


@pytest.mark.parametrize(
    "changes",
    [
        *({"set": {key: value}} for key, value in [("one.UINT8", 256), ("one.UINT8", "1.5"), ("one.FLOAT32", 1e39)]),
        *({"set": {key: value}} for key, value in [("one.STRING", 1), ("x", [1, "a"]), ("x", {}), ("x", "\ud800")]),
        *({"set": {key: 1}} for key in ("", "a\n", "split.no", "general.alignment", 5)),
        {"remove": ["absent"]},
        {"set": {"one.INT8": 1}, "remove": ["one.INT8"]},
        {},
    ],
)
def test_bad_edits_are_refused(changes, odd, tmp_path):
    with pytest.raises(puna.RequestError):
        puna.edit(odd, tmp_path / "out.gguf", **changes)
    assert list(tmp_path.iterdir()) == [odd]


def test_a_chat_template_is_stored_and_shown(model, tmp_path):
    out = tmp_path / "out.gguf"
    (tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbf<{{ messages[0].content }}>\r\n!")
    puna.edit(model, out, chat_template=tmp_path / "chat.jinja")
    assert puna_command("show", out, "--template")[0] == "<{{ messages[0].content }}>\n!\n"
    shown = json.loads(puna_command("show", out, "--json")[0])
    reader = gguf.GGUFReader(out)
    assert shown["metadata"].items() >= {key: value for key, (_, value) in fields(out).items()}.items()
    assert [(t["name"], t["shape"]) for t in shown["tensors"]] == [(t.name, t.shape.tolist()) for t in reader.tensors]
    assert len(puna_command("show", out, "--tensors")[0].splitlines()) == len(reader.tensors)
    assert "own files" in refusal("edit", out, out, "--set", "general.name=x")
