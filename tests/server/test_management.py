"""Ollama's management routes, through its own client, with a registry on loopback."""

import json
from pathlib import Path

import ollama
import pytest
from support.command import puna_here
from support.hub import digest
from support.variants import LONG

HI = [{"role": "user", "content": "Hi"}]


def names(client):
    return {model.model for model in client.list().models}


def test_create_copy_and_delete(ollama_client, running, model):
    files = {"tiny.gguf": ollama_client.create_blob(model)}
    customs = {"system": "Be brief.", "parameters": {"num_predict": 3, "num_ctx": 300}, "license": "MIT"}
    steps = list(ollama_client.create("made", files=files, stream=True, **customs))
    assert steps[-1].status == "success" and "made:latest" in names(ollama_client)
    shown = ollama_client.show("made")
    assert shown.license == "MIT" and "Be brief." in shown.modelfile and "num_predict" in shown.parameters

    reply = ollama_client.chat("made", HI, options={"temperature": 0})
    spelled = [{"role": "system", "content": "Be brief."}, *HI]
    assert reply.message == ollama_client.chat(model, spelled, options={"temperature": 0, "num_predict": 3}).message
    assert [each.context_length for each in ollama_client.ps().models if each.model == "made:latest"] == [300]
    # One more copy, with the model's whole context, serves every num_ctx above the Modelfile's.
    for wished, contexts in [(200, [300]), (400, [300, LONG]), (500, [300, LONG])]:
        ollama_client.generate("made", options={"num_ctx": wished})
        assert [each.context_length for each in ollama_client.ps().models if each.model == "made:latest"] == contexts

    ollama_client.copy("made", "copied")
    ollama_client.create("made", from_="copied", parameters={"num_predict": 1})
    assert ollama_client.chat("made", HI).eval_count == 1, "the model in memory must give way to the new one"
    for name in ("made", "copied"):
        assert ollama_client.delete(name).status == "success"
    assert not {"made:latest", "copied:latest"} & {*names(ollama_client), *running.loaded()}
    with pytest.raises(ollama.ResponseError, match="404"):
        ollama_client.delete("made")


def test_a_model_runs_whatever_ollama_it_requires(ollama_client, server, model):
    files = {"tiny.gguf": ollama_client.create_blob(model)}
    server.post("/api/create", {"model": "new", "files": files, "requires": "0.100.0", "stream": False})
    assert server.post("/api/show", {"model": "new"})["requires"] == "0.100.0"
    server.assert_answers("new")
    ollama_client.delete("new")


def test_every_chat_model_is_listed_and_shown_with_tools(ollama_client, server, model, embedder):
    files = {"tiny.gguf": ollama_client.create_blob(model)}
    ollama_client.create("plain", files=files, template="User: {{ .Prompt }}\nAssistant:")
    listed = {each["name"]: each for each in server.client.get("/api/tags").json()["models"]}
    for name, expected in {"plain:latest": ["completion", "tools"], embedder: ["embedding"]}.items():
        shown = ollama_client.show(name)
        assert listed[name]["capabilities"] == shown.capabilities == expected
        for size in ("context_length", "embedding_length"):
            assert listed[name]["details"][size] == shown.modelinfo[f"{shown.details.family}.{size}"]
    ollama_client.delete("plain")


def test_hints_are_passed_over_and_demands_refused(server, registry, model):
    registry.add("library/hinted:latest", model=Path(model).read_bytes(), params={"top_k": 3})
    requests = [
        ("/api/pull", {"stream": False, "runner": "llamacpp", "password": "", "username": "ada"}, "username"),
        ("/api/create", {"stream": False, "from": "hinted", "info": {"capabilities": ["tools"]}}, "info"),
        ("/api/show", {"template": "{{ .Prompt }}", "system": "Mine.", "options": {"seed": 1}}, "template"),
    ]
    for path, body, unused in requests:
        response = server.client.post(path, json=body | {"model": "hinted"})
        assert (response.status_code, response.headers["Puna-Unused-Fields"]) == (200, unused)
    assert response.json()["system"] == "Mine." and response.json()["parameters"].split() == ["seed", "1", "top_k", "3"]
    for path, field in {"/api/pull": "runner", "/api/create": "remote_host"}.items():
        response = server.client.post(path, json={"model": "hinted", field: "mlx"})
        assert response.status_code == 400 and field in response.text
    server.client.request("DELETE", "/api/delete", json={"model": "hinted"})
    registry.requests.clear()


