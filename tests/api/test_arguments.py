"""An argument of the wrong kind is named before any work is done."""

import numpy as np
import pytest
from support.command import puna_command
from support.tiny import tiny

import puna


@pytest.mark.parametrize(
    ("name", "given", "said"),
    [
        ("merge", {"out": None}, "out must be a text or a path, not NoneType"),
        ("merge", {"out": "a\0b"}, "out cannot be 'a.x00b'"),
        ("merge", {"out": "a" * 5000}, "too long"),
        ("split", {"out": "out", "progress": 1}, "progress must be a function"),
        ("edit", {"out": "out", "set": 1}, "set must be a dict"),
        ("fuse", {"out": "out", "adapters": ["a" * 5000]}, "an adapter's path cannot be"),
        ("quantize", {"out": "out", "type": "Q8_0", "pure": "false"}, "invalid pure"),
        ("perplexity", {"text": "a", "threads": "\udcff"}, "invalid setting"),
        ("evaluate", {"questions": 1}, "questions must be"),
        ("evaluate", {"questions": "~nobody-has-this-name/a"}, "cannot read"),
    ],
)
def test_it_is_refused_and_nothing_is_written(name, given, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(puna.PunaError, match=said):
        getattr(puna, name)(tiny("llama").gguf, **given)
    assert not list(tmp_path.iterdir())


def test_numpy_values_stand_for_plain_ones():
    plain = puna.perplexity(tiny("llama").gguf, list(range(5, 21)), context=8, threads=1)
    assert puna.perplexity(tiny("llama").gguf, np.arange(5, 21), context=np.int64(8), threads=1) == plain


def test_the_name_of_a_text_need_not_be_unicode(tmp_path):
    puna.imatrix(tiny("llama").gguf, "the sky " * 9, tmp_path / "out", context=8, dataset="caf\udce9.txt", threads=1)
    assert puna.show(tmp_path / "out").metadata["imatrix.datasets"] == ["caf\ufffd.txt"]


def test_a_file_that_is_not_json_is_named(tmp_path):
    for text in ('```json\n{"type": "object"}\n```', "[" * 5000):
        (tmp_path / "schema.json").write_text(text)
        _, err = puna_command("run", "absent.gguf", "Hi", "--schema", f"@{tmp_path / 'schema.json'}", status=2)
        assert "schema.json is not JSON" in err


def test_a_models_methods_name_what_is_wrong():
    with puna.load(tiny("llama").gguf, threads=1) as model:
        for call, said in [
            (lambda: model.detokenize(5), "only a list of token ids"),
            (lambda: model.score([5, 6], logprobs=True), "invalid logprobs"),
            (lambda: model.save_state("\ud800", [5, 6]), "the path of a file cannot be"),
        ]:
            with pytest.raises(puna.RequestError, match=said):
                call()
