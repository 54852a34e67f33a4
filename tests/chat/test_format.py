"""Options, tools and messages, on single templates."""

import re
from typing import Literal

import jsonschema
import pydantic
import pytest
from chat.test_replies import SOURCES, TEMPLATES, TOOLS, USER, assistant, load, read, written
from text import samples
from text.guides import accepts, babble

from puna.chat import ChatTemplate
from puna.chat.format import ChatFormat, ChatOptions
from puna.chat.named import NAMED, template_source
from puna.chat.tools import read_tools
from puna.errors import RequestError

CALL = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'


def exchange_for(name, messages=(USER,), **options):
    if name not in SOURCES and not TEMPLATES:
        pytest.skip("PUNA_TEST_DATA is not set")
    return load(name)[0].exchange(list(messages), ChatOptions(**options))


@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ({}, ["Hi", CALL, f"Hi {CALL}", f"{CALL}\n{CALL}"]),
        ({"parallel_tool_calls": False}, ["Hi", CALL, f"Hi {CALL}"]),
        ({"tool_choice": "required"}, [CALL, f"{CALL}\n{CALL}"]),
        ({"tool_choice": {"type": "function", "function": {"name": "get_weather"}}}, []),
    ],
)
def test_tool_choice(options, taken):
    guidance = exchange_for("chatml", tools=TOOLS, **options).guidance
    replies = ["Hi", CALL, f"Hi {CALL}", f"{CALL}\n{CALL}", "<tool_call>\nHi"]
    assert [reply for reply in replies if accepts(load("chatml")[1], guidance, reply)] == taken


def test_with_the_choice_none_a_call_is_text():
    exchange = exchange_for("chatml", tools=TOOLS, tool_choice="none")
    assert "get_weather" in exchange.prompt.text
    assert read(exchange, CALL) == ("", CALL, [])


def test_arguments_stream_and_a_call_that_is_cut_short_is_text():
    parser = exchange_for("chatml", tools=TOOLS).parser()
    head = '<tool_call>\n{"name": "get_weather", "arguments": {"note": "ab'
    (first,) = parser.feed(head).calls
    (second,) = parser.feed("c").calls
    assert (first.name, first.arguments, second.name, second.arguments) == ("get_weather", '{"note": "ab', None, "c")
    last = parser.feed("", ended=True)
    assert (last.text, last.calls) == (head + "c", [])


class Stop(pydantic.BaseModel):
    town: str = pydantic.Field(max_length=4)
    onward: "Stop | None" = None


def plan(route: list[Stop], mode: Literal["bus", "ship"] = "bus", limit: int | None = None, note: str | None = None):
    """Plan a trip."""


def test_a_function_is_a_tool():
    function = read_tools([plan])[0].definition["function"]
    assert (function["name"], function["description"]) == ("plan", "Plan a trip.")
    assert function["parameters"]["required"] == ["route"]
    assert function["parameters"]["properties"]["mode"]["enum"] == ["bus", "ship"]


NOTATIONS = [
    "chatml",
    "python",
    "Qwen3-Coder",
    "ByteDance-Seed-OSS",
    "MiniMax-M3",
    "google-gemma-4-31B-it",
    "LFM2.5-8B-A1B",
]


@pytest.mark.parametrize("name", NOTATIONS)
def test_references_and_unions_in_every_notation(name):
    exchange = exchange_for(name, tools=[plan], tool_choice=plan, reasoning=False)
    (chat, tokenizer) = load(name)
    arguments = {"route": [{"town": "7", "onward": {"town": "b"}}, {"town": "c"}], "limit": 3, "note": "5"}
    reply = written(chat, exchange, assistant([("plan", arguments)]), ChatOptions(tools=[plan], reasoning=False))
    reply = reply[reply.index(chat.tools.calls[0].trigger) :].rstrip()
    assert read(exchange, reply)[2] == [("plan", arguments)]
    assert accepts(tokenizer, exchange.guidance, reply)
    for reply in filter(None, (babble(tokenizer, exchange.guidance, seed, b"\"'<>/)]}") for seed in range(10))):
        assert read(exchange, reply)[2], reply
        for _, found in read(exchange, reply)[2]:
            jsonschema.validate(found, exchange.tools[0].definition["function"]["parameters"])


