"""Which template a chat gets, and what it is told when the caller says nothing of reasoning."""

from contextlib import closing

import pytest
from chat.test_format import exchange_for
from chat.test_replies import USER
from chat.test_template import TOKENIZER
from support.tiny import tiny

import puna
from puna import gguf
from puna.chat import ChatTemplate
from puna.chat.format import ChatFormat, ChatOptions

SWITCHED = ["google-gemma-4-31B-it", "deepseek-ai-DeepSeek-V3.2", "poolside-Laguna-XS.2", "tencent-Hy3", "Qwen3.5-4B"]


@pytest.mark.parametrize("name", SWITCHED)
def test_reasoning_is_on_unless_it_is_turned_off(name):
    default = exchange_for(name)
    off = exchange_for(name, reasoning=False)
    assert default.prompt.text == exchange_for(name, reasoning=True).prompt.text
    assert (default.syntax.place != "answer", off.syntax.place) == (True, "answer")
    for variables in ({"enable_thinking": False}, {"thinking": False}):
        assert exchange_for(name, template_variables=variables).prompt.text == off.prompt.text


def test_the_default_asks_for_no_level_of_effort():
    assert "Reasoning: medium" in exchange_for("openai-gpt-oss-120b", [USER]).prompt.text


@pytest.mark.parametrize(
    ("asked", "given"), [("high", "xhigh"), ("max", "xhigh"), ("medium", "medium"), ("minimal", "low")]
)
def test_a_level_of_effort_that_the_template_refuses_becomes_the_nearest(asked, given):
    source = (
        "{% set effort = reasoning_effort | default('xhigh') %}"
        "{{ effort if effort in ('low', 'medium', 'xhigh') else raise_exception('No.') }} {{ messages[0].content }}"
    )
    with closing(ChatTemplate(source, TOKENIZER)) as template:
        options = ChatOptions(template_variables={"reasoning_effort": asked})
        assert ChatFormat(template).opened("Hi", options).text == f"{given} Hi"


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_model_without_a_template_continues_the_text(name, tmp_path):
    path = tmp_path / "base.gguf"
    templated = "tokenizer.chat_template" in gguf.read_metadata(tiny(name).gguf)
    puna.edit(tiny(name).gguf, path, remove=["tokenizer.chat_template"] * templated, set={"general.name": "Base"})
    options = {"temperature": 0, "max_tokens": 8}
    with puna.load(path, threads=1) as model:
        chatted = model.chat("The quick brown", **options)
        continued = model.generate("The quick brown", **options)
        assert (chatted.text, chatted.tokens) == (continued.text, continued.tokens)
        assert chatted.usage.prompt_tokens == continued.usage.prompt_tokens
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, ["Notes.", "One", " two", " three"])]
        assert model.apply_template(messages) == "Notes.\n\nOne two three"


def test_a_files_template_for_tools_is_used_when_there_are_any(tmp_path):
    def lamp():
        """Switch it."""

    templates = {
        "tokenizer.chat_template": "Plain {{ messages[-1].content }}",
        "tokenizer.chat_template.tool_use": "Tools {{ messages[-1].content }}",
    }
    puna.edit(tiny("llama").gguf, tmp_path / "two.gguf", set=templates)
    with puna.load(tmp_path / "two.gguf", threads=1) as model:
        assert model.apply_template("Hi", tools=[]) == "Plain Hi"
        assert model.apply_template("Hi", tools=[lamp]).startswith("Tools ")
    with puna.load(tmp_path / "two.gguf", threads=1, chat_template="Given {{ messages[-1].content }}") as model:
        assert model.apply_template("Hi", tools=[lamp]).startswith("Given ")
