"""Replies that templates write must parse back, and replies that grammars allow must parse."""

import json
from functools import cache

import jsonschema
import pytest
from chat.test_against_transformers import TEMPLATES, tokenizer_for
from hypothesis import given, settings
from hypothesis import strategies as st
from support.sweeps import sweep
from text.guides import accepts, babble

from puna.chat import ChatTemplate
from puna.chat.format import ChatFormat, ChatOptions
from puna.chat.named import NAMED
from puna.chat.parser import Delta
from puna.chat.probes import after
from puna.chat.renderers import RENDERERS
from puna.text.grammar.constraint import Constraint

PLACE = {"type": "object", "properties": {"city": {"type": "string"}, "exact": {"type": "boolean"}}}
PROPERTIES = {
    "note": {"type": "string"},
    "code": {"type": "string", "pattern": r"^\d{2}$"},
    "days": {"type": "integer", "minimum": 1, "maximum": 30},
    "unit": {"type": "string", "enum": ["c", "f"]},
    "urgent": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 5}, "maxItems": 3},
    "place": PLACE | {"additionalProperties": False},
}
SCHEMA = {
    "type": "object",
    "properties": {key: value | {"description": key} for key, value in PROPERTIES.items()},
    "required": ["days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Look it up.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "get", "parameters": {"type": "object", "properties": {}}}},
]
ARGUMENTS = {
    "urgent": True,
    "days": 12,
    "note": ' It\'s "é" <b>\n  \\ 🦙 ',
    "code": "42",
    "tags": ["a", "1"],
    "unit": "c",
    "place": {"exact": False, "city": "Oslo"},
}
CALLS = [("get_weather", ARGUMENTS), ("get", {})]
USER = {"role": "user", "content": "Weather?"}


def invented(calls):
    """A template whose syntax no model has."""
    return (
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.reasoning_content %}[PLAN] {{ m.reasoning_content }} [/PLAN] {% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}</s>{% endfor %}{{ '<|assistant|>' * add_generation_prompt }}"
    )


EACH = "{% for c in m.tool_calls %}{% set f = c.function %}"
SOURCES = {path.stem: path.read_text(encoding="utf-8") for path in TEMPLATES} | {
    "id-last": invented(
        "[DO][" + EACH + '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ c.id }}"}'
        "{{ ', ' * (not loop.last) }}{% endfor %}]"
    ),
    "name-last": invented(EACH + "<run>{{ f | tojson(sort_keys=true, separators=(',', ':')) }}</run>{% endfor %}"),
    "name-in-id": invented(EACH + "<|call_begin|>{{ c.id }}<|with|>{{ f.arguments | tojson }}<|done|>{% endfor %}"),
    "name-as-tag": invented(
        EACH + "<use n={{ loop.index }}><{{ f.name }}>{% for k, v in f.arguments.items() %}"
        "<{{ k }}>{{ v if v is string else v | tojson }}</{{ k }}>{% endfor %}</{{ f.name }}></use>{% endfor %}"
    ),
    "python": invented(
        "<|py|>" + EACH + "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}="
        "{{ ([v] | string)[1:-1] }}{{ ', ' * (not loop.last) }}{% endfor %}); {% endfor %}<|yp|>"
    ),
    **{
        name: RENDERERS[name].template()
        for name in ("qwen3.8", "gemma4-large", "functiongemma", "deepseek3.1", "cogito", "olmo3", "glm-ocr", "glimmer")
    },
    "chatml": NAMED["chatml"].template(),
    "gemma": NAMED["gemma"].template(),
}
# These end a reply because the models' own files say so.
ENDS = (
    "<|eot|>",
    "<seed:eos>",
    "<|END_OF_TURN_TOKEN|>",
    "[e~[",
    "<｜hy_eos:opensource｜>",
    "</assistant>",
    "<|flush|>",
)


@cache
def load(name):
    tokenizer = tokenizer_for(SOURCES[name], ENDS)
    return ChatFormat(ChatTemplate(SOURCES[name], tokenizer)), tokenizer


@pytest.fixture(scope="module", params=SOURCES)
def name(request):
    yield request.param
    load(request.param)[0].template.close()


def assistant(calls, **more):
    listed = [{"id": f"call0000{i}", "function": {"name": n, "arguments": a}} for i, (n, a) in enumerate(calls)]
    return {"role": "assistant", "tool_calls": listed, **more}


def read(exchange, pieces):
    parser = exchange.parser()
    whole = Delta()
    for delta in [*map(parser.feed, pieces), parser.feed("", ended=True)]:
        whole = Delta(whole.text + delta.text, whole.reasoning + delta.reasoning, whole.calls + delta.calls)
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.tool_calls]


def written(chat, exchange, message, options):
    """What a model would write for a message: the template's text for it, less the prompt and the end of the turn."""
    prompt = exchange.prompt.text.rpartition(USER["content"])[2]
    whole = chat.prompt([USER, message], options).text.rpartition(USER["content"])[2]
    reply = after(whole, prompt)
    if reply is None:  # the prompt opens the reasoning in words that the history leaves out
        frame = chat.frame
        reply = whole.removeprefix(chat.probe.header) if whole.startswith(chat.probe.header) else whole
        reply = (
            frame.think_close * (exchange.syntax.place == "reasoning" and frame.think_close.strip() not in reply)
            + reply
        )
    return chat.probe.before_end(reply)


