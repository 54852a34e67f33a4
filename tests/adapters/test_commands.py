"""Adapters through the command line, the store and the server."""

import hashlib
import json

import pytest
from support import relative_error
from support.adapters import TEXT, adapted, output
from support.command import puna_command
from support.serving import serving
from support.tiny import tiny

import puna
from puna import store
from puna.gguf import imatrix_file

PROMPT = "The river"


@pytest.fixture(scope="module")
def adapters():
    return [adapted(tiny("llama"), seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def vector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vector")
    (folder / "good").write_bytes("\ufeffIt is\\ngood\r\n\r\nI love it\r\n".encode())
    (folder / "bad").write_text("It is\\nbad\nI hate it")
    puna_command("cvector", tiny("llama").gguf, folder / "good", folder / "bad", "-o", folder / "mood.gguf")
    puna.control_vector(tiny("llama").gguf, ["It is\ngood", "I love it"], ["It is\nbad", "I hate it"], folder / "same")
    assert (folder / "mood.gguf").read_bytes() == (folder / "same").read_bytes()
    return folder / "mood.gguf"


def written(*adapters):
    with puna.load(tiny("llama").gguf, adapters=adapters, threads=1) as model:
        return model.generate(PROMPT, temperature=0, max_tokens=8).tokens


def test_converting_running_and_fusing(adapters, vector, tmp_path):
    model = tiny("llama").gguf
    lora = tmp_path / "lora.gguf"
    fused = tmp_path / "fused.gguf"
    puna_command("convert", adapters[0].folder, "-o", lora, "--base", model)
    puna_command("fuse", model, f"{lora}:0.5", "-o", fused)
    flags = ["--lora", f"{lora}:.5", "--control-vector", f"{vector}:-4:1-1", "--temperature", 0, "--max-tokens", 8]
    out, _ = puna_command("run", fused, PROMPT, "--raw", "--json", *flags)
    assert json.loads(out)["tokens"] == written(lora, puna.Adapter(vector, -4)) != written(lora)


def test_imatrix_reads_standard_input(tmp_path):
    puna_command("imatrix", tiny("llama").gguf, "-", "-o", tmp_path / "out", "--context", 32, input=TEXT.encode())
    assert len(imatrix_file.read(tmp_path / "out").entries) == 14


def test_a_modelfile_takes_a_file_or_a_folder(adapters, tmp_path):
    first = adapters[0]
    base = tiny("llama")
    for adapter in (first.gguf, first.folder):
        store.create_from_modelfile("tuned", f"FROM {base.gguf}\nADAPTER {adapter}", tmp_path)
        assert relative_error(output(base, "tuned"), first.expected) < 1e-3
    puna.fuse("tuned", [], tmp_path / "fused.gguf")
    assert relative_error(output(base, tmp_path / "fused.gguf"), first.expected) < 1e-3
    store.delete("tuned")
    with pytest.raises(puna.RequestError, match="is for a 'llama' model"):
        store.create_from_modelfile("odd", f"FROM {tiny('qwen2').gguf}\nADAPTER {first.gguf}", tmp_path)


def test_the_server_scales_adapters_as_llama_server_does(adapters, vector):
    a = adapters[0].gguf
    b = adapters[1].folder
    mood = puna.Adapter(vector, 3)
    model = str(tiny("llama").gguf)
    flags = ["--control-vector", f"{vector}:3", "--lora", a, "--lora", f"{b}:0", "--threads", 1]
    with serving(model, *flags) as running:
        http = running.http

        def served(**fields):
            body = {"prompt": PROMPT, "temperature": 0, "n_predict": 8, "return_tokens": True}
            return http.post("/completion", body | fields)["tokens"]

        listed = [{"id": 0, "path": a.stem, "scale": 1}, {"id": 1, "path": b.name, "scale": 0}]
        assert http.client.get("/lora-adapters").json() == listed
        assert served() == served(lora=[]) == written(mood, a)
        assert served(lora=[{"id": 1, "scale": 0.5}]) == written(mood, puna.Adapter(b, 0.5)) != served()
        for path, body in [("/completion", {"prompt": "a", "lora": [{"id": 2}]}), ("/lora-adapters", [{"id": 2}])]:
            assert "id 2" in http.send(path, body).json()["error"]["message"]
        assert http.send("/lora-adapters", {"id": 0}).status_code == 400

        assert http.post("/lora-adapters", [{"id": 1, "scale": 2}]) == {"success": True}
        assert served() == written(mood, puna.Adapter(b, 2))
        http.post("/api/generate", {"model": model, "keep_alive": 0, "stream": False})
        assert not running.loaded() and [each["scale"] for each in http.client.get("/lora-adapters").json()] == [0, 2]

        def uploaded(*paths):
            digests = {path.name: f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}" for path in paths}
            for path in paths:
                http.client.post(f"/api/blobs/{digests[path.name]}", content=path.read_bytes()).raise_for_status()
            return digests

        recipe = {"files": uploaded(tiny("llama").gguf), "adapters": uploaded(*b.glob("adapter_*")), "stream": False}
        http.post("/api/create", recipe | {"model": "made"})
        assert served(model="made") == written(b)
    store.delete("made")
