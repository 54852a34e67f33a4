"""The tools that a request offers, turned into the flat list of functions that a model knows."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from puna.errors import RequestError, UnsupportedError
from puna.server.dialects.common import stated
from puna.server.fields import EMPTY, AllBut, Fields
from puna.server.messages import Json

Mode = Literal["auto", "none", "required", "any"]  # "any" is Mistral's and Anthropic's word for "required"

SEARCH = "tool_search"
HOSTED = AllBut(("function", "custom", "namespace", SEARCH))
HINTS = {"async": EMPTY, "allowed_callers": (["direct"],)}  # OpenAI's and Anthropic's

_DEFAULT_NAMESPACE = "functions"
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_REMEDY = "puna runs no tools itself, so offer it as a function that the client runs"


class Echoed(Fields, omit_defaults=True):
    """OpenAI's responses repeat these to the client, with no more than it gave."""


class Grammar(Echoed):
    syntax: str = ""
    definition: str = ""


class InputFormat(Grammar):
    """Of a custom tool. The grammar is beside the type in OpenAI's responses, and under `grammar` in its chat."""

    type: str = ""
    grammar: Grammar | None = None


class Function(Echoed):
    name: str = ""
    type: str = ""
    description: str | None = None
    parameters: Any = None
    strict: bool = False
    format: InputFormat | None = None
    defer_loading: bool = False

    hints = HINTS


class Tool(Function):
    """OpenAI's chat and Ollama put a definition under its type, and OpenAI's responses put it beside the type."""

    function: Function | None = None
    custom: Function | None = None
    tools: list[Function] = []  # of a namespace
    execution: str = "server"  # of a search for tools

    left_out = {"tools": AllBut(("function", "custom"))}

    @property
    def is_hosted(self) -> bool:
        if self.type == SEARCH:
            return self.execution != "client"
        return bool(self.type) and self.type in HOSTED and not self.function

    def unheeded(self) -> list[str]:
        return [self.type] if self.is_hosted else []


class Named(Echoed):
    name: str = ""


class Choice(Named):
    """One tool, in the forms of both of OpenAI's APIs."""

    type: str = ""
    namespace: str | None = None
    function: Named | None = None
    custom: Named | None = None

    def key(self) -> tuple[str, str | None]:
        if (self.type and self.type in HOSTED) or self.type == "namespace":
            raise UnsupportedError(f"tool_choice asks for the hosted tool {self.type[:100]!r}; {_REMEDY}")
        return SEARCH if self.type == SEARCH else (self.function or self.custom or self).name, self.namespace


class Allowed(Echoed):
    mode: Mode | None = None
    tools: list[Choice] = []

    left_out = {"tools": HOSTED}


class ToolChoice(Choice):
    """It may also be a mode, or a mode with some of the tools."""

    mode: Mode | None = None
    tools: list[Choice] = []
    allowed_tools: Allowed | None = None

    left_out = Allowed.left_out


@dataclass
class OfferedTool:
    """A tool under the client's name. `definition` has the name that the model calls it by."""

    kind: str
    name: str
    namespace: str | None
    definition: Json
    is_deferred: bool
    is_loaded: bool = False  # a deferred tool can be called once the conversation has described it