def tool(value, **more):
    return {"name": "f", "parameters": {"type": "object", "properties": {"v": value}}, **more}


def test_only_a_strict_tool_is_refused_and_with_the_place():
    unique = {"type": "array", "uniqueItems": True}
    with pytest.raises(RequestError, match="tool f cannot be enforced at #/properties/v: uniqueItems"):
        exchange_for("chatml", tools=[tool(unique, strict=True)])
    assert "uniqueItems" in exchange_for("chatml", tools=[tool(unique)]).prompt.text
    with pytest.raises(RequestError, match="#/properties/v: this model's calls are not JSON"):
        exchange_for("Qwen3-Coder", tools=[tool({"allOf": [{"minLength": 1}, {"maxLength": 2}]}, strict=True)])


@pytest.mark.parametrize("form", ["date", "date-time", "email", "ipv4", "uuid"])
def test_formats_of_strings_without_quotes(form):
    definition = tool({"type": "string", "format": form})
    definition["parameters"]["required"] = ["v"]
    exchange = exchange_for("Qwen3-Coder", tools=[definition], tool_choice="f", parallel_tool_calls=False)
    for seed in range(5):
        ((_, found),) = read(exchange, [babble(load("Qwen3-Coder")[1], exchange.guidance, seed, b"@.\n")])[2]
        jsonschema.validate(found, definition["parameters"], format_checker=jsonschema.FormatChecker())


def test_more_properties_than_can_come_in_any_order():
    definition = {
        "name": "f",
        "parameters": {"properties": {f"k{i}": {"const": i} for i in range(70)}, "required": ["k5"]},
    }
    guidance = exchange_for("chatml", tools=[definition], tool_choice="f").guidance
    for arguments, valid in (('"k1": 1, "k5": 5, "k69": 69', True), ('"k5": 5', True), ('"k6": 6', False)):
        reply = f'<tool_call>\n{{"name": "f", "arguments": {{{arguments}}}}}\n</tool_call>'
        assert accepts(load("chatml")[1], guidance, reply) == valid


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"tools": [plan, plan]}, "same name"),
        ({"tools": [{"type": "web_search"}]}, "must be a function"),
        ({"tools": [lambda x: x]}, "must be a function"),
        ({"tools": [plan], "tool_choice": "other"}, "tool_choice"),
        ({"tool_choice": "required"}, "need tools"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}, "strict": True}]}, "schema of an object"),
        ({"template_variables": {"messages": []}}, "set by puna"),
    ],
)
def test_bad_options(options, said):
    with pytest.raises(RequestError, match=said):
        exchange_for("chatml", **options)


@pytest.mark.parametrize(
    ("name", "reasoning", "place", "budget"),
    [
        ("Qwen-Qwen3-0.6B", None, "start", None),
        ("Qwen-Qwen3-0.6B", False, "answer", None),
        ("Qwen3.5-4B", None, "reasoning", None),
        ("StepFun3.5-Flash", False, "reasoning", 0),
        ("openai-gpt-oss-120b", False, "start", 0),
        ("tencent-Hy3", True, "reasoning", None),
        ("deepseek-ai-DeepSeek-V4", False, "answer", None),
        ("deepseek-ai-DeepSeek-V4", True, "reasoning", None),
    ],
)
def test_reasoning_on_and_off(name, reasoning, place, budget):
    exchange = exchange_for(name, reasoning=reasoning)
    assert (exchange.syntax.place, exchange.guidance.budget and exchange.guidance.budget.tokens) == (place, budget)


