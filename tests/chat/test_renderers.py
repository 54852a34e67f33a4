"""The Jinja equivalents of Ollama's renderers, against the templates of the models' makers."""

from functools import cache

import pytest
from chat.test_against_transformers import tokenizer_for
from text import samples
from transformers.utils.chat_template_utils import render_jinja_template

from puna.chat import ChatTemplate
from puna.chat.format import ChatFormat, ChatOptions
from puna.chat.renderers import RENDERERS, stored_template
from puna.gguf import Metadata


def tool(name, description, properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def calling(*calls, **more):
    listed = [{"id": name, "type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    return {"role": "assistant", "content": "", "tool_calls": listed, **more}


def result(name, content):
    return {"role": "tool", "name": name, "tool_call_id": name, "content": content}


STOP = {
    "type": "object",
    "properties": {"town": {"type": "string"}, "Nights": {"type": "number"}},
    "required": ["town"],
}
TOOLS = [
    tool(
        "weather",
        "Looks at <the sky> & tells, in °C.",
        {
            "city": {"enum": ["Oslo", "Rome"], "type": "string", "description": "Where.", "default": "Oslo"},
            "days": {"type": "array", "description": "When.", "items": {"type": "integer", "minimum": 0}},
        },
        required=["city"],
        additionalProperties=False,
    ),
    tool(
        "plan",
        "Plans a trip.",
        {
            "route": {"type": "array", "items": STOP},
            "home": STOP | {"description": "Where it ends.", "nullable": True},
            "quick": {"type": ["boolean", "null"]},
        },
    ),
]
WEATHER = ("weather", {"days": [1, 2], "city": "Oslo"})
PLAN = ("plan", {"route": [{"town": 'Bodø "N"', "Nights": 1.5}], "quick": True, "note": "a\nb"})
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": " Rain?\n"}
REPLY = {"role": "assistant", "content": "Yes."}
WET = result("weather", 'Wet, "very".\n')
PLAIN = {
    "one message": [USER],
    "system": [SYSTEM, USER],
    "turns": [SYSTEM, USER, REPLY, USER],
    "earlier reasoning": [SYSTEM, USER, REPLY | {"reasoning_content": "Hm."}, USER],
    "earlier reasoning in the text": [SYSTEM, USER, REPLY | {"content": "<think>\nHm.\n</think>\n\nYes."}, USER],
}
WITH_CALLS = {
    "a call": [USER, calling(WEATHER), WET],
    "two calls": [SYSTEM, USER, calling(WEATHER, PLAN, reasoning_content="Hm."), WET, result("plan", "Done.")],
    "two rounds": [
        SYSTEM,
        USER,
        calling(WEATHER, reasoning_content="Hm."),
        WET,
        calling(("plan", {})),
        result("plan", ""),
    ],
    "text and a call": [SYSTEM, USER, calling(WEATHER, content="Wait.", reasoning_content="Hm."), WET],
    "earlier calls": [SYSTEM, USER, calling(WEATHER, reasoning_content="Hm."), WET, REPLY, USER],
}
CONVERSATIONS = PLAIN | WITH_CALLS
# For each renderer, the makers' template and the variables that give it the renderer's defaults.
MAKERS = {
    "qwen3.5": ("Qwen3.5-4B", {}),
    "qwen3-coder": ("Qwen3-Coder", {}),
    "nemotron-3-nano": ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", {}),
    "glm-4.7": ("GLM-4.7-Flash", {"clear_thinking": False}),
    "laguna": ("poolside-Laguna-XS.2", {}),
}


@cache
def chat_of(renderer):
    source = RENDERERS[renderer].template()
    return ChatFormat(ChatTemplate(source, tokenizer_for(source)))


@pytest.fixture(autouse=True)
def _closed():
    yield
    chat_of.cache_clear()


def ours(renderer, messages, tools=None, **options):
    return chat_of(renderer).opened(messages, ChatOptions(tools=tools, **options)).text


def theirs(maker, messages, tools, **variables):
    source = (samples.data("templates") / f"{maker}.jinja").read_text(encoding="utf-8")
    return render_jinja_template(
        [messages], tools or [], chat_template=source, add_generation_prompt=True, **variables
    )[0][0]


def cases(conversations=CONVERSATIONS, reasoning=(True, False)):
    for name, messages in conversations.items():
        for tools in [TOOLS] if name in WITH_CALLS else [None, TOOLS]:
            for thinks in reasoning:
                yield (name, bool(tools), thinks), messages, tools, thinks


@pytest.mark.parametrize("renderer", MAKERS)
def test_a_stand_in_writes_what_the_makers_template_does(renderer):
    maker, variables = MAKERS[renderer]
    for case, messages, tools, thinks in cases():
        expected = theirs(maker, messages, tools, enable_thinking=thinks, **variables)
        assert ours(renderer, messages, tools, reasoning=thinks) == expected, case


def test_gemma4_is_the_makers_template():
    """Google's revision of July 2026 adds one thing to the template at hand: it reopens the reasoning after results."""
    for case, messages, tools, thinks in cases():
        expected = theirs("google-gemma-4-31B-it", messages, tools, enable_thinking=thinks, bos_token="<bos>")
        reopened = "<|channel>thought\n" if thinks and messages[-1]["role"] == "tool" else ""
        assert ours("gemma4-large", messages, tools, reasoning=thinks) == expected + reopened, case


def test_qwen3_vl_is_qwen3s_template_with_the_reasoning_always_open_or_absent():
    for case, messages, tools, _ in cases(reasoning=[None]):
        expected = theirs("Qwen-Qwen3-0.6B", messages, tools)
        assert ours("qwen3-vl-thinking", messages, tools) == expected + "<think>\n", case
        if "Hm." not in str(messages):
            assert ours("qwen3-vl-instruct", messages, tools) == expected, case


def test_lfm2_is_the_makers_template_given_bare_functions():
    """That template writes no calls."""
    for case, messages, tools, _ in cases(PLAIN, [None]):
        functions = [each["function"] for each in tools or []]
        assert ours("lfm2", messages, tools) == theirs(
            "LFM2-8B-A1B", messages, functions, bos_token="<|startoftext|>"
        ), case


def test_cohere_is_the_makers_template_with_the_system_prompt_as_its_platform_instructions():
    with_system = {name: messages for name, messages in CONVERSATIONS.items() if messages[0] == SYSTEM}
    for case, messages, tools, thinks in cases(with_system):
        variables = {
            "platform_instruction_override": SYSTEM["content"],
            "reasoning": thinks,
            "bos_token": "<BOS_TOKEN>",
        }
        assert ours("cohere", messages, tools, reasoning=thinks) == theirs(
            "Cohere2MoE", messages[1:], tools, **variables
        ), case


def test_nemotrons_switches_count_only_as_whole_words():
    path = "Open src/thinking.py and a/no_think"
    assert ours("nemotron-3-nano", path).endswith(f"user\n{path}<|im_end|>\n<|im_start|>assistant\n<think>\n")
    assert ours("nemotron-3-nano", "Hi /no_think").endswith(
        "user\nHi<|im_end|>\n<|im_start|>assistant\n<think></think>"
    )


@pytest.mark.parametrize(("width", "name"), [(256, "gemma4-small"), (0, "gemma4-large")])
def test_a_file_says_which_gemma4_it_is_unless_it_has_its_own_template(width, name):
    keys = {"gemma4.embedding_length_per_layer_input": width}
    assert stored_template("{{ .Prompt }}", "gemma4", "", Metadata(keys)) == RENDERERS[name].template()
    assert stored_template("{{ .Prompt }}", "gemma4", "", Metadata(keys | {"tokenizer.chat_template": "own"})) == "own"


@pytest.mark.parametrize("renderer", RENDERERS)
def test_every_stand_in_shows_all_of_a_conversation_and_lets_no_text_become_a_token(renderer):
    def prompt(text):
        tools = [tool("weather", f"Looks {text}", {"city": {"type": "string", "description": f"Where {text}"}})]
        user = {"role": "user", "content": f"Rain {text}"}
        messages = [SYSTEM, user, calling(("weather", {"city": f"Oslo {text}"})), result("weather", f"Wet {text}")]
        later = {"role": "system", "content": "Be kind."}
        return chat_of(renderer).opened([*messages, REPLY, later, user], ChatOptions(tools=tools))

    plain = prompt("")
    parts = ("Be brief.", "Looks", "Where", "Rain", "Oslo", "Wet", "Yes.", "Be kind.")
    assert [part for part in parts if part not in plain.text] == []
    attacked = prompt(" ".join(chat_of(renderer).template.tokenizer.vocabulary.reserved))
    assert [token for token in attacked.tokens if token > 255] == [token for token in plain.tokens if token > 255]
