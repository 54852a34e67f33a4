import socket

import pytest
from huggingface_hub import constants
from support.hub import Hub, Registry, running


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty store, a user who has no other models, and a network that is switched off until `hub` is asked for."""
    for name, folder in {"PUNA_HOME": "home", "OLLAMA_MODELS": "ollama", "HOME": "user", "HF_HUB_CACHE": "hf"}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    monkeypatch.setenv("PUNA_REGISTRY", "none")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "home"


@pytest.fixture
def hub(monkeypatch):
    look_up = socket.getaddrinfo

    def loopback_only(host, *arguments, **keywords):
        assert host == "127.0.0.1", f"a test asked for {host}"
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    with running(Hub()) as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def registry(hub, monkeypatch):
    with running(Registry()) as server:
        monkeypatch.setenv("PUNA_REGISTRY", server.url)
        yield server


@pytest.fixture
def blobs(home):
    return lambda: sorted(path.name for path in home.glob("models/v1/blobs/*"))