@pytest.mark.parametrize("count", sweep([0, 1, 2], quick=[1]))
def test_a_written_turn_reads_back(name, count):
    (chat, tokenizer) = load(name)
    options = ChatOptions(tools=TOOLS, reasoning=True)
    exchange = chat.exchange([USER], options)
    calls = CALLS[: min(count, 1 + bool(chat.tools.calls[0].between))]
    assert chat.tools.writes_calls == ("tool_calls" in SOURCES[name])
    speaks = not calls or not (chat.tools.refuses_all_three or chat.tools.no_content is None or "R1-Distill" in name)
    reply = written(chat, exchange, assistant(calls, content="Wait." * speaks, reasoning="Hm, rain?"), options)
    reply = reply.partition("<|START_OF_TURN_TOKEN|>")[0].removesuffix("<|message_sep|>\n\n").rstrip()
    expected = ("Hm, rain?" * ("Hm, rain?" in reply), "Wait." * ("Wait." in reply), calls)
    assert calls or expected[1], reply
    assert read(exchange, reply) == expected, reply
    for cut in range(count, len(reply), 7):
        assert read(exchange, [reply[:cut], reply[cut:]]) == expected
    assert accepts(tokenizer, exchange.guidance, reply), reply
    if calls:
        for right, wrong in (("get_weather", "get_wether"), ("12", "31"), ("42", "4x"), ("urgent", "urgnt")):
            assert not accepts(tokenizer, exchange.guidance, reply.replace(right, wrong))


def test_whatever_the_grammar_allows_is_a_valid_call(name):
    chat, tokenizer = load(name)
    exchange = chat.exchange([USER], ChatOptions(tools=TOOLS, tool_choice="get_weather", reasoning=False))
    replies = [babble(tokenizer, exchange.guidance, seed, b"\"'<>/)]}") for seed in range(3)]
    assert any(replies)
    for reply in filter(None, replies):
        _, text, calls = read(exchange, [reply])
        assert calls and (not text or chat.tools.calls[0].text_follows), reply
        for _, arguments in calls:
            jsonschema.validate(arguments, SCHEMA)


def test_a_constrained_answer_follows_the_reasoning(name):
    chat, tokenizer = load(name)
    exchange = chat.exchange([USER], ChatOptions(reasoning=True, tools=TOOLS), Constraint(tokenizer, PLACE))
    frame = chat.frame
    place = exchange.syntax.place
    thinks = bool(frame.think_close) and place != "answer"
    before = (frame.think_open * (place == "start") + "{ no }" + frame.think_close) * thinks + frame.text_open.lstrip()
    assert accepts(tokenizer, exchange.guidance, before + '{"city": "Oslo"}')
    assert not accepts(tokenizer, exchange.guidance, before + '{"city": 1}')
    assert read(exchange, before + '{"city": "Oslo"}') == ("{ no }" * thinks, '{"city": "Oslo"}', [])


def test_no_part_of_a_conversation_is_dropped(name):
    calls = [("get_weather", json.dumps({"days": 27})), ("get", "")]
    results = [{"role": "tool", "tool_call_id": f"call0000{i}", "content": f"Result {i}"} for i in range(2)]
    messages = [
        *(
            {"role": "system", "content": "Rule 1"},
            {"role": "developer", "content": [{"type": "text", "text": "Rule 2"}]},
        ),
        *(USER, assistant(calls), *results, {"role": "assistant", "content": "Sunny."}),
        *({"role": "system", "content": "Rule 3"}, {"role": "user", "content": "Thanks."}),
    ]
    text = load(name)[0].exchange(messages, ChatOptions(tools=TOOLS)).prompt.text
    wanted = ("Rule 1", "Rule 2", "Rule 3", "Look it up.", "27", "Result 0", "Result 1", "Sunny.", "Thanks.")
    assert [part for part in wanted if part not in text] == []


def test_a_last_reply_is_continued(name):
    exchange = load(name)[0].exchange([USER, {"role": "assistant", "content": "It is "}], ChatOptions())
    assert exchange.prompt.text.endswith("It is ")
    assert read(exchange, " cold") == ("", " cold", [])


BITS = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "get", ', '"arguments": ', "{", "}", '"', "\n"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*BITS, "\\", "Q", " ", "[", "<tool_call>\n" + BITS[4] + BITS[5]]), max_size=14))
def test_broken_output_is_text_however_it_is_cut(pieces):
    exchange = load("chatml")[0].exchange([USER], ChatOptions(tools=TOOLS))
    reply = "".join(pieces)
    _, text, calls = found = read(exchange, [reply])
    assert found == read(exchange, reply) == read(exchange, pieces)
    assert calls or text == reply


@pytest.mark.skipif(not TEMPLATES, reason="PUNA_TEST_DATA is not set")
def test_gpt_oss_may_name_the_recipient_after_the_channel():
    chat, tokenizer = load("openai-gpt-oss-120b")
    exchange = chat.exchange([USER], ChatOptions(tools=TOOLS))
    onward = "<|end|><|start|>assistant<|channel|>commentary"
    reply = f"<|channel|>analysis<|message|>Hm.{onward}<|message|>Wait.{onward} to=functions.get <|constrain|>json<|message|>{{}}"  # noqa: E501
    assert read(exchange, reply) == ("Hm.", "Wait.", [("get", {})])
    assert accepts(tokenizer, exchange.guidance, reply)
