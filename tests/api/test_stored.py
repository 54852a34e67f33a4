"""What a stored model states takes effect."""

from pathlib import Path

import pytest
from support.command import puna_command
from support.tiny import tiny

import puna
from puna import store
from puna.api.stored import template
from puna.chat.renderers import RENDERERS
from puna.gguf import Metadata
from puna.store import ModelSource

MODELFILE = """
FROM {path}
DRAFT {path}
TEMPLATE {{{{ range .Messages }}}}{{{{ .Role }}}}={{{{ .Content }}}};{{{{ end }}}}assistant=
SYSTEM S
MESSAGE user U
MESSAGE assistant A
PARAMETER num_ctx 60
PARAMETER num_predict 5
PARAMETER temperature 0
"""


@pytest.fixture(scope="module")
def stored():
    path = tiny("llama").gguf
    yield store.create_from_modelfile("custom", MODELFILE.format(path=path), path.parent)
    store.delete("custom")


def test_in_python_and_on_the_command_line(stored):
    with puna.load(stored) as model, puna.load(stored.path) as plain:
        assert model.apply_template("Hi") == "system=S;user=U;assistant=A;user=Hi;assistant="
        own = [{"role": "system", "content": "Mine"}, {"role": "user", "content": "Hi"}]
        assert model.apply_template(own) == "system=Mine;user=U;assistant=A;user=Hi;assistant="
        assert model.context == 60
        assert model.generate("Hi").tokens == plain.generate("Hi", temperature=0, max_tokens=5).tokens
        assert len(model.generate("Hi", max_tokens=7, ignore_eos=True).tokens) == 7
        assert puna_command("run", "custom", "Hi")[0].strip() == model.chat("Hi").text.strip()


def test_the_caller_wins_and_the_draft_is_planned_for(stored):
    assert puna.fit("custom", context=32).context == 32
    assert puna.fit("custom").weights == 2 * puna.fit(stored.path).weights


@pytest.mark.parametrize(("listing", "with_tools"), [("", "Own"), ("{{ range .Tools }}{{ . }}{{ end }}", "Go")])
def test_a_go_template_without_tools_gives_way_to_the_files_own_for_them(tmp_path, listing, with_tools):
    own = "Own {{ tools | tojson }}{% for message in messages %}{{ message | tojson }}{% endfor %}"
    puna.edit(tiny("llama").gguf, tmp_path / "m.gguf", set={"tokenizer.chat_template": own})
    source = ModelSource(
        path=tmp_path / "m.gguf", template="Go " + listing + "{{ range .Messages }}{{ .Content }}{{ end }}"
    )
    with puna.load(source, device="reference") as model:
        assert model.apply_template("Hi").startswith("Go")
        assert model.apply_template("Hi", tools=[{"name": "lamp"}]).startswith(with_tools)


def test_a_renderer_of_a_later_ollama_is_named(caplog):
    source = template(ModelSource(path=Path("m.gguf"), renderer="qwen9", requires="9.0.0"), Metadata({}))
    assert "'qwen9', so chatting needs a chat_template" in caplog.text
    with puna.load(tiny("llama").gguf, chat_template=source) as model, pytest.raises(puna.RequestError, match="lacks"):
        model.chat("Hi")


@pytest.mark.parametrize(("parser", "architecture"), [("qwen3.5", "llama"), ("qwen9", "qwen35moe")])
def test_the_nearest_renderer_stands_in_for_a_later_one_and_is_called_approximate(caplog, parser, architecture):
    later = ModelSource(path=Path("m.gguf"), renderer="qwen9", parser=parser)
    keys = {"general.architecture": architecture}
    assert template(later, Metadata(keys | {"tokenizer.chat_template": "own"})) == "own"
    assert not caplog.text
    assert template(later, Metadata(keys)) == RENDERERS["qwen3.5"].template()
    assert "approximate" in caplog.text
