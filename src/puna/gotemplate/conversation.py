"""Renders a Go template with a conversation in the form that Ollama gives it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from puna.gotemplate.evaluation import run
from puna.gotemplate.functions import GoStruct, Types
from puna.gotemplate.syntax import Action, ControlBlock, Expression, FunctionCall, Lookup, Node, parse

Json = dict[str, Any]

_SCHEMA_FIELDS = {
    "anyOf": "AnyOf",
    "type": "Type",
    "$defs": "Defs",
    "items": "Items",
    "description": "Description",
    "enum": "Enum",
    "required": "Required",
    "properties": "Properties",
}


class Template:
    """A Go template that takes the variables of a Jinja chat template.

    It always adds the generation prompt, or leaves the last reply open.
    """

    def __init__(self, source: str) -> None:
        tree = parse(source)
        self._nodes = tree.nodes
        self._words = tree.words
        if not {"messages", "response"} & tree.words:
            self._nodes.append(Action(Lookup(".", ["Response"])))

    def generate(self, variables: Json) -> Iterator[str]:
        messages = _messages(variables["messages"])
        # Ollama turns thinking on for a model that can think, unless it is told otherwise.
        think = variables.get("enable_thinking", True if "thinking" in self._words else None)
        data = {
            "Think": bool(think),
            "IsThinkSet": think is not None,
            "ThinkLevel": variables.get("reasoning_effort", ""),
        }
        if "messages" in self._words:
            system = "\n\n".join(m.fields["Content"] for m in messages if m.fields["Role"] == "system")
            tools = [_tool(tool) for tool in variables.get("tools") or []]
            yield from run(self._nodes, data | {"System": system, "Messages": messages, "Tools": tools, "Response": ""})
            return
        *earlier, last = _exchanges(messages)
        for exchange in earlier:
            yield from run(self._nodes, data | exchange)
        yield from run(_up_to_response(self._nodes)[0], data | last)


def _messages(given: list[Json]) -> list[GoStruct]:
    """Merge consecutive messages of one role, except tool results."""
    records = []
    for role, same in groupby(given, lambda message: message["role"]):
        for group in ([message] for message in same) if role == "tool" else [list(same)]:
            calls = [call for message in group for call in message.get("tool_calls") or []]
            fields = {
                "Role": role,
                "Content": "\n\n".join(_content(message.get("content") or "") for message in group),
                "Thinking": "\n\n".join(message["thinking"] for message in group if message.get("thinking")),
                "Images": [],
                "ToolCalls": [_call(index, call) for index, call in enumerate(calls)],
                "ToolName": group[0].get("name", ""),
                "ToolCallID": group[0].get("tool_call_id", ""),
            }
            records.append(GoStruct(fields, fields))
    return records


def _content(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _call(index: int, call: Json) -> GoStruct:
    function = {"Index": index, "Name": call["function"]["name"], "Arguments": call["function"]["arguments"]}
    fields = {"ID": call.get("id", ""), "Function": GoStruct(function, function)}
    return GoStruct(fields, fields)


def _tool(tool: Json) -> GoStruct:
    given = tool["function"]
    parameters = _schema({"type": "object", "properties": {}} | (given.get("parameters") or {}))
    function = _record(name=given.get("name", ""), description=given.get("description", ""), parameters=parameters)
    return _record(type="function", function=function)


def _record(**plain: Any) -> GoStruct:
    return GoStruct({key.capitalize(): value for key, value in plain.items()}, plain)


def _schema(schema: Any) -> Any:
    """Keys are in Ollama's order. Those that it would drop come last."""
    if not isinstance(schema, dict):
        return schema
    plain = {key: schema[key] for key in _SCHEMA_FIELDS if key in schema} | schema
    if "type" in plain:
        plain["type"] = Types(plain["type"] if isinstance(plain["type"], list) else [plain["type"]])
    if "anyOf" in plain:
        plain["anyOf"] = [_schema(choice) for choice in plain["anyOf"]]
    if "properties" in plain:
        plain["properties"] = {name: _schema(value) for name, value in plain["properties"].items()}
    empty = {"anyOf": [], "type": Types(), "description": "", "enum": [], "required": [], "properties": {}}
    return GoStruct({name: (empty | plain).get(key) for key, name in _SCHEMA_FIELDS.items()}, plain)


def _exchanges(messages: list[GoStruct]) -> Iterator[dict[str, str]]:
    """An older template is run once for each system prompt, prompt and response."""
    slots = {"system": "System", "user": "Prompt", "assistant": "Response"}
    order = list(slots.values())
    exchange = dict.fromkeys(order, "")
    for message in messages:
        if slot := slots.get(message.fields["Role"]):
            if any(exchange[later] for later in order[order.index(slot) + 1 :]):
                yield exchange
                exchange = dict.fromkeys(order, "")
            exchange[slot] = message.fields["Content"]
    yield exchange


def _up_to_response(nodes: list[Node]) -> tuple[list[Node], bool]:
    """The nodes up to the first that prints the response, and whether there is one."""
    for at, node in enumerate(nodes):
        if isinstance(node, Action) and _reads_response(node.value):
            return nodes[: at + 1], True
        if isinstance(node, ControlBlock):
            body, found = _up_to_response(node.body)
            otherwise, found = ([], True) if found else _up_to_response(node.otherwise)
            if found:
                return [*nodes[:at], replace(node, body=body, otherwise=otherwise)], True
    return nodes, False


def _reads_response(value: Expression | str) -> bool:
    if isinstance(value, FunctionCall):
        return any(map(_reads_response, value.arguments))
    return isinstance(value, Lookup) and ("Response" in value.fields or _reads_response(value.start))
