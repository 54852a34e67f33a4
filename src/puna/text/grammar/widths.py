"""Limits on how wide a schema is.

llguidance recurses once for each key of an object, until its stack overflows, and compares the parts of these lists
in pairs. Its own limits see neither.
"""

from collections.abc import Iterator
from typing import Any

from puna.text.grammar.lark import TOO_COMPLEX, is_too_complex

MAX_KEYS = 5000  # distinct keys in the whole schema, since an intersection gathers them in one object
MAX_PARTS = {"properties": 2000, "anyOf": 5000, "oneOf": 5000, "allOf": 256, "patternProperties": 64}
MAX_PATTERNS = 16  # in one allOf, since a few dozen take gigabytes


class Widths:
    def __init__(self) -> None:
        self._keys: set[str] = set()

    def excesses(self, part: dict[str, Any]) -> dict[str, str]:
        """The keywords of this subschema that would exceed a limit, each with the cause."""
        found = {
            keyword: f"{keyword} has more than {most} parts"
            for keyword, most in MAX_PARTS.items()
            if len(part.get(keyword, ())) > most
        }
        joined = part.get("allOf", ())
        if len(joined) > MAX_PATTERNS and sum("pattern" in _keys_in(each) for each in joined) > MAX_PATTERNS:
            found.setdefault("allOf", f"allOf has more than {MAX_PATTERNS} parts with patterns")
        patterns = {"pattern": [part.get("pattern", "")], "patternProperties": part.get("patternProperties", ())}
        for keyword, texts in patterns.items():
            if any(map(is_too_complex, texts)):
                found.setdefault(keyword, f"a pattern {TOO_COMPLEX}")
        for keyword in ("properties", "required", "const", "enum"):
            if keyword in part and keyword not in found and not self._admit(keyword, part[keyword]):
                found[keyword] = f"there are more than {MAX_KEYS} different keys"
        return found

    def _admit(self, keyword: str, value: Any) -> bool:
        keys = set(_keys_in(value) if keyword in ("const", "enum") else value) - self._keys
        fits = len(self._keys) + len(keys) <= MAX_KEYS
        if fits:
            self._keys |= keys
        return fits


def _items(value: object) -> list[Any]:
    return list(value) if isinstance(value, dict | list | tuple) else []


def _keys_in(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield from value
        pending += value.values() if isinstance(value, dict) else _items(value)
