"""A template's values, how they print, and the functions that it can call."""

import json
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

_VERB = re.compile(r"%([-+# 0]*\d*(?:\.\d+)?)(.?)", re.DOTALL)
_TYPESCRIPT = {"integer": "number", "array": "any[]", "object": "Record<string, any>"} | {
    name: name for name in ("string", "number", "boolean", "null")
}


@dataclass(frozen=True)
class GoStruct:
    """One of Go's structs: the fields that a template can read, and its form in JSON."""

    fields: dict[str, Any]
    plain: Any


class Types(list[str]):
    """The types of a property, which print as one if there is just one."""


def to_json(value: Any) -> str:
    """Unlike Go's, it does not turn <, > and & into escapes, which no model was trained on."""
    return json.dumps(_plain(value), ensure_ascii=False, separators=(",", ":"))


def _plain(value: Any) -> Any:
    if isinstance(value, GoStruct):
        return {key: _plain(item) for key, item in value.plain.items()}
    if isinstance(value, Types) and len(value) == 1:
        return value[0]
    if isinstance(value, dict):
        return {key: _plain(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return "<no value>"
    if isinstance(value, Types) and len(value) < 2:
        return "".join(value)
    if isinstance(value, list) and not any(isinstance(item, GoStruct) for item in value):
        return f"[{' '.join(map(text, value))}]"
    return to_json(value)


def typescript(schema: Any) -> str:
    if not isinstance(schema, GoStruct):
        return "any"
    choices = map(typescript, schema.fields["AnyOf"])
    return " | ".join(choices) or " | ".join(_TYPESCRIPT.get(name, "any") for name in schema.fields["Type"]) or "any"


def _print(*values: Any) -> str:
    """A space goes between two values if neither is text."""
    spaced = (not isinstance(a, str) and not isinstance(b, str) for a, b in zip(("", *values), values))
    return "".join(" " * space + text(value) for space, value in zip(spaced, values))


def _printf(form: str, *values: Any) -> str:
    left = list(values[::-1])

    def written(verb: re.Match[str]) -> str:
        flags, letter = verb.groups()
        if letter == "%":
            return "%"
        if letter not in ("s", "v", "t", "q", "d", "f") or not left:
            raise ValueError(f"printf cannot fill in {verb[0]}")
        value = left.pop()
        if letter in "df":
            return f"%{flags}{letter}" % value
        return f"%{flags}s" % (to_json(text(value)) if letter == "q" else text(value))

    return _VERB.sub(written, form)


def _index(value: Any, *keys: Any) -> Any:
    for key in keys:
        if not isinstance(value, dict) and not 0 <= key < len(value):
            raise IndexError(f"the index {key} is out of range")
        value = value.get(key) if isinstance(value, dict) else value[key]
    return value


def _slice(value: Any, start: int = 0, end: int | None = None) -> Any:
    if not 0 <= start <= (len(value) if end is None else end) <= len(value):
        raise IndexError("a slice is out of range")
    return value[start:end]


def _equal(value: Any, *others: Any) -> bool:
    return (text(value) if isinstance(value, Types) else value) in others


# The arguments of `and` and `or` stop at the first that decides, so the last is the result.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "and": lambda *values: values[-1],
    "or": lambda *values: values[-1],
    "not": operator.not_,
    "eq": _equal,
    **{name: getattr(operator, name) for name in ("ne", "lt", "le", "gt", "ge")},
    "len": len,
    "index": _index,
    "slice": _slice,
    "print": _print,
    "println": lambda *values: " ".join(map(text, values)) + "\n",
    "printf": _printf,
    "json": to_json,
    "toTypeScriptType": typescript,
    "currentDate": lambda *_: date.today().isoformat(),
    "yesterdayDate": lambda *_: (date.today() - timedelta(1)).isoformat(),
}
