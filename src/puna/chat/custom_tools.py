"""The grammar of a tool whose one argument is a text with a grammar of its own, as OpenAI's custom tools are."""

import json
from dataclasses import replace

from puna.chat.arguments import string_ends
from puna.chat.syntax import KEY, NAME, Calls, Pairs
from puna.chat.tools import INPUT, Tool
from puna.text.grammar.gbnf import Alternatives, Characters, Node, Repeat, Series
from puna.text.grammar.lark import ANY_TEXT, Lark, quoted
from puna.text.grammar.terminals import write_gbnf, write_terminal

Rules = dict[str, Node]

_ESCAPED = [*range(0x20), ord('"'), ord("\\")]  # in a JSON string
_UNESCAPED = [(0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF)]
_PAD = '(" " | "\\n"){0,32}'


def custom_arguments(lark: Lark, tool: Tool, calls: Calls) -> str | None:
    """The rule for the tool's arguments in the model's notation, or None if the tool has no grammar."""
    if not (rules := tool.input_rules):
        return None
    if not (pairs := calls.pairs):
        pad = _PAD * calls.indented
        return lark.rule(f'"{{" {pad} {lark.spelled(quoted(INPUT))} ":" " "? {_json_string(lark, rules)} {pad} "}}"')
    open_ = lark.spelled(pairs.open.replace(NAME, tool.name) + INPUT)
    close = lark.spelled(pairs.close.replace(NAME, tool.name))
    return lark.rule(f"{open_} {_wrapped(lark, rules, pairs)} {close}")


def _wrapped(lark: Lark, rules: Rules, pairs: Pairs) -> str:
    """The rule for the argument's value and the text that wraps it."""
    is_raw = bool(pairs.strings) and pairs.strings[0].after != "'"  # Python's strings may be written as JSON's
    wrapping = pairs.strings[0] if is_raw else pairs.others
    before = lark.spelled(wrapping.before)
    after = wrapping.after.replace(KEY, INPUT)
    if not is_raw:
        return f"{before} {_json_string(lark, rules)} {lark.spelled(after)}"
    if not (terminal := write_terminal(lark, rules)):
        return f"{before} {write_gbnf(lark, _enclosed(rules, '', after))}"
    ends = " | ".join(map(quoted, string_ends(pairs, after)))
    return f"{before} {lark.terminal(f'({terminal} & ~({ANY_TEXT} ({ends}) {ANY_TEXT})) {quoted(after)}')}"


def _json_string(lark: Lark, rules: Rules) -> str:
    return write_gbnf(lark, _enclosed({name: _escaped(node) for name, node in rules.items()}, '"', '"'))


def _enclosed(rules: Rules, before: str, after: str) -> Rules:
    """Nothing refers to the root of a translated grammar, so it can simply be replaced."""
    return rules | {"root": Series([_literal(before), rules["root"], _literal(after)])}


def _literal(text: str) -> Node:
    return Series([Characters([(ord(character), ord(character))]) for character in text])


def _escaped(node: Node) -> Node:
    """The same language, with each character escaped as in a JSON string."""
    match node:
        case Series() | Alternatives():
            return replace(node, parts=list(map(_escaped, node.parts)))
        case Repeat():
            return replace(node, part=_escaped(node.part))
        case Characters():
            return _escaped_class(node)
    return node


def _escaped_class(node: Characters) -> Node:
    special = [code for code in _ESCAPED if any(low <= code <= high for low, high in node.ranges) != node.negated]
    if not special:
        return node
    parts = [_literal(json.dumps(chr(code))[1:-1]) for code in special]
    if node.negated:
        return Alternatives([Characters([*node.ranges, *((code, code) for code in special)], negated=True), *parts])
    overlaps = [(max(low, first), min(high, last)) for low, high in node.ranges for first, last in _UNESCAPED]
    if plain := [(low, high) for low, high in overlaps if low <= high]:
        parts.append(Characters(plain))
    return Alternatives(parts)
