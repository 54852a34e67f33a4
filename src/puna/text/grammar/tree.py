"""A JSON schema in the form that llguidance is given, and the record of what had to be left out of it."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from puna.errors import RequestError
from puna.text.grammar.keywords import LIMITS, MAPS
from puna.text.grammar.lark import Lark

Node = dict[str, Any] | bool

# llguidance recurses without limit, and overflows its stack.
MAX_DEPTH = 100
# Fixed spacing cannot run away, and lets the grammar write the keys and punctuation itself.
FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# These apply to whatever another keyword does not cover, so they would forbid too much without it.
_DEPENDENTS = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}


class Subschema(dict[str, Any]):
    """A subschema that remembers its path in the caller's schema. Copies made with `|` keep the path."""

    schema_path = "#"

    def __or__(self, changes: Any) -> Any:
        copy = Subschema(self, **changes)
        copy.schema_path = self.schema_path
        return copy


class SchemaTree:
    """A normalized schema: it has only the keywords that constrain, and every reference leads to `definitions`.

    What cannot be enforced is refused, unless `lenient`. Then it is left out, and `loosened` lists its path.
    """

    root: Node

    def __init__(self, what: str, lenient: bool) -> None:
        self.what = what
        self.lenient = lenient
        self.definitions: dict[str, Node] = {}
        self._loosened: dict[str, None] = {}

    @property
    def loosened(self) -> list[str]:
        """The paths that are not enforced, such as properties.name.pattern."""
        return list(self._loosened)

    def give_up(self, schema_path: str, keyword: str, cause: str) -> None:
        """Refuse the schema, or note that a keyword is not enforced. With no keyword, the whole subschema is not."""
        if not self.lenient:
            raise RequestError(
                f"{self.what} cannot be enforced at {schema_path[-300:]}: {cause}; change or remove that part"
            )
        steps = [*schema_path.split("/")[1:], keyword]
        self._loosened[".".join(filter(None, steps))[-200:] or "type"] = None

    def drop(self, node: dict[str, Any], keyword: str, cause: str) -> None:
        self.give_up(path_of(node), keyword, cause)
        node.pop(keyword, None)
        dependent = _DEPENDENTS.get(keyword, "")
        if node.pop(dependent, True) is not True:
            self.give_up(path_of(node), dependent, cause)

    def rule(self, lark: Lark, node: Node, spacing: dict[str, Any] = FIXED_SPACING) -> str:
        """A rule for the JSON values of one subschema."""
        whole: dict[str, Any] = {"allOf": [node]} if isinstance(node, bool) else dict(node)
        if names := [_name(part) for part in self.reachable([node]) if "$ref" in part]:
            whole["$defs"] = {name: self.definitions[name] for name in names}
        whole["x-guidance"] = spacing
        return lark.rule(f"%json {json.dumps(whole, ensure_ascii=False)}")

    def resolved(self, node: Node) -> Node:
        """What a plain reference leads to."""
        for _ in range(MAX_DEPTH):
            if not isinstance(node, dict) or node.keys() != {"$ref"}:
                break
            node = self.target(node)
        return node

    def target(self, node: dict[str, Any]) -> Node:
        return self.definitions[_name(node)]

    def children(self, node: dict[str, Any]) -> Iterator[Node]:
        for key, value in node.items():
            if key == "$ref":
                yield self.target(node)
            elif key not in LIMITS:
                yield from value.values() if key in MAPS else value if isinstance(value, list) else [value]

    def reachable(self, origins: Iterable[Node]) -> list[dict[str, Any]]:
        """Some subschemas and all that they contain or refer to, once each."""
        found: dict[int, dict[str, Any]] = {}
        pending = list(origins)
        while pending:
            node = pending.pop()
            if isinstance(node, dict) and id(node) not in found:
                found[id(node)] = node
                pending += self.children(node)
        return list(found.values())


def path_of(node: Node) -> str:
    return getattr(node, "schema_path", "#")


def _name(node: dict[str, Any]) -> str:
    return str(node["$ref"].rpartition("/")[2])
