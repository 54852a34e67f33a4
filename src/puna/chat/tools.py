"""The tools that a caller offers, and the calls that come back."""

import copy
import inspect
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from puna.chat.messages import Json, checked_tools
from puna.errors import RequestError
from puna.text.grammar import gbnf
from puna.text.grammar.keywords import TYPES, read_keywords
from puna.text.grammar.lark import Lark, fault
from puna.text.grammar.schema import Schema, read_schema
from puna.text.grammar.terminals import write_gbnf
from puna.text.grammar.tree import Node
from puna.text.grammar.unions import type_of

MAX_TOOLS = 1024
MAX_INPUT_GRAMMAR = 1 << 16  # characters
INPUT = "input"  # the one argument of a tool that has a grammar

# A name is written inside quotation marks and tags, with no escapes.
_NAME = re.compile(r"""(?! )[^\x00-\x1f"\\<>]{1,256}(?<! )""")
_NOT_FOR_THE_MODEL = ("strict", "listed", "grammar")
_FOR_THE_GRAMMAR = ("name", "strict", "_grammar", "_takes_object")
_NO_PARAMETERS = {"type": "object", "properties": {}}
_OF_OBJECTS = ("properties", "required", "$defs", "definitions")


class Tool:
    """A tool that the model may call. `definition` is in OpenAI's form, and is what the template gets."""

    def __init__(self, definition: Json) -> None:
        function = definition.get("function", definition)
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise RequestError(
                'each tool must be a function with a name of up to 256 characters, none of which is one of "<>\\,'
                f" not {reprlib.repr(name)}"
            )
        self.name = name
        self.strict = function.get("strict") is True
        self.listed = function.get("listed") is not False  # if not, the conversation itself describes the tool
        self._grammar = function.get("grammar")
        self._parameters = _as_parameters(function.get("parameters"))
        # Templates fail without a description and an object's schema.
        function = {key: value for key, value in function.items() if key not in _NOT_FOR_THE_MODEL}
        function["description"] = "" if function.get("description") is None else function["description"]
        function["parameters"] = self._parameters if isinstance(self._parameters, dict) else _NO_PARAMETERS
        self.definition = {"type": "function", "function": function}

    def __getstate__(self) -> dict[str, Any]:
        """A grammar worker gets only what the grammar depends on."""
        return {"schema": self.schema} | {name: getattr(self, name) for name in _FOR_THE_GRAMMAR}

    @cached_property
    def schema(self) -> Schema:
        return self._read(self._parameters, outline=False)

    def outlined(self, *, properties: bool = True) -> "Tool":
        """A looser copy for the grammar, which enforces only the arguments' names and types, or not even those."""
        tool = copy.copy(self)
        tool.schema = self._read(self._parameters if properties else {}, outline=True)
        tool._grammar = None
        return tool

    def _read(self, given: Any, outline: bool) -> Schema:
        if not self._takes_object:
            if self.strict:
                raise RequestError(f"the parameters of the tool {self.name} must be the JSON schema of an object")
            given = {key: given[key] for key in _OF_OBJECTS if key in given} if isinstance(given, dict) else {}
        takes_none = given.get("properties") in ({}, []) and given.keys() <= {"type", "properties", "required", "title"}
        closed = {"additionalProperties": False} if takes_none and not given.get("required") else {}
        what = f"the schema of the tool {self.name}"
        return read_schema(given | {"type": "object"} | closed, what, lenient=not self.strict, outline=outline)

    @cached_property
    def input_rules(self) -> dict[str, gbnf.Node] | None:
        """The grammar of a custom tool's one argument, if it can be enforced. Use this only in a grammar worker."""
        if self._grammar is None:
            return None
        try:
            return _read_grammar(self._grammar)
        except RequestError:
            if self.strict:
                raise
            return None

    @property
    def loosened(self) -> list[str]:
        """The schema paths that are not enforced. The list is complete only in the worker that wrote the grammar."""
        if self._grammar is not None and not self.input_rules:
            return ["format"]
        return ["type"] * (not self._takes_object) + self.schema.loosened

    @cached_property
    def _takes_object(self) -> bool:
        given = self._parameters
        return isinstance(given, dict) and "object" in read_keywords({"type": given.get("type")})[0].get("type", TYPES)

    def types(self, node: Node, depth: int = 0) -> set[str]:
        """The JSON types that a part of its schema may allow, with integers as numbers."""
        allowed = set(TYPES) - {"integer"}
        if isinstance(node, bool) or depth > 4:
            return allowed
        if "type" in node:
            named = node["type"] if isinstance(node["type"], list) else [node["type"]]
            allowed &= {"number" if name == "integer" else name for name in named}
        if values := [node["const"]] if "const" in node else node.get("enum"):
            allowed &= {type_of(value) for value in values}
        referred = [self.schema.resolved({"$ref": node["$ref"]})] if "$ref" in node else []
        for part in [*node.get("allOf", ()), *referred]:
            allowed &= self.types(part, depth + 1)
        if choices := node.get("anyOf") or node.get("oneOf"):
            allowed &= set().union(*(self.types(part, depth + 1) for part in choices))
        return allowed

    def member(self, node: Node, key: str | None) -> Node:
        """The schema of an object's value, or with no key of an array's elements."""
        node = self.schema.resolved(node)
        if isinstance(node, bool):
            return True
        if choices := node.get("anyOf") or node.get("oneOf") or node.get("allOf"):
            plain = [part for part in map(self.schema.resolved, choices) if isinstance(part, dict)]
            if found := [part["properties"][key] for part in plain if key in part.get("properties", ())]:
                return {"anyOf": found}
            if key is None and (found := [part["items"] for part in plain if isinstance(part.get("items"), dict)]):
                return {"anyOf": found}
        others = node.get("items" if key is None else "additionalProperties")
        inner = node.get("properties", {}).get(key, others)
        return inner if isinstance(inner, dict) else True


