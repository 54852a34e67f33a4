"""Names lead to GGUF files. The hub's client reads its settings on import, so those tests start a process."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import llama_cpp
from support.hub import Hub
from support.tiny import tiny

from puna.errors import ModelNotFoundError
from puna.gguf import read
from puna.store import locate
from puna.store.hub import choose, gguf_models

SCRIPT = """
import json, sys
from puna.errors import PunaError
from puna.store import locate
steps = []
try:
    result = {"path": str(locate(sys.argv[1], lambda *step: steps.append(step)))}
except PunaError as error:
    result = {"error": str(error)}
print(json.dumps({**result, "converted": bool(steps), "imported": "huggingface_hub" in sys.modules}))
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    def run(name, **variables):
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment |= {"no_proxy": "127.0.0.1", **variables}
        result = subprocess.run(
            [sys.executable, "-c", SCRIPT, name], env=environment, stdout=subprocess.PIPE, check=True
        )
        return json.loads(result.stdout)

    return run


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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


def test_an_ollama_name_is_explained():
    with pytest.raises(ModelNotFoundError, match="Ollama"):
        locate("llama3.2:1b")


def test_a_checkpoint_is_downloaded_and_converted_once(hub, fetch):
    unneeded = {"pytorch_model.bin": b"x", "onnx/config.json": b"x", "other.safetensors": b"x", "README.md": b"x"}
    hub.repositories["owner/Tiny"] = files_of(tiny("bert").folder) | unneeded
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(fetch, ["owner/Tiny:q8_0"] * 2))
    assert sorted(result["converted"] for result in results) == [False, True]
    assert not set(hub.downloads) & set(unneeded)
    metadata = read(results[0]["path"]).metadata
    assert [metadata[key] for key in ("general.name", "general.file_type", "bert.pooling_type")] == ["Tiny", 7, 1]

    hub.requests.clear()
    assert fetch("hf.co/owner/tiny:Q8_0") == {"path": results[0]["path"], "converted": False, "imported": False}
    assert fetch("owner/Tiny", HF_HUB_OFFLINE="1")["converted"]
    assert not hub.requests


def test_a_sharded_and_gated_checkpoint(hub, fetch, tmp_path):
    tiny("llama").model.save_pretrained(tmp_path / "shards", max_shard_size="200KB")
    tiny("llama").tokenizer.save_pretrained(tmp_path / "shards")
    hub.repositories["owner/gated"], hub.tokens["owner/gated"] = files_of(tmp_path / "shards"), "secret"
    assert "is gated" in fetch("owner/gated")["error"]
    assert (
        read(fetch("owner/gated", HF_TOKEN="secret")["path"]).tensors.keys() == read(tiny("llama").gguf).tensors.keys()
    )


def test_a_gguf_repository(hub, fetch, tmp_path):
    shards = [f"Q8_0/m-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
    hub.repositories["owner/gguf"] = {name: name.encode() for name in ["m-Q4_K_M.gguf", "mmproj-m-Q8_0.gguf", *shards]}
    assert Path(fetch("owner/gguf")["path"]).read_text() == "m-Q4_K_M.gguf"
    first = Path(fetch("owner/gguf:q8_0")["path"])
    assert [path.read_text() for path in (first, first.with_name(Path(shards[1]).name))] == shards
    assert sorted(hub.downloads) == [*shards, "m-Q4_K_M.gguf"]
    assert fetch("owner/gguf:q8_0") == {"path": str(first), "converted": False, "imported": False}
    assert "m-Q8_0, m-Q4_K_M" in fetch("owner/gguf:q2_k")["error"]

    shutil.rmtree(tmp_path / "hf")
    assert Path(fetch("owner/gguf")["path"]).exists()


def test_refusals_come_before_any_weights(hub, fetch, home):
    files = files_of(tiny("llama").folder)
    hub.repositories = {"owner/tiny": files, "owner/odd": files | {"config.json": b'{"architectures": ["Odd"]}'}}
    assert "check the name" in fetch("owner/absent")["error"]
    assert "HF_HUB_OFFLINE" in fetch("owner/tiny", HF_HUB_OFFLINE="1")["error"]
    assert not home.exists()
    assert "choose one of" in fetch("owner/tiny:q4_k_m")["error"]
    assert "'Odd'" in fetch("owner/odd")["error"]
    assert "model.safetensors" not in hub.downloads


def test_a_hub_that_is_down(hub, fetch):
    hub.shutdown()
    hub.server_close()
    assert fetch("owner/tiny")["error"].startswith("cannot download owner/tiny")


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("q4_k_m", ["m-Q4_K_M"]),
        ("ud-q4_k_m", ["m-UD-Q4_K_M"]),
        ("f16", ["m.f16"]),
        ("m-bf16.gguf", ["m-BF16"]),
        ("q4_k", []),
        ("q6_k", []),
        ("q5_0", ["large-Q5_0", "small-Q5_0"]),
    ],
)
def test_tags_pick_whole_words(tag, expected):
    names = [
        "m-Q4_K_M",
        "m-UD-Q4_K_M",
        "m.f16",
        "m-BF16",
        "mmproj-f16",
        "m-Q6_K-00001-of-00002",
        "large-Q5_0",
        "small-Q5_0",
    ]
    assert choose(list(gguf_models([f"{name}.gguf" for name in names])), tag) == expected


@pytest.mark.real
def test_a_real_model():
    path = locate("HuggingFaceTB/SmolLM2-135M-Instruct:q8_0")
    *prompt, answer = llama_cpp.tokenize(path, "The capital of France is Paris")
    assert llama_cpp.logits(path, prompt)[-1].argmax() == answer
