"""A tool's own grammar, in each notation of calls. llguidance reading the Lark itself and `re` are the oracles."""

import re
from dataclasses import replace

import pytest
from chat.test_format import NOTATIONS, exchange_for
from chat.test_replies import USER, load, read
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from text.guides import accepts

from puna.chat.tools import Tool
from puna.errors import RequestError
from puna.text.grammar.lark import Lark
from puna.text.grammar.terminals import write_gbnf
from puna.tool_calls import call_entry

EDITS = r"""
// A comment, and a rule on several lines.
start: "begin" LF _edit+ [tail]
_edit: "+" /(.*)/ LF -> line
    | "-"i "a".."c"~1..2 NEW
?tail.2: "END"i
%import common.LF
%import common.LF -> NEW
"""
SUMS = """
start: item (("+" | "\\"") item)*
item: INT | "(" start ")"
%import common (INT, WS)
%ignore WS
"""
BYTES = LLTokenizer("byte")


def custom(definition, syntax="lark", **more):
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    return {"name": "edit", "parameters": parameters, "grammar": {"syntax": syntax, "definition": definition}, **more}


def matches(source, text):
    matcher = LLMatcher(BYTES, source, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def translated(definition, syntax="lark"):
    lark = Lark()
    return lark.source(write_gbnf(lark, Tool(custom(definition, syntax, strict=True)).input_rules))


@pytest.mark.parametrize(
    ("grammar", "bits"),
    [
        (EDITS, ["+", "-", "a", "d", "\n", "+x\n", "-cb\n", "eNd", "é"]),
        (SUMS, ["1", "+", '"', "(", ")", "+ 2", "+(3\n)"]),
    ],
    ids=["edits", "sums"],
)
@settings(derandomize=True, deadline=None, max_examples=200)
@given(data=st.data())
def test_lark_keeps_its_language(grammar, bits, data):
    text = ("begin\n" if grammar == EDITS else "1") + "".join(data.draw(st.lists(st.sampled_from(bits), max_size=4)))
    assert matches(translated(grammar), text) == matches(grammar.replace("tail.2", "tail"), text)


@pytest.mark.parametrize(
    "pattern", [r"^(a|bc)*\d{1,2}$", r"(?i)[^a\W]+\.?", r"(?s:.)\S?[\s\\]", r".+?\n|", r"[b-é]{2,}"]
)
@settings(derandomize=True, deadline=None, max_examples=100)
@given(text=st.text("aAbc1 .\n\\é", max_size=4))
def test_a_regex_keeps_its_language(pattern, text):
    assert matches(translated(pattern, "regex"), text) == bool(re.fullmatch(pattern, text, re.ASCII))


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    ("grammar", "right", "wrong"),
    [(EDITS, 'begin\n+a "b" \\n\té\n-ab\nEnd', "begin\n-d\nEnd"), (SUMS, '1"(2\n+ 3)', "(1")],
    ids=["edits", "sums"],
)
def test_a_call_follows_the_grammar(name, grammar, right, wrong):
    exchange = exchange_for(name, tools=[custom(grammar)], reasoning=False, tool_choice="required")
    calls = exchange.syntax.calls[0]
    if calls.pairs and "'" in [
        each.after for each in calls.pairs.strings
    ]:  # such a string is written with double quotes and escapes
        calls = replace(calls, pairs=replace(calls.pairs, strings=()))
    closed = exchange.syntax.frame.think_close * (exchange.syntax.place == "reasoning")
    good, bad = (closed + calls.write([call_entry("a", "edit", {"input": text})]).strip() for text in (right, wrong))
    assert read(exchange, good)[2] == [("edit", {"input": right})]
    assert accepts(load(name)[1], exchange.guidance, good)
    assert not accepts(load(name)[1], exchange.guidance, bad)


@pytest.mark.parametrize(
    "grammar", ["start: missing", "start: /(?=a)/", "start: %json {}", "%import os.path", "start: (", r"start: /\p{L}/"]
)
def test_a_grammar_that_cannot_be_enforced_is_loosened_unless_the_tool_is_strict(grammar):
    assert exchange_for("chatml", [USER], tools=[custom(grammar)]).unused == ("tools.edit.format",)
    with pytest.raises(RequestError):
        exchange_for("chatml", [USER], tools=[custom(grammar, strict=True)])