def _read_grammar(given: object) -> dict[str, gbnf.Node]:
    from puna.text.grammar.from_lark import lark_to_gbnf
    from puna.text.grammar.from_regex import regex_to_gbnf

    match given:
        case {"syntax": "lark" | "regex" as syntax, "definition": str(text)} if len(text) <= MAX_INPUT_GRAMMAR:
            rules = gbnf.read_gbnf(lark_to_gbnf(text) if syntax == "lark" else f"root ::= {regex_to_gbnf(text)}")
        case _:
            raise RequestError(f"a tool's grammar must be Lark or a regex of up to {MAX_INPUT_GRAMMAR} characters")
    lark = Lark()
    if cause := fault(lark.source(write_gbnf(lark, rules))):
        raise RequestError(f"a tool's grammar cannot be enforced: {cause}")
    return rules


def _as_parameters(given: Any) -> Any:
    """Normalize `parameters`. Clients write "no parameters" in several ways, and some send the schema as a string."""
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    return {} if given is True else _NO_PARAMETERS if given in (None, [], "") else given


def read_tools(given: Any) -> list[Tool]:
    """Make tools from typed Python functions, and from OpenAI definitions with or without their outer object."""
    if given is None:
        return []
    if isinstance(given, str) or not isinstance(given, Sequence) or len(given) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of up to {MAX_TOOLS} functions or definitions")
    tools = [Tool(each) for each in checked_tools([_described(t) if callable(t) else t for t in given]) or []]
    if len({tool.name for tool in tools}) < len(tools):
        raise RequestError("two tools have the same name; rename one")
    return tools


def _described(function: Any) -> Json:
    from puna.text.grammar.typed import typed_schema

    name = getattr(function, "__name__", "")
    (_, parameters) = typed_schema(function)
    if parameters.get("type") != "object" and "$ref" not in parameters:
        raise RequestError(f"the tool {name} must take all its arguments by name")
    return {"name": name, "description": inspect.getdoc(function) or "", "parameters": parameters}


def chosen(tools: list[Tool], choice: Any) -> tuple[list[Tool], bool]:
    """The tools that may be called, and whether one must be."""
    if choice in (None, "auto", "none"):
        return [] if choice == "none" else tools, False
    if isinstance(choice, Mapping):
        function = choice.get("function", choice)
        name = function.get("name") if isinstance(function, Mapping) else None
    else:
        name = getattr(choice, "__name__", choice)
    allowed = [tool for tool in tools if choice == "required" or tool.name == name]
    if not allowed:
        raise RequestError("tool_choice must be auto, none, required or one of the tools, and the last two need tools")
    return allowed, True