def test_reasoning_is_continued():
    exchange = exchange_for("Qwen-Qwen3-0.6B", [USER, {"role": "assistant", "reasoning": "First"}])
    assert exchange.prompt.text.endswith("<think>\nFirst")
    assert read(exchange, ", look.\n</think>\n\nRain.") == (", look.", "Rain.", [])


@pytest.mark.parametrize("name", ["mistralai-Ministral-3-14B-Reasoning-2512", "upstage-Solar-Open-100B"])
def test_earlier_reasoning_goes_where_the_template_looks(name):
    messages = [USER, assistant([("get", {})], reasoning_content="Look it up."), {"role": "tool", "content": "Rain."}]
    assert "Look it up." in exchange_for(name, messages).prompt.text


def test_template_variables():
    assert (
        "Reasoning: low"
        in exchange_for("openai-gpt-oss-120b", template_variables={"reasoning_effort": "low"}).prompt.text
    )


def test_only_the_calls_that_puna_writes_into_a_history_keep_their_tokens():
    spelt = "<|tool_call_start|>"
    system, result = ({"role": role, "content": spelt} for role in ("system", "tool"))
    reply = assistant([("get", {"a": spelt})]) | {"content": spelt}
    source = "List of tools: {{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    chat = ChatFormat(ChatTemplate(source, samples.build(samples.byte_level(["<|tool_call_start|>"]))))
    prompt = chat.exchange([system, USER, reply, result], ChatOptions(tools=TOOLS)).prompt
    assert f'{spelt}[get(a="{spelt}")]' in prompt.text and prompt.tokens.count(256) == 1


def test_only_the_example_that_puna_adds_to_the_system_text_keeps_its_tokens():
    name = "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"
    opening = "<｜tool▁calls▁begin｜>"
    tools = [{"type": "function", "function": {"name": "get", "description": opening}}]
    prompt = exchange_for(name, [{"role": "system", "content": opening}, USER], tools=tools).prompt
    token = load(name)[0].template.tokenizer.vocabulary.controls[opening]
    assert prompt.text.count(opening) == 3 and prompt.tokens.count(token) == 1


@pytest.mark.parametrize("template", ["chatml", "gemma"])
def test_tools_and_arguments_spell_no_marker_in_the_text_that_puna_adds(template):
    markers = ["<tool_call>", "<think>"]
    chat = ChatFormat(ChatTemplate(template_source(template), samples.build(samples.byte_level([], markers))))
    reply = assistant([("get", {"a": "".join(markers)})]) | {"content": "<think>"}
    tools = [{"name": "get", "description": "".join(markers)}]
    tokens = chat.exchange([USER, reply, {"role": "tool", "content": "Rain."}], ChatOptions(tools=tools)).prompt.tokens
    assert [token for token in tokens if token > 255] == [256, 257, 256], "the example, the reply's own, and its call"


@pytest.mark.parametrize(
    ("name", "expected", "stop"),
    [
        (
            "gemma",
            "<start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\n",
            "<end_of_turn>\n<start_of_turn>user",
        ),
        ("grok-2", "System: S<|separator|>\n\nHuman: U<|separator|>\n\nAssistant:", "<|separator|>\n\nHuman:"),
        ("rwkv-world", "System: S\n\nUser: U\n\nAssistant:", "\n\nUser:"),
    ],
)
def test_named_templates(name, expected, stop):
    chat = ChatFormat(ChatTemplate(template_source(name.upper()), samples.build(samples.byte_level())))
    messages = [{"role": "developer", "content": "S"}, {"role": "user", "content": "U"}]
    assert (chat.exchange(messages, ChatOptions()).prompt.text, chat.frame.next_turn) == (expected, stop)


def test_a_template_by_path(tmp_path):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbfa\r\n{{ b }}")
    assert template_source(tmp_path / "t.jinja") == template_source(str(tmp_path / "t.jinja")) == "a\n{{ b }}"
    with pytest.raises(RequestError, match=re.escape(", ".join(NAMED))):
        template_source("chatlm")
