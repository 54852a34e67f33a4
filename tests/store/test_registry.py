import base64
import errno
import hashlib
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from support.hub import Registry, digest, running
from support.stores import put, put_in_ollama, weights

from puna import store
from puna.errors import ModelFileError, ModelNotFoundError, RequestError, ResourceError, UnsupportedError

DATA = weights(1)


@pytest.fixture(autouse=True)
def tiny(registry):
    config = {"model_family": "llama", "model_type": "1B", "file_type": "Q4_0", "renderer": "qwen3.5"}
    texts = {"template": b"{{ .Prompt }}!", "system": b"Be brief.", "license": b"MIT"}
    registry.add("library/tiny:latest", config, model=DATA, params={"stop": ["x"]}, **texts)


def offsets(registry):
    return [start for name, start in registry.downloads if name == digest(DATA)]


def test_a_pulled_model_is_found_with_all_that_it_states(registry):
    events = []
    model = store.pull("tiny", progress=events.append)
    assert model == store.find("TINY:latest") == store.find("ollama.com/library/tiny") == store.models()[0]
    assert (model.name, model.path.read_bytes(), model.origin) == ("tiny:latest", DATA, "puna")
    assert (model.template, model.system, model.licenses) == ("{{ .Prompt }}!", "Be brief.", ["MIT"])
    assert (model.parameters, model.renderer, model.details.parameter_size) == ({"stop": ["x"]}, "qwen3.5", "1B")
    assert model.digest == hashlib.sha256(registry.manifests["library/tiny:latest"]).hexdigest()
    assert [events[0].status, events[-1].status] == ["pulling manifest", "success"]
    assert store.ProgressEvent(f"pulling {digest(DATA)[7:19]}", digest(DATA), len(DATA), len(DATA)) in events


def test_only_resolving_downloads_and_only_once(registry):
    with pytest.raises(ModelNotFoundError, match="pull it"):
        store.find("tiny")
    assert not registry.requests
    assert store.locate("tiny").read_bytes() == DATA
    registry.requests.clear()
    assert store.resolve("tiny").system == "Be brief." and not registry.requests


def test_an_update_frees_what_it_replaces(registry):
    old = store.pull("tiny")
    registry.add("library/tiny:latest", model=weights(2))
    assert store.pull("tiny").digest != old.digest and not old.path.exists()


@pytest.mark.parametrize(("ranges", "last"), [(True, 300_000), (False, 0)])
def test_a_broken_download_is_resumed(registry, ranges, last):
    registry.cut_at = 300_000
    with pytest.raises(ModelNotFoundError, match="try again"):
        store.pull("tiny")
    assert not store.models() and offsets(registry) == [0, 300_000]
    registry.cut_at = None
    registry.ranges = ranges
    assert store.pull("tiny").path.read_bytes() == DATA and offsets(registry)[2:] == [last]


def test_a_cancelled_download_is_resumed(registry):
    cancel = threading.Event()
    with pytest.raises(store.CancelledError):
        store.pull("tiny", cancel=cancel, progress=lambda event: event.completed and cancel.set())
    assert not store.models()
    assert store.pull("tiny").path.read_bytes() == DATA and offsets(registry).count(0) == 1


def test_damaged_bytes_are_discarded(registry, blobs):
    registry.spoil = True
    with pytest.raises(ModelFileError, match="damaged"):
        store.pull("tiny")
    assert not blobs() and not store.models()


def test_pulls_at_once_download_once(registry):
    with ThreadPoolExecutor() as pool:
        assert len({model.digest for model in pool.map(store.pull, ["tiny"] * 4)}) == 1
    assert offsets(registry) == [0]


def test_a_removal_during_a_pull_of_the_same_blob(registry):
    registry.add("library/twin:latest", model=DATA)
    store.pull("tiny")
    model = store.pull("twin", progress=lambda event: event.status == "writing manifest" and store.delete("tiny"))
    assert model.path.read_bytes() == DATA


def test_a_full_disk_leaves_the_old_model(registry, monkeypatch):
    old = store.pull("tiny")
    registry.add("library/tiny:latest", model=weights(2))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for module, name, stand_in in [(shutil, "disk_usage", lambda _: SimpleNamespace(free=9)), (os, "fsync", full)]:
        with monkeypatch.context() as patch, pytest.raises(ResourceError, match="make room"):
            patch.setattr(module, name, stand_in)
            store.pull("tiny")
        assert store.find("tiny") == old
    assert store.pull("tiny").path.read_bytes() == weights(2)


