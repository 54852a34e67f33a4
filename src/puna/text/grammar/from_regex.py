"""Translates a regular expression into GBNF, in which each character can then be escaped for JSON."""

import re
from importlib import import_module
from typing import Any

from puna.errors import RequestError

Ranges = list[tuple[int, int]]

_LAST = 0x10FFFF
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": [(0x30, 0x39)],
    "SPACE": [(0x09, 0x0D), (0x20, 0x20)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
}
# Rust's syntax for classes within classes, which Python would read as something else.
_NESTED_CLASS = re.compile(r"(?<!\\)\[(?:\\.|[^\]\\\[&]|&(?!&))*+(?:\[:|&&)")
_ANCHORS = {"AT_BEGINNING", "AT_BEGINNING_STRING", "AT_END", "AT_END_STRING"}

_parser: Any = import_module("re._parser")  # Python's own, which has no public name


def regex_to_gbnf(pattern: str, flags: str = "") -> str:
    """An expression for the texts that the whole pattern matches. `\\d`, `\\s` and `\\w` are ASCII."""
    if _NESTED_CLASS.search(pattern):
        raise RequestError("a regular expression has a class within a class")
    try:
        tree = _parser.parse(f"(?{flags}){pattern}" if flags else pattern)
        return _series(tree, tree.state.flags)
    except (re.error, RecursionError, OverflowError) as error:
        raise RequestError(f"a regular expression cannot be read: {error}") from error


def _series(items: Any, flags: int) -> str:
    return "(" + " ".join(_item(kind.name, value, flags) for kind, value in items) + ")"


def _item(kind: str, value: Any, flags: int) -> str:
    match kind:
        case "LITERAL" | "NOT_LITERAL":
            return _class([(value, value)], flags, negated=kind == "NOT_LITERAL")
        case "ANY":
            return "." if flags & re.DOTALL else r"[^\n]"
        case "IN":
            ranges = [each for member, given in value for each in _ranges(member.name, given)]
            return _class(ranges, flags, negated=value[0][0].name == "NEGATE")
        case "BRANCH":
            return "(" + " | ".join(_series(branch, flags) for branch in value[1]) + ")"
        case "SUBPATTERN":
            _, added, removed, inner = value
            return _series(inner, (flags | added) & ~removed)
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, inner = value
            return f"{_series(inner, flags)}{{{least},{'' if most == _parser.MAXREPEAT else most}}}"
        case "AT" if value.name in _ANCHORS:
            return '""'
    raise RequestError("a regular expression has a look-around, a boundary or a back-reference")


def _ranges(kind: str, value: Any) -> Ranges:
    match kind:
        case "LITERAL":
            return [(value, value)]
        case "RANGE":
            return [value]
        case "CATEGORY":
            ranges = _CATEGORIES[value.name.rpartition("_")[2]]
            return _complement(ranges) if "_NOT_" in value.name else ranges
    return []


def _complement(ranges: Ranges) -> Ranges:
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), _LAST]
    return list(zip(lows, highs))


def _class(ranges: Ranges, flags: int, *, negated: bool) -> str:
    if flags & re.IGNORECASE:
        letters = [chr(code) for code in range(128) if any(low <= code <= high for low, high in ranges)]
        letters += [chr(low) for low, high in ranges if low == high]
        others = {letter.swapcase() for letter in letters}
        ranges = ranges + [(ord(other), ord(other)) for other in sorted(others) if len(other) == 1]
    return "[" + "^" * negated + "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges) + "]"
