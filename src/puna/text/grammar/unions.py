"""Proves that the alternatives of a oneOf cannot overlap, which llguidance does not see through references."""

from itertools import islice
from typing import Any

from puna.text.grammar.keywords import TYPES
from puna.text.grammar.tree import Node, SchemaTree

_MAX_TAGS = 16  # the properties that are tried as the tag of a union
_KINDS = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}

Listed = set[tuple[str, Any]]  # values, each with its type, since True equals 1


class Unions:
    def __init__(self, tree: SchemaTree) -> None:
        self._tree = tree
        self._tags: dict[int, dict[str, Listed]] = {}

    def tell_apart(self, union: dict[str, Any], declared: str | None) -> None:
        """Turn a oneOf into an anyOf, if that means the same.

        `declared` is the property that its discriminator names.
        """
        parts = [self._tree.resolved(part) for part in union["oneOf"]]
        if _disjoint([self._values(part) for part in parts]) or self._differ_in_type(parts, declared):
            union["anyOf"] = union.pop("oneOf")

    def drop_shared_type(self, node: dict[str, Any]) -> None:
        """Drop a `type` that every alternative repeats. llguidance would intersect each with it, which fails in a
        cycle.
        """
        if node.keys() in ({"type", "anyOf"}, {"type", "oneOf"}):
            parts = [self._tree.resolved(part) for part in node.get("anyOf", node.get("oneOf", ()))]
            if all(isinstance(part, dict) and part.get("type") == node["type"] for part in parts):
                del node["type"]

    def _differ_in_type(self, parts: list[Node], declared: str | None) -> bool:
        """Objects count as different if their tags are."""
        objects = [part for part in parts if isinstance(part, dict) and part.get("type") == "object"]
        kinds = [_kinds(part) for part in parts if isinstance(part, bool) or part.get("type") != "object"]
        if not _disjoint(kinds + [{"object"}] * bool(objects)):
            return False
        return len(objects) < 2 or self._differ_in_tag(objects, declared)

    def _differ_in_tag(self, objects: list[dict[str, Any]], declared: str | None) -> bool:
        tags = [self._tags_of(part) for part in objects]
        for name in [declared] if declared else islice(tags[0], _MAX_TAGS):
            if not _disjoint([each.get(name, set()) for each in tags]):
                continue
            lacking = [part for part in objects if name not in part.get("required", [])]
            if name == declared or not lacking:
                for part in lacking:  # the reader needs a declared tag, even where it has a default
                    part["required"] = [*part.get("required", []), name]
                return True
        return False

    def _tags_of(self, part: dict[str, Any]) -> dict[str, Listed]:
        """The properties of an object whose values are listed, with those values."""
        if id(part) not in self._tags:
            listed = {name: self._values(member) for name, member in part.get("properties", {}).items()}
            self._tags[id(part)] = {name: values for name, values in listed.items() if values}
        return self._tags[id(part)]

    def _values(self, node: Node) -> Listed:
        """The values of an enum or const. Empty if there is neither, or if a value is a list or an object."""
        node = self._tree.resolved(node)
        values = [] if isinstance(node, bool) else [node["const"]] if "const" in node else node.get("enum", [])
        if any(isinstance(value, list | dict) for value in values):
            return set()
        return {(type_of(value), value) for value in values}


def type_of(value: Any) -> str:
    """The JSON type of a value, with integers as numbers."""
    return _KINDS.get(type(value), "null")


def _kinds(node: Node) -> set[str]:
    named = TYPES if isinstance(node, bool) else node.get("type", TYPES)
    return {"number" if name == "integer" else name for name in ([named] if isinstance(named, str) else named)}


def _disjoint(sets: list[set[Any]]) -> bool:
    """An empty set stands for values that are not known."""
    return all(sets) and len(set().union(*sets)) == sum(map(len, sets))
