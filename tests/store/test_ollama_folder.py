"""The folder of a newer Ollama: a second tree of names, links into its blobs, manifest lists and shards."""

import json

import pytest
from support.hub import digest
from support.stores import files_of, put, put_in_newer_ollama, put_in_ollama, shards, weights

from puna import store
from puna.errors import ModelFileError, UnsupportedError
from puna.gguf import read


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "ollama"


def blob(folder, data):
    return folder / "blobs" / digest(data).replace(":", "-")


@pytest.mark.parametrize("link", [True, False], ids=["link", "copy"])
def test_the_newer_tree_hides_the_older(registry, folder, link):
    registry.add("library/kept:latest", model=weights(1))
    put_in_ollama(folder, registry, "library/kept:latest")
    registry.add("library/kept:latest", model=weights(2), system=b"Newer.")
    put_in_newer_ollama(folder, registry, "library/kept:latest", link)
    shadow = f"library/llamacpp:{'a' * 64}"
    registry.manifests[shadow] = registry.manifests["library/kept:latest"]
    put_in_ollama(folder, registry, shadow)

    [model] = store.models()
    assert (model.name, model.system, model.path) == ("kept:latest", "Newer.", blob(folder, weights(2)))
    assert store.resolve("kept") == store.find("registry.ollama.ai/library/kept:latest") == model


def test_a_manifest_list_gives_the_best_variant_that_is_there(registry, folder):
    variants = {runner: f"library/kept:{runner}" for runner in ("mlx", "ggml", "llamacpp")}
    registry.add(variants["mlx"], tensor=b"for Apple's processors")
    registry.add(variants["ggml"], model=weights(1))
    registry.add(variants["llamacpp"], model=weights(2))
    registry.add_list("library/kept:latest", **variants)
    put_in_newer_ollama(folder, registry, "library/kept:latest")
    before = files_of(folder)
    assert store.copy("kept", "mine").path.read_bytes() == weights(2) and files_of(folder) == before

    blob(folder, registry.manifests[variants["llamacpp"]]).unlink()
    assert store.find("kept").path.read_bytes() == weights(1)
    blob(folder, registry.manifests[variants["ggml"]]).unlink()
    with pytest.raises(UnsupportedError, match="no GGUF"):
        store.find("kept")
    assert [model.name for model in store.models()] == ["mine:latest"]


def test_a_manifest_list_may_hold_its_manifests(registry, folder):
    registry.add("library/kept:latest", model=weights(1))
    inline = json.loads(registry.manifests["library/kept:latest"]) | {"runner": "llamacpp"}
    registry.add_list("library/kept:latest")
    listed = json.loads(registry.manifests["library/kept:latest"])
    registry.manifests["library/kept:latest"] = json.dumps(listed | {"manifests": [inline]}).encode()
    put_in_newer_ollama(folder, registry, "library/kept:latest")
    assert store.find("kept").path.read_bytes() == weights(1)

    put(
        folder / "manifests-v2/ollama.com/ada/bad/latest",
        json.dumps(listed | {"manifests": [{"digest": "../x"}]}).encode(),
    )
    with pytest.raises(ModelFileError, match="damaged"):
        store.find("ada/bad")


def test_several_model_layers_are_shards(registry, folder):
    first, second = shards(1, 2)
    registry.add("library/kept:latest", model=first, draft=second)
    text = registry.manifests["library/kept:latest"]
    registry.manifests["library/kept:latest"] = text.replace(b"image.draft", b"image.model")
    put_in_newer_ollama(folder, registry, "library/kept:latest")
    paths = read(store.find("kept").path).paths
    assert [path.resolve() for path in paths] == [blob(folder, first), blob(folder, second)]
    assert len(read(store.create("mine", store.Recipe(base="kept")).path).tensors) == 2


def test_a_model_whose_draft_is_missing_is_still_whole(registry, folder):
    registry.add("library/kept:latest", model=weights(1), draft=weights(2))
    put_in_ollama(folder, registry, "library/kept:latest")
    blob(folder, weights(2)).unlink()
    assert [model.name for model in store.models()] == ["kept:latest"]
    assert store.create("mine", store.Recipe(base="kept")).draft is None
