"""A server with tiny models of random weights: only the server and the grammars can make their answers right."""

import shutil

import pytest
import transformers
from support import hub as stand_ins
from support.serving import serving
from support.tiny import long, tiny
from support.vocabularies import CHAT_TEMPLATE

from puna.workshop.convert.api import convert


@pytest.fixture(scope="package")
def hub():
    """Stands in for Hugging Face, and for a host that the server must not reach."""
    with stand_ins.running(stand_ins.Hub()) as hub:
        yield hub


@pytest.fixture(scope="package")
def registry():
    with stand_ins.running(stand_ins.Registry()) as registry:
        yield registry


@pytest.fixture(scope="package")
def greedy(tmp_path_factory):
    """Greedy unless a request says otherwise, so that no test depends on when an end token happens to be drawn."""
    folder = shutil.copytree(long("llama").folder, tmp_path_factory.mktemp("models") / "greedy")
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    return folder


@pytest.fixture(scope="package")
def model(greedy):
    convert(greedy, path := greedy.with_suffix(".gguf"), "f32")
    return str(path)


@pytest.fixture(scope="package")
def thinker(greedy, tmp_path_factory):
    folder = shutil.copytree(greedy, tmp_path_factory.mktemp("models") / "thinker")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n"))
    return str(folder)


@pytest.fixture(scope="package")
def coder(greedy, tmp_path_factory):
    folder = shutil.copytree(greedy, tmp_path_factory.mktemp("models") / "coder")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    names = ["fim_prefix", "fim_suffix", "fim_middle", "repo_name", "file_sep"]
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="package")
def embedder():
    return str(tiny("bert").gguf)


@pytest.fixture(scope="package")
def running(model, thinker, coder, embedder, hub, registry, tmp_path_factory, home):
    user = str(tmp_path_factory.mktemp("user"))
    private = {"HF_ENDPOINT": hub.url, "PUNA_REGISTRY": registry.url, "HF_HOME": user, "HOME": user, "no_proxy": "*"}
    flags = ["--threads", 1, "--allow-origin", "https://*.friend.example"]
    with serving(model, thinker, coder, embedder, *flags, **private) as it:
        yield it


@pytest.fixture
def base_url(running):
    return running.url
