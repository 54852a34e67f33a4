"""The store's verbs."""

import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from starlette.datastructures import Headers
from support.command import puna_here
from support.hub import Server, running
from support.stores import put, weights

from puna import store
from puna.batch.requests import Requests
from puna.cli import client
from puna.server.catalog import Catalog
from puna.server.guards import Guards, Right


def test_a_model_from_pull_to_push(registry, tmp_path):
    registry.add("library/tiny:1b", model=weights(1), system=b"Be \x1b[31mbrief.", license=b"MIT")
    puna_here("pull", "tiny:1b")
    modelfile = put(tmp_path / "Modelfile", b'\xef\xbb\xbffrom tiny:1b\r\nSYSTEM """a\r\nb"""\r\nPARAMETER top_k 3\r\n')
    puna_here("create", "mine", "-f", modelfile)
    assert puna_here("show", "mine", "--system") == "a\nb\n" and puna_here("show", "mine", "--license") == "MIT\n"
    assert ["top_k", "3"] in [line.split() for line in puna_here("show", "mine", "-v").splitlines()]
    assert "\x1b" not in puna_here("show", "tiny:1b") + puna_here("show", "tiny:1b", "--modelfile")

    target = f"{registry.host}/ada/mine"
    puna_here("cp", "mine", target)
    puna_here("push", target, "--insecure")
    assert "ada/mine:latest" in registry.manifests
    puna_here("rm", target, "tiny:1b")
    header, row = (line.split() for line in puna_here("ls").splitlines())
    assert header[:2] == ["NAME", "ID"] and row[:4] == ["mine:latest", store.find("mine").digest[:12], "400", "KB"]
    assert len(puna_here("list", "other").splitlines()) == 1
    assert "not found" in puna_here("rm", "tiny:1b", status=1)


class Ollama(Server):
    def respond(self, request, path):
        if path == "/api/ps":
            until = (datetime.now(UTC) + timedelta(seconds=290)).isoformat()
            model = {"name": "m:1b", "digest": "d" * 64, "size": 2 * 10**9, "expires_at": until, "context_length": 64}
            return request.answer(200, {"models": [model]})
        self.asked = json.loads(request.body)
        return request.answer(*((200, {}) if self.asked["model"] == "m:1b" else (404, {"error": "no such model"})))


def test_ps_and_stop_ask_the_server(monkeypatch):
    with running(Ollama()) as server:
        monkeypatch.setenv("OLLAMA_HOST", server.host)
        assert (
            " ".join(puna_here("ps").splitlines()[1].split())
            == f"m:1b {'d' * 12} 2.0 GB 100% CPU 64 4 minutes from now"
        )
        puna_here("stop", "m:1b")
        assert server.asked["keep_alive"] == 0
        assert "no such model" in puna_here("stop", "other", status=1)
        server.respond = lambda request, path: None
        assert "puna serve" in puna_here("ps", status=1)


@pytest.mark.parametrize("host", ["127.0.0.1:port", "ftp://127.0.0.1"])
def test_a_bad_address_is_named(monkeypatch, host):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert "OLLAMA_HOST" in puna_here("ps", status=1)


def test_a_key_may_end_in_a_line_break_and_is_never_shown(monkeypatch):
    with running(Ollama()) as server:
        monkeypatch.setenv("OLLAMA_HOST", server.host)
        monkeypatch.setenv("PUNA_ADMIN_KEY", "quince\r\n")
        puna_here("ps")
        sent = Headers({"authorization": server.requests[0][-1]["Authorization"]})
        Guards(admin_key="quince\r").check_right(sent, Right.MANAGE)
        monkeypatch.setenv("PUNA_ADMIN_KEY", "quince\njam")
        assert "quince" not in puna_here("ps", status=1)


def test_the_key_reaches_neither_a_proxy_nor_the_target_of_a_redirect(monkeypatch):
    with running(Ollama()) as server, running(Ollama()) as other:
        monkeypatch.setenv("OLLAMA_HOST", server.host)
        monkeypatch.setenv("PUNA_API_KEY", "quince")
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, other.url)
        monkeypatch.setenv("no_proxy", "")
        server.respond = lambda request, path: request.answer(307, b"", {"Location": other.url + path})
        assert "307" in puna_here("ps", status=1)
        assert len(server.requests) == 1 and not other.requests


def test_progress_is_read_by_lines_of_any_size_up_to_a_limit(monkeypatch):
    statuses = ["a\u2028b", "c" * 200_000, "success"]
    body = "\r\n".join(json.dumps({"status": status}, ensure_ascii=False) for status in statuses).encode()
    with running(Ollama()) as server:
        monkeypatch.setenv("OLLAMA_HOST", server.host)
        server.respond = lambda request, path: request.answer(200, body)
        events = []
        client.pull("m", events.append)
        assert [event.status for event in events] == statuses
        monkeypatch.setattr(client, "_MAX_ANSWER", 1000)
        assert "does not answer as Ollama's API does" in puna_here("pull", "m", status=1)


def test_listing_the_local_store_imports_no_slow_library():
    script = "import sys, puna.cli; puna.cli.main(['list'], standalone_mode=False); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "puna.cli.client" in imported and not {"httpx2", "numpy"} & set(imported)


def test_a_file_is_shown_with_the_projector_beside_it(tmp_path):
    put(tmp_path / "mmproj-m.gguf", weights(2, "clip"))
    assert "vision" in puna_here("show", put(tmp_path / "m.gguf", weights(1)))


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("Owner/", ["hf.co/owner/gguf:latest"]),
        ("hf.co/own", ["hf.co/owner/gguf:latest"]),
        ("huggingface.co/owner/gguf", ["hf.co/owner/gguf:latest"]),
        ("tiny:latest", ["tiny:latest"]),
        ("ollama.com/library/tiny", ["tiny:latest"]),
        ("li", []),
    ],
)
def test_a_listing_matches_however_a_name_is_spelled(registry, hub, prefix, expected):
    registry.add("library/tiny:latest", model=weights(1))
    hub.repositories["owner/gguf"] = {"m.gguf": weights(1)}
    store.pull("tiny")
    store.pull("owner/gguf")
    assert [line.split()[0] for line in puna_here("list", prefix).splitlines()[1:]] == expected


@pytest.mark.parametrize("alias", ["mine", "mine:latest", "my model"])
def test_latest_is_the_same_as_no_tag(tmp_path, alias):
    file = put(tmp_path / "m.gguf", weights(1))
    catalog = Catalog([f"{file}:latest"], alias)
    bare = alias.removesuffix(":latest")
    assert [catalog.find(name).path for name in (bare, f"{bare}:latest", f"{bare}:LATEST")] == [file] * 3
    assert store.names.begins_with(alias, f"{bare}:latest")

    lines = [
        {"custom_id": name, "url": "/v1/completions", "body": {"model": name}} for name in (bare, f"{bare}:latest")
    ]
    source = put(tmp_path / "in.jsonl", "\n".join(map(json.dumps, lines)).encode())
    assert [request.problem for request in Requests(source, None)] == [None, None]
