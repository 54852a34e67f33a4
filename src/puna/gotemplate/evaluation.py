"""Walks a template's tree, giving its text piece by piece."""

from collections import ChainMap
from collections.abc import Generator, Iterable
from typing import Any

from puna.gotemplate.functions import FUNCTIONS, GoStruct, text, typescript
from puna.gotemplate.syntax import Action, ControlBlock, Expression, FunctionCall, Jump, Literal, Node

Variables = ChainMap[str, Any]
Run = Generator[str, None, Jump | None]  # it ends with the break or continue that cut it short

_METHODS = {"String": text, "ToTypeScriptType": typescript}
_DECIDED_BY = {"and": False, "or": True}


def run(nodes: list[Node], data: dict[str, Any]) -> Run:
    return _run(nodes, data, ChainMap({"$": data}))


def _run(nodes: list[Node], dot: Any, variables: Variables) -> Run:
    for node in nodes:
        if isinstance(node, str):
            yield node
        elif isinstance(node, Jump):
            return node
        elif isinstance(node, ControlBlock):
            if jump := (yield from _block(node, dot, variables.new_child())):
                return jump
        elif node.variables:
            _assign(node, [_value(node.value, dot, variables)], variables)
        else:
            yield text(_value(node.value, dot, variables))
    return None


def _block(block: ControlBlock, dot: Any, variables: Variables) -> Run:
    value = _value(block.action.value, dot, variables)
    if block.keyword != "range" or not value:
        _assign(block.action, [value, value], variables)
        inner = value if block.keyword == "with" and value else dot
        return (yield from _run(block.body if value else block.otherwise, inner, variables))
    for key, item in _items(value):
        _assign(block.action, [key, item], variables)
        if (yield from _run(block.body, item, variables.new_child())) == Jump("break"):
            break
    return None


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return ((key, value[key]) for key in sorted(value))
    if isinstance(value, str):
        raise TypeError("range cannot go over text")
    return enumerate(range(value) if isinstance(value, int) else value)


def _assign(action: Action, values: list[Any], variables: Variables) -> None:
    """A lone variable gets the last of the values."""
    for name, value in zip(reversed(action.variables), reversed(values)):
        scope = variables.maps[0] if action.declares else next(scope for scope in variables.maps if name in scope)
        scope[name] = value


def _value(expression: Expression, dot: Any, variables: Variables) -> Any:
    if isinstance(expression, Literal):
        return expression.value
    if isinstance(expression, FunctionCall):
        arguments = []
        for argument in expression.arguments:
            arguments.append(_value(argument, dot, variables))
            if _DECIDED_BY.get(expression.function) is bool(arguments[-1]):
                break
        return FUNCTIONS[expression.function](*arguments)
    start = expression.start
    value = _value(start, dot, variables) if not isinstance(start, str) else dot if start == "." else variables[start]
    for name in expression.fields:
        value = _field(value, name)
    return value


def _field(value: Any, name: str) -> Any:
    if name in _METHODS:
        return _METHODS[name](value)
    if isinstance(value, GoStruct) and name in value.fields:
        return value.fields[name]
    if value is None or isinstance(value, dict):
        return (value or {}).get(name)
    raise LookupError(f"there is no field {name} here")
