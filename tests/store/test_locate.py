import shutil

import pytest
from huggingface_hub import constants
from support import llama_cpp
from support.tiny import tiny

from puna.errors import ModelNotFoundError
from puna.gguf import read
from puna.store import locate

USERS_CACHE = constants.HF_HUB_CACHE


def test_a_gguf_file_is_used_in_place(home):
    assert locate(tiny("llama").gguf) == tiny("llama").gguf
    assert not home.exists()


def test_a_folder_is_converted_once_per_tag_and_again_when_changed(tmp_path):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "model")
    first = locate(folder)
    assert locate(str(folder), progress=pytest.fail) == first
    assert read(locate(f"{folder}:Q8_0")).metadata["general.file_type"] == 7
    (folder / "chat_template.jinja").write_text("changed")
    assert read(locate(folder)).metadata["tokenizer.chat_template"] == "changed"
    assert not first.exists()


@pytest.mark.parametrize(
    "name", ["", "absent.gguf", "models/absent.gguf", "../x", "a/..", "a/b/c", "a/b:../c", "a/b\n"]
)
def test_a_bad_name_touches_nothing(name, home):
    with pytest.raises(ModelNotFoundError):
        locate(name)
    assert not home.exists()


@pytest.mark.real
def test_a_real_model(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", USERS_CACHE)
    path = locate("HuggingFaceTB/SmolLM2-135M-Instruct:q8_0")
    *prompt, answer = llama_cpp.tokenize(path, "The capital of France is Paris")
    assert llama_cpp.logits(path, prompt)[-1].argmax() == answer
