"""Reads the keywords of one subschema, as any draft or generator spells them."""

import math
import re
from collections.abc import Callable
from typing import Any

from puna.text.grammar import formats

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# Keywords by what they hold: one schema, a list of them, a map of them, or a plain value.
SINGLES = ("items", "additionalProperties")
LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
MAPS = ("properties", "patternProperties")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
COUNTS = ("minProperties", "maxProperties", "minItems", "maxItems", "minLength", "maxLength")
LIMITS = ("type", "enum", "const", "required", "pattern", "format", "multipleOf", *BOUNDS, *COUNTS)

# Keywords that no grammar here enforces, with the values that ask for nothing. Any other keyword is an annotation.
_UNENFORCED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("if", "contains", "$dynamicRef", "$recursiveRef"), ()),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), (True, {})),
    "uniqueItems": (False,),
    "not": (False,),
}
_TYPE_NAMES = {name: name for name in TYPES} | {
    "none": "null",
    "bool": "boolean",
    "int": "integer",
    "long": "integer",
    "float": "number",
    "double": "number",
    "str": "string",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
_IN_PLACE = {"anyOf", "oneOf", "allOf", "$ref", "if", "dependentSchemas", "contains"}
_UNREACHABLE = 2**31 - 1  # no reply has this many characters or items
# llguidance lets an address run on for ever, and small models do. SMTP allows 64 characters before the @.
_SHORT_EMAIL = "^[^@]{1,64}@[^@]{1,64}$"


def read_keywords(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The keywords that constrain, as draft 2020-12 spells them, and why each of the others cannot be enforced."""
    keywords: dict[str, Any] = {}
    faults = {}
    for key, value in _modernized(given).items():
        try:
            if key in _READERS and ((read := _READERS[key](value)) is not None or key == "const"):
                keywords[key] = read
        except (TypeError, ValueError, OverflowError):
            faults[key] = f"{key} has the wrong type"
        if key in _UNENFORCED and value not in _UNENFORCED[key]:
            faults[key] = f"{key} is not supported"
    _drop_idle_limits(keywords)
    if "format" in keywords and not _apply_format(keywords):
        faults["format"] = f"Unknown format: {keywords.pop('format')[:100]}"
    return keywords, faults


def _modernized(given: dict[str, Any]) -> dict[str, Any]:
    """Generators write null for a keyword that is absent, and older drafts have other forms."""
    part = {key: value for key, value in given.items() if value is not None or key == "const"}
    if isinstance(part.get("items"), list | tuple):
        part["prefixItems"] = part["items"]
        part["items"] = part.get("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
            part[exclusive] = part.pop(bound)
    for unevaluated, plain in _UNEVALUATED.items():
        if unevaluated in part and part.keys().isdisjoint(_IN_PLACE):
            part.setdefault(plain, part.pop(unevaluated))
    if part.keys().isdisjoint({"then", "else"}):
        part.pop("if", None)
    if part.get("maxItems") in (0, 1):
        part.pop("uniqueItems", None)
    _gather_required(part)
    return part


def _gather_required(part: dict[str, Any]) -> None:
    """In draft 3 each property says whether it is required."""
    required = part.get("required", [])
    if isinstance(required, bool):
        del part["required"]
        required = []
    members = part["properties"].items() if isinstance(part.get("properties"), dict) else ()
    flagged = [name for name, member in members if isinstance(member, dict) and member.get("required") is True]
    if flagged and isinstance(required, list):
        part["required"] = required + flagged


def _drop_idle_limits(keywords: dict[str, Any]) -> None:
    for key in (*BOUNDS, *COUNTS):
        value = keywords.get(key, 0)
        is_upper = "max" in key.lower()
        if value == (math.inf if is_upper else -math.inf) or (key in COUNTS and is_upper and value >= _UNREACHABLE):
            del keywords[key]


def _apply_format(keywords: dict[str, Any]) -> bool:
    """Turns a format that llguidance lacks into a pattern. False if it is unknown."""
    name = keywords["format"]
    if name == "email":
        keywords.setdefault("pattern", _SHORT_EMAIL)
    if name in formats.NATIVE or (name in ("date", "time", "date-time") and "pattern" in keywords):
        return True
    # A pattern next to a format defines that format, as in zod's schemas. A format such as int32 does not constrain
    # strings.
    is_idle = name in formats.LABELS or "string" not in keywords.get("type", "string")
    if not is_idle and "pattern" not in keywords:
        if name not in formats.FORMATS:
            return False
        keywords["pattern"] = formats.anchored(formats.FORMATS[name])
    del keywords["format"]
    return True


def _of_type(kind: Any) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError
        return value

    return read


def _list(value: Any) -> list[Any]:
    """PHP and Lua have one empty value for both lists and maps."""
    return [] if value == {} else list(_of_type(list | tuple)(value))


def _map(value: Any) -> dict[str, Any]:
    return {} if value == [] else dict(_of_type(dict)(value))


def _types(value: Any) -> str | list[str] | None:
    names = ["null" if name is None else _of_type(str)(name).lower() for name in _one_or_more(value)]
    if "any" in names:
        return None
    if not names or not _TYPE_NAMES.keys() >= set(names):
        raise ValueError
    known = list(dict.fromkeys(_TYPE_NAMES[name] for name in names))
    return known if len(known) > 1 else known[0]


def _one_or_more(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) else _list(value)


def _names(value: Any) -> list[str]:
    return list(dict.fromkeys(map(_of_type(str), _one_or_more(value))))


def _number(value: Any) -> int | float:
    if isinstance(value, str):
        value = int(value) if re.fullmatch(r"-?\d+", value) else float(value)
    if isinstance(value, bool) or math.isnan(value):
        raise ValueError
    return _of_type(int | float)(value)


def _count(value: Any) -> int:
    count = min(_number(value), _UNREACHABLE)
    if count < 0 or count != int(count):
        raise ValueError
    return int(count)


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys((*SINGLES, "propertyNames", "const"), lambda value: value),
    **dict.fromkeys((*LISTS, "enum"), _list),
    **dict.fromkeys(MAPS, _map),
    **dict.fromkeys((*BOUNDS, "multipleOf"), _number),
    **dict.fromkeys(COUNTS, _count),
    **dict.fromkeys(("pattern", "format", "$ref"), _of_type(str)),
    "type": _types,
    "required": _names,
}
