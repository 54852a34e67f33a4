"""Replies as models really write them, which is not always as their templates do."""

import pytest
from chat.test_format import exchange_for
from chat.test_replies import TOOLS, USER, assistant, load, read
from hypothesis import given, settings
from hypothesis import strategies as st
from text.guides import accepts, allowed

from puna.chat import ChatTemplate
from puna.chat.format import ChatFormat, ChatOptions
from puna.text.guide import Guides

BARE = "<function=get_weather>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
CALL = f"<tool_call>\n{BARE}"
CALLED = [("get_weather", {"days": 3})]


def check(name, reply, expected, reasoning=True, **options):
    exchange = exchange_for(name, tools=TOOLS, reasoning=reasoning, **options)
    assert read(exchange, [reply]) == read(exchange, reply) == expected
    assert accepts(load(name)[1], exchange.guidance, reply)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(("ending", "count"), [("", 1), ("\n</think>\n\n", 1), (f"\n{CALL}\n", 2)])
def test_calls_may_end_the_reasoning(ending, count, choice):
    check("qwen3.8", f"Hm.\n{CALL}{ending}", ("Hm.", "", CALLED * count), tool_choice=choice)


@pytest.mark.parametrize(
    "reasoning", ["I could use <tool_call> here.", "As in <tool_call>\n<function=name>", f"Say {CALL}\nor not.", CALL]
)
def test_a_mention_or_a_draft_stays_reasoning(reasoning):
    check("qwen3.8", f"{reasoning}\n</think>\n\nDone.", (reasoning, "Done.", []))
    check("qwen3.8", f"{reasoning}\n</think>\n\n{CALL}", (reasoning, "", CALLED))


def test_a_call_in_reasoning_follows_its_schema():
    guidance = exchange_for("qwen3.8", tools=TOOLS, reasoning=True).guidance
    assert not accepts(load("qwen3.8")[1], guidance, f"Hm.\n{CALL.replace('3', '99')}")


@pytest.mark.parametrize("message", ["", "Enough."])
def test_a_spent_budget_closes_the_reasoning_only_outside_a_call(message):
    """A string in a call could hold the close, so it is not enough that the grammar allows it."""
    tools = [{"name": "say", "parameters": {"properties": {"text": {"type": "string"}, "days": {"type": "integer"}}}}]
    start = "Hm.\n<tool_call>\n<function=say>"
    call = (
        f"{start}\n<parameter=text>\nHello\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
    )
    tokenizer = load("qwen3.8")[1]
    wish = tokenizer.tokenize(call, parse_special=True)
    for budget in range(len(wish) + 1):
        exchange = exchange_for("qwen3.8", tools=tools, reasoning_budget=budget, reasoning_message=message)
        (guide,) = Guides(tokenizer).make(exchange.guidance, 1)
        written = b""
        while b"</think>" not in written:
            rest = call.encode()[len(written) :]
            fitting = [token for token in allowed(guide, tokenizer) if rest.startswith(tokenizer.piece(token))]
            token = guide.forced[0] if guide.forced else max(fitting, key=lambda token: len(tokenizer.piece(token)))
            written += tokenizer.piece(token)
            guide.replay([token])
        guide.replay(list(guide.forced))
        reasoning = written.decode().rpartition(f"{message}\n</think>")[0]
        assert reasoning == call or (start.startswith(reasoning) and len(reasoning) < len(start))
        assert tokenizer.eos in allowed(guide, tokenizer)


def test_qwen3_coder_may_leave_out_its_opening_tag():
    check("Qwen3-Coder", f"Looking.\n\n{BARE}", ("", "Looking.", CALLED))
    check("Qwen3-Coder", f"{BARE}\n{BARE}\n{CALL}", ("", "", CALLED * 3))


@pytest.mark.parametrize("name", ["qwen3.8", "chatml", "olmo3"])
@pytest.mark.parametrize("text", ["Write {} to call.", "The mark is `{}`.", "Use {}, or <function=name>."])
def test_a_mention_of_the_mark_stays_text(name, text):
    reply = text.format(load(name)[0].tools.calls[0].trigger)
    check(name, reply, ("", reply, []), reasoning=False)


@pytest.mark.parametrize("mark", ["<|tool_call|>", "<tool_call>"])
def test_granite_3_writes_a_list(mark):
    source = (
        "{{ tools | tojson }} Reply with <|tool_call|>.{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    )
    tokenizer = load("chatml")[1]
    chat = ChatFormat(ChatTemplate(source, tokenizer))
    exchange = chat.exchange([USER], ChatOptions(tools=TOOLS))
    reply = mark + '[{"name": "get", "arguments": {}}, {"name": "get_weather", "arguments": {"days": 3}}]'
    assert read(exchange, reply) == ("", "", [("get", {}), *CALLED])
    assert accepts(tokenizer, exchange.guidance, reply)
    chat.template.close()


BITS = ["Hm.", "\n", "</think>", "<tool_call>", "<tool_call>\n<function=", "get_weather>", CALL, BARE, "<"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(BITS), max_size=8))
def test_reasoning_reads_alike_however_it_is_cut(pieces):
    exchange = load("qwen3.8")[0].exchange([USER], ChatOptions(tools=TOOLS, reasoning=True))
    reply = "".join(pieces)
    reasoning, text, _ = found = read(exchange, [reply])
    assert found == read(exchange, reply) == read(exchange, pieces)
    assert (reasoning + text).count("Hm.") == reply.count("Hm.")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"note": "half', '{"note": "half"}'),
        ('{"days": 3, "no', '{"days": 3}'),
        (" ", '"arguments": {}'),
        ("days=3", '{"arguments": "days=3"}'),
        ('{"a": 1}{"b": 2}', '\\"b\\": 2'),
    ],
)
def test_an_earlier_call_may_be_cut_short_or_malformed(arguments, shown):
    messages = [USER, assistant([("get", arguments)]), {"role": "tool", "content": "Try again."}]
    assert shown in exchange_for("chatml", messages, tools=TOOLS).prompt.text