def test_minus_one_lifts_the_limit_and_the_seed_that_a_model_states(ollama_client, model):
    parameters = {"num_predict": 3, "seed": 1, "temperature": 100, "top_k": 0}
    ollama_client.create("fixed", files={"tiny.gguf": ollama_client.create_blob(model)}, parameters=parameters)
    format = {"type": "string", "pattern": "^[a-z]{40}$"}
    options = {"num_predict": -1, "seed": -1}
    first, second = (ollama_client.generate("fixed", "Hi", format=format, options=options).response for _ in range(2))
    assert len(first) == 42 and first != second  # 40 random letters do not repeat
    ollama_client.delete("fixed")


def test_a_blob_must_have_its_digest_and_a_served_file_is_never_deleted(server, model):
    path = f"/api/blobs/{digest(b'these bytes')}"
    server.refused(server.send(path, b"other bytes"))
    assert server.client.head(path).status_code == 404
    assert (server.send(path, b"these bytes").status_code, server.client.head(path).status_code) == (201, 200)
    server.refused(server.send("/api/blobs/sha256:..", b""))
    server.refused(server.client.request("DELETE", "/api/delete", json={"model": model}), [400, 404])
    assert Path(model).exists()


def test_pull_run_and_push(ollama_client, registry, model):
    data = Path(model).read_bytes()
    registry.add("library/pulled:latest", {"model_family": "llama"}, model=data)
    with pytest.raises(ollama.ResponseError, match="pull it"):
        ollama_client.chat("pulled", HI)
    assert not registry.requests
    steps = list(ollama_client.pull("pulled", stream=True))
    assert steps[-1].status == "success" and (digest(data), len(data)) in [(s.digest, s.completed) for s in steps]
    assert ollama_client.chat("pulled", HI, options={"num_predict": 1}).eval_count == 1
    ollama_client.copy("pulled", "owner/pushed")
    assert ollama_client.push("owner/pushed").status == "success"
    assert digest(data) in [
        layer["digest"] for layer in json.loads(registry.manifests["owner/pushed:latest"])["layers"]
    ]
    with pytest.raises(ollama.ResponseError, match="absent"):
        list(ollama_client.pull("absent", stream=True))
    for name in ("pulled", "owner/pushed"):
        ollama_client.delete(name)


def test_ps_and_stop_on_the_command_line(running, embedder, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", running.url)
    running.http.post("/api/embed", {"model": embedder, "keep_alive": -1})
    assert embedder in puna_here("ps")
    puna_here("stop", embedder)
    assert embedder not in running.loaded()


def test_the_verbs_act_on_the_server_that_is_named(running, registry, model, greedy, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", running.url)
    monkeypatch.setenv("PUNA_HOME", str(tmp_path / "unused"))
    registry.add("library/base:latest", model=Path(model).read_bytes(), license=b"MIT")
    texts = {"named": "FROM base\nSYSTEM Be brief.", "drafted": f"FROM {model}\nDRAFT {greedy}\nPARAMETER top_k 3"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
        puna_here("create", name, "-f", tmp_path / name, *["--draft-quantize", "f16"] * (name == "drafted"))
    assert puna_here("show", "named", "--system") == "Be brief.\n" and "MIT" in puna_here("show", "named", "-v")
    assert "DRAFT" in puna_here("show", "drafted", "--modelfile")
    puna_here("cp", "named", "owner/sent")
    puna_here("push", "owner/sent")
    assert "owner/sent:latest" in registry.manifests and "owner/sent:latest" in puna_here("list")
    assert "absent" in puna_here("pull", "absent", status=1)
    puna_here("rm", "named", "drafted", "base", "owner/sent")
    assert "not found" in puna_here("rm", "named", status=1) and not (tmp_path / "unused").exists()