def test_blobs_that_ollama_has_are_not_downloaded(registry, tmp_path):
    put_in_ollama(tmp_path / "ollama", registry, "library/tiny:latest")
    assert store.pull("tiny").origin == "puna" and not registry.downloads


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"digest": "sha256:../../../escaped"}, ModelFileError),
        ({"size": -1}, ModelFileError),
        ({"size": 10}, ModelFileError),
        ({"mediaType": "application/vnd.ollama.image.tensor"}, UnsupportedError),
    ],
)
def test_a_bad_manifest_stores_nothing(registry, blobs, change, error):
    manifest = json.loads(registry.manifests["library/tiny:latest"])
    manifest["layers"][0] |= change
    registry.manifests["library/tiny:latest"] = json.dumps(manifest).encode()
    with pytest.raises(error):
        store.pull("tiny")
    assert not blobs() and not store.models()


def test_another_host_must_be_allowed(registry, monkeypatch):
    name = f"{registry.host}/library/tiny:latest"
    with pytest.raises(RequestError, match="PUNA_ALLOWED_REGISTRIES"):
        store.pull(name, insecure=True)
    assert not registry.requests
    monkeypatch.setenv("PUNA_ALLOWED_REGISTRIES", registry.host)
    assert store.pull(name, insecure=True).name == store.models()[0].name == name


def test_an_owners_model_is_sought_on_the_hub_first(registry, hub):
    registry.add("ada/model:latest", model=DATA)
    with pytest.raises(ModelNotFoundError, match=r"ollama\.com/ada/model"):
        store.resolve("ada/model")
    assert not registry.requests
    assert store.pull("ada/model").name == "ada/model:latest"
    with pytest.raises(ModelNotFoundError, match=r"not on Hugging Face.*no model"):
        store.pull("ada/absent")


def test_credentials_stay_with_their_origin(registry, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "for the hub")
    with running(Registry()) as storage:
        registry.token = "secret"
        registry.storage = storage
        storage.blobs = registry.blobs
        store.pull("tiny")
        assert storage.downloads and not any("Authorization" in headers for *_, headers in storage.requests)
        assert {headers["Authorization"] for *_, headers in registry.requests} == {None, "Bearer secret"}

        storage.requests.clear()
        registry.realm = f"{storage.url}/token"
        with pytest.raises(ModelNotFoundError, match="its own address"):
            store.pull("tiny")
        assert not storage.requests


def test_a_push_is_signed_and_sends_only_what_is_missing(registry, tmp_path, monkeypatch):
    key = Ed25519PrivateKey.generate()
    saved = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )
    put(tmp_path / "user" / ".ollama" / "id_ed25519", saved)
    store.pull("tiny")
    store.copy("tiny", "ada/mine:v1")
    del registry.blobs[digest(DATA)]
    registry.token = "secret"
    monkeypatch.setattr("puna.store.blobs.CHUNK", 1 << 16)
    monkeypatch.setattr("puna.store.registry._PART", 1 << 17)

    store.push("ada/mine:v1")
    assert registry.uploads == [DATA] and registry.manifests["ada/mine:v1"] == registry.manifests["library/tiny:latest"]
    path, headers = next((path, headers) for _, path, headers in registry.requests if path.startswith("/token"))
    empty = base64.b64encode(hashlib.sha256().hexdigest().encode()).decode()
    signature = base64.b64decode(headers["Authorization"].partition(":")[2])
    key.public_key().verify(signature, f"GET,{registry.url}{path},{empty}".encode())


def test_a_sign_in_that_is_denied_names_the_key(registry, monkeypatch):
    registry.token = "secret"
    respond = registry.respond
    monkeypatch.setattr(
        registry,
        "respond",
        lambda request, path: request.answer(401, b"") if path == "/token" else respond(request, path),
    )
    with pytest.raises(ModelNotFoundError, match=r"denies access.*id_ed25519\.pub"):
        store.pull("tiny")
    assert [path.partition("?")[0] for _, path, _ in registry.requests][1:] == ["/token"]


def test_a_mirrors_password_is_in_no_error(registry, monkeypatch):
    monkeypatch.setenv("PUNA_REGISTRY", f"http://ada:quince@{registry.host}")
    registry.respond = lambda request, path: None
    with pytest.raises(ModelNotFoundError, match=r"connection to 127\.0\.0\.1 failed") as failure:
        store.pull("tiny")
    assert "quince" not in str(failure.value)
