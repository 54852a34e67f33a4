"""Limits on how wide a schema is.

llguidance recurses once for each key of an object, until its stack overflows, and compares the parts of these lists
in pairs. Its own limits see neither.
"""

from collections.abc import Iterator
from typing import Any

from puna.text.grammar.lark import check_regex

MAX_KEYS = 5000  # different ones in all, since an intersection gathers them in one object
MAX_PARTS = {"properties": 2000, "anyOf": 5000, "oneOf": 5000, "allOf": 256, "patternProperties": 64}
MAX_PATTERNS = 16  # in one allOf, since a few dozen take gigabytes


class Widths:
    def __init__(self) -> None:
        self._keys: set[str] = set()

    def excess(self, part: dict[str, Any]) -> str | None:
        """What is too wide, now that the schema has this part too."""
        for keyword, most in MAX_PARTS.items():
            if len(_items(part.get(keyword))) > most:
                return f"{keyword} has more than {most} parts"
        joined = _items(part.get("allOf"))
        if len(joined) > MAX_PATTERNS and sum("pattern" in _keys_in(each) for each in joined) > MAX_PATTERNS:
            return f"allOf has more than {MAX_PATTERNS} parts with patterns"
        for pattern in (part.get("pattern", ""), *_items(part.get("patternProperties"))):
            check_regex(str(pattern), "a pattern in the schema")
        self._keys.update(map(str, [*_items(part.get("properties")), *_items(part.get("required"))]))
        self._keys.update(_keys_in([part.get("const"), part.get("enum")]))
        return f"there are more than {MAX_KEYS} different keys" if len(self._keys) > MAX_KEYS else None


def _items(value: object) -> list[Any]:
    return list(value) if isinstance(value, dict | list | tuple) else []


def _keys_in(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield from value
        pending += value.values() if isinstance(value, dict) else _items(value)
