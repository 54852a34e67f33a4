"""The grammar of a call's arguments: a tool's schema in the model's notation.

Numbers, and all that is plain JSON, are left to llguidance. The rules here add what it cannot do: arguments in any
order, strings without JSON's quotes, and other ways to nest.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from puna.chat.arguments import string_ends
from puna.chat.syntax import KEY, NAME, Calls, Pairs, Wrapping
from puna.chat.tools import Tool
from puna.text.grammar.formats import FORMATS
from puna.text.grammar.lark import ANY_TEXT, IMPOSSIBLE, NOTHING, Lark, fault, quoted, regex
from puna.text.grammar.tree import Node, Subschema, path_of
from puna.text.grammar.unions import type_of

_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_INDENTED = {"whitespace_pattern": r"[ \n\t]{1,32}"}
_KEY = r"/[A-Za-z_][A-Za-z0-9_-]{0,63}/"
_MAX_UNORDERED = 64  # llguidance's rules have a parameter of this many bits

_OF_OBJECTS = {"properties", "required", "additionalProperties"}
_OF_ARRAYS = {"items", "minItems", "maxItems"}
_OF_STRINGS = {"pattern", "format", "minLength", "maxLength"}
_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_PLAIN = {"type"} | _OF_OBJECTS | _OF_ARRAYS | _OF_STRINGS | _OF_NUMBERS

Member = Callable[[str | None, Node], str]  # the rule for a key and its value; None is any other key


class ArgumentGrammar:
    def __init__(self, lark: Lark, tool: Tool, calls: Calls) -> None:
        self._lark = lark
        self._tool = tool
        self._schema = tool.schema
        self._calls = calls
        self._nesting = calls.pairs.nesting if calls.pairs else "json"
        self._spelled = lark.spelled
        self._pad = '(" " | "\\n"){0,32}' * calls.indented
        self._comma = f'"," {self._pad}' if calls.indented else '"," " "?'
        self._rules: dict[tuple[str, str], str] = {}

    def arguments(self) -> str:
        pairs = self._calls.pairs
        root = self._schema.root
        if not pairs:
            return self._value(root)
        open_, close, empty = (
            self._spelled(t.replace(NAME, self._tool.name)) for t in (pairs.open, pairs.close, pairs.empty)
        )
        rules = []
        for node in self._or_refused(self._choices(root), root):
            members = self._members(
                node, lambda key, value: self._pair(pairs, key, value), self._spelled(pairs.separator)
            )
            rules += [f"{open_} {members} {close}"] * bool(members) + [empty] * (not node.get("required"))
        return self._lark.rule(*rules)

    def _choices(self, node: Node, depth: int = 0) -> list[dict[str, Any]] | None:
        """A schema as alternatives that each have one type or one value, or None if it is not that simple."""
        if isinstance(node, bool):
            return self._choices({}) if node else []
        types = self._tool.types(node)
        if node.keys() & {"enum", "const"} and node.keys() <= {"type", "enum", "const"}:
            return [{"const": v} for v in ([node["const"]] if "const" in node else node["enum"]) if type_of(v) in types]
        if node.keys() <= _PLAIN:
            named = node.get("type", sorted(types))
            return [node | {"type": name} for name in ([named] if isinstance(named, str) else named)]
        (key, value), *others = [item for item in node.items() if item[0] != "type"]
        # llguidance has proved that the alternatives of a oneOf exclude each other.
        parts = [self._schema.resolved({key: value})] if key == "$ref" else value
        if others or depth > 8 or key not in ("$ref", "anyOf", "oneOf", "allOf") or (key == "allOf" and len(parts) > 1):
            return None
        found = [self._choices(part, depth + 1) for part in parts]
        if None in found:
            return None
        return [choice for some in found for choice in some or () if self._tool.types(choice) <= types]

    def _or_refused(self, choices: list[dict[str, Any]] | None, node: Node) -> list[dict[str, Any]]:
        """The alternatives of a subschema that llguidance cannot handle, if need be without some of its keywords."""
        if choices:
            return choices
        cause = "this model's calls are not JSON, and cannot follow these keywords"
        if choices is None and isinstance(node, Subschema):
            target = self._schema.resolved(node)
            plain = (target if isinstance(target, Subschema) else node) | {}
            types = self._tool.types(plain)
            kept = {"type", "enum", "const"} if plain.keys() & {"enum", "const"} else _PLAIN
            for keyword in [keyword for keyword in plain if keyword not in kept]:
                self._schema.drop(plain, keyword, cause)
            choices = [choice for choice in self._choices(plain) or () if self._tool.types(choice) <= types]
        if not choices:
            self._schema.give_up(path_of(node), "", cause)
        return choices or [{"type": name} for name in sorted(self._tool.types(True))]

    def _json(self, node: Node) -> str:
        nests = self._calls.indented and self._tool.types(node) & {"object", "array"}
        return self._schema.rule(self._lark, node, _INDENTED if nests else _SPACING)

    def _members(self, node: dict[str, Any], member: Member, separator: str) -> str:
        """One or more of an object's members, with all the required ones. Empty if it can have none."""
        lark = self._lark
        extra = node.get("additionalProperties", True)
        required = node.get("required", [])
        known = {key: value for key, value in node.get("properties", {}).items() if value is not False}
        known |= {key: extra for key in required if key not in known}
        rules = [member(key, value) for key, value in known.items()]
        # An additional key could be spelled like a known one, so an object allows one kind or the other.
        if not rules:
            other = member(None, extra) if extra is not False else ""
            return other and lark.rule(f"{other} ({separator} {other})*")
        if len(rules) > _MAX_UNORDERED:
            rest = ""
            onward = NOTHING
            for key, rule in reversed(list(zip(known, rules))):
                optional = key not in required
                rest = lark.rule(f"{rule} {onward}", *([rest] if optional and rest else []))
                onward = lark.rule(f"({separator} {rule}){'?' * optional} {onward}")
            return rest
        name = lark.name()
        separator = lark.rule(separator)
        steps = [f"{separator} {rule} {name}::set_bit({i}) %if bit_clear({i})" for i, rule in enumerate(rules)]
        needed = [f"bit_set({i})" for i, key in enumerate(known) if key in required]
        ending = NOTHING + (f" %if {_all_of(needed)}" if needed else "")
        lark.define(f"{name}::_", "\n  | ".join([ending, *steps]))
        return lark.rule(*(f"{rule} {name}::{1 << i:#x}" for i, rule in enumerate(rules)))

    def _pair(self, pairs: Pairs, key: str | None, node: Node) -> str:
        """A key and its value, at the top level or nested in the same way."""
        return self._lark.rule(f"{_KEY if key is None else self._spelled(key)} {self._wrapped(pairs, node, key)}")

    def _wrapped(self, pairs: Pairs, node: Node, key: str | None) -> str:
        def build() -> list[str]:
            choices = self._choices(node)
            may_be_raw = pairs.strings and "string" in self._tool.types(node)
            if choices is None and pairs.nesting != "pairs" and not may_be_raw:
                return [f"{self._spelled(pairs.others.before)} {self._json(node)} {self._closing(pairs.others, key)}"]
            return [rule for choice in self._or_refused(choices, node) for rule in self._forms(pairs, choice, key)]

        return self._once(f"pair {key}", node, build)

    def _forms(self, pairs: Pairs, choice: dict[str, Any], key: str | None) -> list[str]:
        is_string = self._tool.types(choice) == {"string"}
        rules = []
        for wrapping in pairs.strings if is_string else ():
            head, _, tail = wrapping.after.partition(KEY) if key is None else (wrapping.after.replace(KEY, key), "", "")
            text = self._raw(choice, head, string_ends(pairs, head))
            rules.append(f"{self._spelled(wrapping.before)} {text} {f'{_KEY} {self._spelled(tail)}' * bool(tail)}")
        if not rules or pairs.strings[0].after == "'":  # Python has the other quotation mark too
            if rules:
                value = self._json(choice)
            else:
                value = self._nested(pairs, choice) if pairs.nesting == "pairs" else self._literal(choice)
            rules.append(f"{self._spelled(pairs.others.before)} {value} {self._closing(pairs.others, key)}")
        return rules

    def _closing(self, wrapping: Wrapping, key: str | None) -> str:
        return f" {_KEY if key is None else self._spelled(key)} ".join(map(self._spelled, wrapping.after.split(KEY)))

    def _nested(self, pairs: Pairs, choice: dict[str, Any]) -> str:
        separator = self._spelled(pairs.separator)
        if choice.get("type") == "object":
            members = self._members(choice, lambda key, value: self._pair(pairs, key, value), separator)
            return f"({separator} {members}){'?' * (not choice.get('required'))}" if members else NOTHING
        if choice.get("type") == "array":
            item = self._pair(pairs, pairs.item, choice.get("items", True)) if choice.get("items") is not False else ""
            return _repeated(choice, item and f"{separator} {item}", "")
        return self._literal(choice) + "?" * (choice.get("type") == "null")

    def _value(self, node: Node) -> str:
        """A value inside braces or brackets."""

        def build() -> list[str]:
            choices = self._choices(node)
            kinds = [self._tool.types(choice) for choice in choices or ()]
            # Two alternatives that begin alike would confuse the lexer, unless llguidance writes both.
            if not choices or (self._nesting == "json" and max(map(kinds.count, kinds)) > 1):
                return [self._json(node)]
            return [self._literal(choice) for choice in choices]

        return self._once("value", node, build)

    def _literal(self, choice: dict[str, Any]) -> str:
        lark = self._lark
        (kind,) = self._tool.types(choice)
        if kind in ("boolean", "null"):
            values = [choice["const"]] if "const" in choice else [None] if kind == "null" else [True, False]
            spellings = (json.dumps, repr) if self._calls.pairs else (json.dumps,)
            return lark.rule(*(self._spelled(spell(value)) for value in values for spell in spellings))
        is_json = self._nesting in ("json", "pairs")
        if kind == "number" or (is_json if kind == "string" else "const" in choice):
            return self._json(choice)
        if kind == "object":
            is_open = choice.get("additionalProperties") is not False
            return self._json(choice) if is_json and is_open else self._object(choice)
        if kind == "array":
            item = self._value(choice.get("items", True)) if choice.get("items") is not False else ""
            return lark.rule(f'"[" {self._pad} {_repeated(choice, item, self._comma)} {self._pad} "]"')
        if self._calls.pairs and (quote := self._calls.pairs.quote):
            return lark.rule(f"{self._spelled(quote)} {self._raw(choice, quote, (quote,))}")
        if choice.keys() & {*_OF_STRINGS, "const"}:
            return lark.rule(self._json(choice), '"\'" ' + self._raw(choice, "'", ("'", "\\")))
        return lark.rule(self._json(choice), r"""/'([^'\\\x00]|\\([\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}))*'/""")

    def _object(self, node: dict[str, Any]) -> str:
        def member(key: str | None, inner: Node) -> str:
            if self._nesting == "bare":
                keys = [_KEY if key is None else self._spelled(key)]
            elif key is None:
                keys = [self._value({"type": "string"})]
            else:
                keys = [self._spelled(quoted(key)), *([self._spelled(repr(key))] if self._nesting == "python" else [])]
            return self._lark.rule(f'{self._lark.rule(*keys)} ":" " "? {self._value(inner)}')

        members = self._members(node, member, self._comma)
        inside = members and f"({self._pad} {members} {self._pad}){'?' * (not node.get('required'))}"
        return self._lark.rule(f'"{{" {inside} "}}"')

    def _raw(self, choice: dict[str, Any], after: str, ends: tuple[str, ...]) -> str:
        """The rule for an unescaped string that contains none of `ends`, followed by `after`."""
        if "const" in choice:
            writable = not any(end in choice["const"] for end in ends)
            return self._spelled(choice["const"] + after) if writable else IMPOSSIBLE
        limits = [f"/(?s:.{{{choice.get('minLength', 0)},{choice.get('maxLength', '')}}})/"]
        limits.append(f"~({ANY_TEXT} ({' | '.join(map(quoted, ends))}) {ANY_TEXT})")
        if "format" in choice:
            limits.append(regex(FORMATS[choice["format"]]))
        closing = f"({quoted(after)} | {quoted(after.lstrip() or after)})"
        if pattern := choice.get("pattern"):
            free_start = not pattern.startswith("^")
            free_end = not re.search(r"(?<!\\)\$\)*$", pattern)
            limits.append(f"({f'{ANY_TEXT} ' * free_start}{regex(pattern)}{f' {ANY_TEXT}' * free_end})")
            if cause := fault(f"start: TEXT\nTEXT: ({' & '.join(limits)}) {closing}"):
                self._schema.give_up(path_of(choice), "pattern", cause)
                limits.pop()
        return self._lark.terminal(f"({' & '.join(limits)}) {closing}")

    def _once(self, use: str, node: Node, build: Callable[[], list[str]]) -> str:
        """A memoized rule. It is named before it is built, since a schema can refer to itself."""
        key = use, json.dumps(node)
        if key not in self._rules:
            self._rules[key] = self._lark.name()
            self._lark.define(self._rules[key], " | ".join(build()))
        return self._rules[key]


def _repeated(node: dict[str, Any], item: str, separator: str) -> str:
    least = int(node.get("minItems", 0))
    most = node.get("maxItems")
    if not item or most == 0:
        return NOTHING
    more = "" if most == 1 else f"({separator} {item}){{{max(0, least - 1)},{'' if most is None else int(most) - 1}}}"
    return f"({item} {more}){'?' * (not least)}"


def _all_of(conditions: list[str]) -> str:
    half = len(conditions) // 2
    return f"and({_all_of(conditions[:half])}, {_all_of(conditions[half:])})" if half else conditions[0]
