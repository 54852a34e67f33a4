"""Embedding models that puna 0.1.0 stored without their length limit and prompts."""

import re
import shutil

import pytest
from huggingface_hub import constants, snapshot_download
from support import relative_error
from support.sentences import LIMIT, LONG, PROMPTS, sentence_folder, sentence_transformer

import puna
from puna import store
from puna.models.sentence_settings import SentenceSettings
from puna.workshop.convert import folder as converting

NAME = "owner/embedder"


@pytest.fixture
def folder(tmp_path):
    return sentence_folder(tmp_path, "bert", prompts=PROMPTS, default_prompt_name="query", include_prompt=False)


@pytest.fixture
def old_store(folder, hub, monkeypatch):
    """That version neither fetched the two files of settings nor wrote their keys."""
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    hub.repositories[NAME] = files
    descriptions = converting.descriptions
    with monkeypatch.context() as patch:
        patch.setattr(SentenceSettings, "metadata", lambda *_: {})
        patch.setattr(converting, "descriptions", lambda names: [x for x in descriptions(names) if "sentence" not in x])
        stored = store.pull(NAME)
    assert "bert.max_seq_length" not in puna.show(NAME).metadata
    return stored


def _check(name, folder):
    with puna.load(name, device="reference") as model:
        assert model.context == LIMIT
        vectors = model.embed(LONG, truncate=True, normalize=False)
    assert relative_error(vectors, sentence_transformer(folder).encode([LONG])) < 1e-3


def test_the_settings_are_downloaded_once_and_the_model_is_unchanged(old_store, folder, hub):
    store.copy(NAME, "embed")
    hub.downloads.clear()
    _check("embed", folder)
    assert hub.downloads and all(re.search(r"config.*\.json$", name) for name, _ in hub.downloads)
    assert store.find(NAME).digest == old_store.digest
    store.delete(NAME)
    hub.requests.clear()
    _check("embed", folder)
    assert not hub.requests


def test_the_hugging_face_cache_spares_the_network(old_store, folder, hub):
    snapshot_download(NAME, allow_patterns="*.json")
    hub.requests.clear()
    _check(NAME, folder)
    assert not hub.requests


def test_without_the_settings_it_loads_and_names_the_remedy(old_store, folder, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with puna.load(NAME, device="reference") as model:
            assert model.context == 128 and "pull, create or convert it again" in caplog.text
    store.pull(NAME)
    assert puna.show(NAME).metadata["bert.max_seq_length"] == LIMIT
    _check(NAME, folder)


def test_a_folder_is_converted_again_when_its_settings_appear(folder, tmp_path):
    shutil.move(folder / "sentence_bert_config.json", tmp_path)
    with puna.load(folder, device="reference") as model:
        assert model.context == 128
    shutil.move(tmp_path / "sentence_bert_config.json", folder)
    _check(folder, folder)
