"""The stand-ins for Ollama's renderers, against the templates of the models' makers."""

import re
from contextlib import closing

import pytest
from chat.test_against_transformers import their_text, tokenizer_for
from text import samples

from puna.chat import ChatTemplate
from puna.chat.format import ChatFormat, ChatOptions
from puna.chat.renderers import RENDERERS, stored_template
from puna.gguf import Metadata

PROPERTIES = {
    "city": {"type": "string", "description": "Where.", "enum": ["Oslo", "Rome"]},
    "days": {"type": "array", "description": "When.", "items": {"type": "integer"}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks.", "parameters": PARAMETERS}}]
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo", "days": [1]}}}
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?\n"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "a", "content": "Wet."}
REPLY = {"role": "assistant", "content": "Yes."}


def prompts(source, conversations, **options):
    with closing(ChatTemplate(source, tokenizer_for(source))) as template:
        chat = ChatFormat(template)
        return [chat.opened(messages, ChatOptions(tools=TOOLS, **options)).text for messages in conversations]


def without_wording(text):
    """A stand-in explains how to call in its own words."""
    return re.sub(r"(?s)# Tools.*?<tools>|</tools>.*?(?=Be brief|<\|im_end\|>)", "", text).removeprefix("<bos>")


@pytest.mark.parametrize(
    ("renderer", "maker", "reasoned"),
    [
        ("gemma4-large", "google-gemma-4-31B-it", "Yes."),
        ("qwen3.5", "Qwen3.5-4B", "<think>\nHm.\n</think>\n\nYes."),
        ("qwen3-coder", "Qwen3-Coder", "Yes."),
    ],
    ids=["gemma4", "qwen3.5", "qwen3-coder"],
)
def test_a_stand_in_writes_what_the_makers_template_does(renderer, maker, reasoned):
    source = (samples.data("templates") / f"{maker}.jinja").read_text(encoding="utf-8")
    conversations = [
        [SYSTEM, USER],
        [SYSTEM, USER, REPLY | {"content": reasoned}, USER],
        [SYSTEM, USER, CALLING, RESULT],
        [SYSTEM, USER, CALLING | {"reasoning_content": "Hm."}, RESULT, CALLING, RESULT],
        [SYSTEM, USER, CALLING, RESULT, REPLY, USER],
    ]
    expected = [without_wording(their_text(source, each, TOOLS)).removeprefix("<s>") for each in conversations]
    assert (
        list(
            map(without_wording, prompts(RENDERERS[renderer].template(), conversations, reasoning="gemma" not in maker))
        )
        == expected
    )


def test_gemma4_goes_on_after_results_as_in_ollama():
    conversations = [[USER, CALLING, RESULT], [USER, CALLING, RESULT, USER]]
    resumed, interrupted = prompts(RENDERERS["gemma4"].template(), conversations, reasoning=True)
    assert resumed.endswith("<tool_response|><|channel>thought\n")
    assert "<tool_response|><turn|>\n<|turn>user\n" in interrupted


@pytest.mark.parametrize(("width", "name"), [(256, "gemma4-small"), (0, "gemma4-large")])
def test_a_file_says_which_gemma4_it_is_unless_it_has_its_own_template(width, name):
    keys = {"gemma4.embedding_length_per_layer_input": width}
    assert stored_template("{{ .Prompt }}", "gemma4", "", Metadata(keys)) == RENDERERS[name].template()
    assert stored_template("{{ .Prompt }}", "gemma4", "", Metadata(keys | {"tokenizer.chat_template": "own"})) == "own"


@pytest.mark.parametrize("style", {style: name for name, style in RENDERERS.items()}.values())
def test_every_stand_in_shows_all_of_a_conversation(style):
    (text,) = prompts(RENDERERS[style].template(), [[SYSTEM, USER, CALLING, RESULT, REPLY, USER]])
    assert [part for part in ("Be brief.", "Looks.", "Rain?", "[1]", "Wet.", "Yes.") if part not in text] == []