class Toolbox:
    """With `defers`, a tool that is marked for it stays out of the prompt until the conversation loads it."""

    def __init__(self, tools: Iterable[Tool], *, defers: bool = False) -> None:
        self._defers = defers
        self._offers: dict[str, OfferedTool] = {}
        self._flat_names: dict[tuple[str, str | None], str] = {}
        self.unused: list[str] = []
        self.add(tools)

    def __getitem__(self, flat_name: str | None) -> OfferedTool:
        return self._offers[flat_name or ""]

    def add(self, tools: Iterable[Tool], *, deferred: bool = False) -> list[str]:
        """Returns their flat names."""
        names = []
        for tool in tools:
            if tool.type == "namespace":
                members = _with_introduction(tool)
                names += [self._add(each, each.type, tool.name, deferred) for each in members]
            elif not tool.is_hosted:
                names.append(self._add(tool.function or tool.custom or tool, tool.type, None, deferred))
        return names

    def _add(self, function: Function, kind: str, namespace: str | None, deferred: bool) -> str:
        name = SEARCH if kind == SEARCH else function.name
        flat_name = self.flat_name(name, namespace)
        definition = _custom(function) if kind == "custom" else _plain(function)
        offer = OfferedTool(kind, name, namespace, {"name": flat_name, **definition}, deferred)
        offer.is_deferred |= self._defers and function.defer_loading
        if earlier := self._offers.get(flat_name):
            offer.is_deferred &= earlier.is_deferred
            if not deferred and earlier.definition != offer.definition:
                self.unused.append(f"tools.{flat_name}.duplicate")
        self._offers[flat_name] = offer
        return flat_name

    def flat_name(self, name: str, namespace: str | None = None) -> str:
        """Models know no namespaces, but they do know MCP tools, whose names have the server's as a prefix."""
        key = name, None if namespace in ("", _DEFAULT_NAMESPACE) else namespace
        if key not in self._flat_names:
            flat_name = f"{key[1].rstrip('_')}__{name.lstrip('_')}" if key[1] else name
            if flat_name in self._offers:
                flat_name = f"{flat_name}_{len(self._flat_names)}"
            self._flat_names[key] = flat_name
        return self._flat_names[key]

    def load(self, flat_names: Iterable[str]) -> str:
        """Make deferred tools callable, and describe them for the place in the conversation that loads them.

        Adding them to the list at the start of the prompt instead would make all of the prefix cache useless.
        """
        lines = []
        for name in flat_names:
            if not (offer := self._offers.get(name)):
                lines.append(f"The tool {name} is not available.")
            elif offer.is_deferred and not offer.is_loaded:
                offer.is_loaded = True
                shown = {key: value for key, value in offer.definition.items() if key not in ("strict", "grammar")}
                lines.append(f"You can now use this tool: {json.dumps(shown, ensure_ascii=False)}")
            else:
                lines.append(f"You can use the tool {name}.")
        return "\n".join(lines)

    def remove(self, flat_name: str) -> str:
        self._offers.pop(flat_name, None)
        return f"The tool {flat_name} is no longer available."

    def options(self, choice: Mode | ToolChoice, parallel: bool) -> Json:
        mode, keys = _limits(choice)
        allowed = None if keys is None else [self._chosen(*key) for key in keys]
        tool_choice: str | Json = "required" if mode == "any" else mode
        if allowed and len(allowed) == 1 and tool_choice == "required":
            # All the tools are still listed, so that the prompt and its cache stay the same.
            tool_choice = {"name": allowed[0]}
            allowed = None
        offers = [self._offers[name] for name in dict.fromkeys(self._offers if allowed is None else allowed)]
        tools = [_offered(offer) for offer in offers if offer.is_loaded or not offer.is_deferred]
        if tool_choice == "required" and not tools:
            raise UnsupportedError(f"tool_choice requires a call, but the model has no tool to call; {_REMEDY}")
        return {"tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": parallel}

    def _chosen(self, name: str, namespace: str | None) -> str:
        """Its namespace may be left out where its name is enough."""
        namesakes = [flat_name for flat_name, offer in self._offers.items() if offer.name == name]
        flat_name = namesakes[0] if len(namesakes) == 1 and not namespace else self.flat_name(name, namespace)
        if not (offer := self._offers.get(flat_name)):
            raise RequestError(f"tool_choice names {name[:128]!r}, which is hosted or not among the tools; {_REMEDY}")
        offer.is_deferred &= offer.is_loaded
        return flat_name


def _limits(choice: Mode | ToolChoice) -> tuple[str, list[tuple[str, str | None]] | None]:
    """A mode, and the tools that it applies to, unless it applies to all."""
    if isinstance(choice, str):
        return choice, None
    if choice.type in ("auto", "none", "required", "any"):
        return choice.type, None
    if choice.type == "allowed_tools":
        allowed = choice.allowed_tools or choice
        return allowed.mode or "auto", [tool.key() for tool in allowed.tools]
    return "required", [choice.key()]


def _with_introduction(namespace: Tool) -> Sequence[Function]:
    """The namespace's description goes with its first tool, since repeating it would only lengthen the prompt."""
    if not (namespace.tools and namespace.description):
        return namespace.tools
    first, *rest = namespace.tools
    description = "\n\n".join(filter(None, [namespace.description, first.description]))
    return [msgspec.structs.replace(first, description=description), *rest]


def _plain(function: Function) -> Json:
    return stated(description=function.description, parameters=function.parameters, strict=function.strict)


def _custom(function: Function) -> Json:
    """Models are trained to call functions, so the text becomes the one argument of a function."""
    grammar = function.format and (function.format.grammar or function.format)
    definition = {"description": function.description or "", "parameters": _TEXT_INPUT, "strict": False}
    if grammar and grammar.definition:
        definition["description"] = (
            f"{function.description or ''}\n\nThe input follows this {grammar.syntax} grammar:\n{grammar.definition}"
        ).lstrip()
        definition["grammar"] = {"syntax": grammar.syntax, "definition": grammar.definition}
    return definition


def _offered(offer: OfferedTool) -> Json:
    return offer.definition | {"listed": False} if offer.is_deferred else offer.definition
