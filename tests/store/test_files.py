"""Reading the text files that users give, and writing files so that they last."""

import os
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.stores import put, put_in_ollama, weights
from support.tiny import tiny

from puna import files, store
from puna.errors import RequestError
from puna.models.settings import JsonConfig

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=40), st.sampled_from(ENCODINGS))
def test_a_byte_order_mark_names_the_encoding_of_a_pipe(text, encoding):
    reading, writing = os.pipe()
    os.write(writing, ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding))
    os.close(writing)
    assert files.read_user_text(reading) == text
    os.close(reading)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_models_json_may_have_a_byte_order_mark(tmp_path, encoding):
    assert JsonConfig.read(put(tmp_path / "config.json", '\ufeff{"é": 1}'.encode(encoding))).values == {"é": 1}


@pytest.mark.parametrize("data", ["é".encode("cp1252"), "text".encode("utf-16")[:-1]])
def test_other_bytes_are_refused(tmp_path, data):
    with pytest.raises(RequestError, match="save it as UTF-8"):
        files.read_user_text(put(tmp_path / "text", data))


def test_files_are_synced_before_they_appear_and_their_folder_after(tmp_path, monkeypatch):
    paths = [tmp_path / "first", tmp_path / "second"]
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, paths[1].exists())))
    with files.replacing_all(paths) as partials:
        for partial in partials:
            partial.write_text("new")
    assert synced == [*((path.stat().st_ino, False) for path in paths), (tmp_path.stat().st_ino, True)]


def test_a_private_file_stays_private_when_it_is_replaced(tmp_path, umask):
    put(tmp_path / "private", b"old").chmod(0o600)
    for name, expected in {"private": 0o600, "new": 0o644}.items():
        with files.replacing(tmp_path / name) as partial:
            partial.write_text("new")
            assert mode(partial.parents[1]) == 0o700
        assert mode(tmp_path / name) == expected


def open_to_others(root):
    return {path for path in [root, *root.rglob("*")] if mode(path) & 0o077 and (path.is_dir() or path.stat().st_size)}


def test_the_store_is_private_and_ollamas_files_are_not_touched(registry, home, tmp_path, umask):
    registry.add("library/theirs:latest", model=weights(1), system=b"Their secret.")
    put_in_ollama(tmp_path / "ollama", registry, "library/theirs:latest")
    put(tmp_path / "m.gguf", weights(2))
    store.create_from_modelfile("made", "FROM m.gguf\nSYSTEM My secret.", tmp_path)
    store.create_from_modelfile("converted", f"FROM {tiny('llama').folder}", tmp_path)
    store.locate(tiny("llama").folder)
    linked = store.copy("theirs", "mine").path
    root = home / "models" / "v1"
    assert open_to_others(root) == {linked}

    for path in [root, *root.rglob("*")]:  # as version 0.1.0 left them
        path.chmod(0o755 if path.is_dir() else 0o644)
    assert store.find("made").system == "My secret."
    assert open_to_others(root) == {linked}
    assert {mode(path) for path in (tmp_path / "ollama" / "blobs").iterdir()} == {0o644}
