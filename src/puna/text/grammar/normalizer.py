"""Normalizes a caller's JSON schema into a `SchemaTree`, within the limits on depth and width."""

import json
from contextlib import suppress
from typing import Any

from puna.text.grammar import formats, patterns
from puna.text.grammar.keywords import LIMITS, LISTS, MAPS, SINGLES, TYPES, read_keywords
from puna.text.grammar.references import References
from puna.text.grammar.tree import MAX_DEPTH, Node, SchemaTree, Subschema
from puna.text.grammar.widths import Widths

_MAX_PATH = 1500  # levels that llguidance may recurse, on a path that passes each recursive definition once
_TOO_DEEP = f"it nests more than {MAX_DEPTH} levels deep, counting references"


class Normalizer:
    """`parts` are the result's subschemas, children first. `tags` are the discriminators of unions, by object id."""

    def __init__(self, tree: SchemaTree, given: Any) -> None:
        self._tree = tree
        self._references = References(given)
        self._widths = Widths()
        self._names: dict[str, str] = {}
        self._heights: dict[str, int] = {}  # of the definitions that are complete
        self._cycles: list[Subschema] = []  # references to a definition from within it
        self.parts: list[Subschema] = []
        self.tags: dict[int, str] = {}
        tree.root, height = self._copy(given, "#", 0)
        if height * (1 + len({node["$ref"] for node in self._cycles})) > _MAX_PATH:
            for node in self._cycles:
                tree.drop(node, "$ref", _TOO_DEEP)

    def _copy(self, given: Any, schema_path: str, depth: int) -> tuple[Node, int]:
        """The normalized copy of a subschema, and its height."""
        given = _as_schema(given)
        if isinstance(given, bool):
            return given, 1
        if not isinstance(given, dict) or depth >= MAX_DEPTH:
            cause = _TOO_DEEP if isinstance(given, dict) else "a schema must be an object, true or false"
            self._tree.give_up(schema_path, "", cause)
            return True, 1
        node = self._keywords(given, schema_path)
        height = self._copy_children(node, depth)
        if "$ref" in node:
            height = max(height, self._copy_target(node, depth))
        if "$ref" in node and self._tree.definitions.get(node["$ref"].rpartition("/")[2]) is False:
            return False, 1
        match given.get("discriminator"):
            case {"propertyName": str(tag)} | str(tag):
                self.tags[id(node)] = tag
        self.parts.append(node)
        return node, 1 + height

    def _keywords(self, given: dict[str, Any], schema_path: str) -> Subschema:
        keywords, faults = read_keywords(given)
        node = Subschema(keywords)
        node.schema_path = schema_path
        match node.get("allOf"):  # older drafts wrap a reference like this to give it siblings
            case [{"$ref": str(reference)} as only] if len(only) == 1 and "$ref" not in node:
                del node["allOf"]
                node["$ref"] = reference
        for keyword, cause in faults.items():
            self._tree.drop(node, keyword, cause)
        if "propertyNames" in node and not self._limit_keys(node):
            self._tree.drop(node, "propertyNames", "propertyNames is not supported in this form")
        for keyword, cause in self._widths.excesses(node).items():
            self._tree.drop(node, keyword, cause)
        return node

    def _copy_children(self, node: Subschema, depth: int) -> int:
        heights = [0]

        def child(part: Any, path: str) -> Node:
            copied, height = self._copy(part, f"{node.schema_path}/{path}", depth + 1)
            heights.append(height)
            return copied

        for key, value in node.items():
            if key in LISTS:
                node[key] = [child(part, f"{key}/{i}") for i, part in enumerate(value)]
            elif key in MAPS:
                node[key] = {name: child(part, f"{key}/{name}") for name, part in value.items()}
            elif key in SINGLES:
                node[key] = child(value, key)
        return max(heights)

    def _copy_target(self, node: Subschema, depth: int) -> int:
        """Point a reference at a normalized definition. Returns the definition's height."""
        try:
            schema_path, target = self._references.find(node["$ref"])
        except LookupError as error:
            self._tree.drop(node, "$ref", str(error))
            return 0
        identity = schema_path
        if len(node) > 1 and isinstance(target, dict):
            moved = _move_siblings(node, target, is_cycle=self._is_open(schema_path))
            target = target | moved
            identity += json.dumps(moved) if moved else ""
        is_cycle = self._is_open(identity)
        if identity not in self._names:
            name = self._names[identity] = f"d{len(self._names)}"
            self._tree.definitions[name], self._heights[name] = self._copy(target, schema_path, depth + 1)
        name = self._names[identity]
        node["$ref"] = f"#/$defs/{name}"
        if is_cycle:
            self._cycles.append(node)
        elif depth + self._heights[name] > MAX_DEPTH:
            self._tree.drop(node, "$ref", _TOO_DEEP)
            return 0
        return self._heights.get(name, 0)

    def _is_open(self, identity: str) -> bool:
        """Whether a definition is still being copied."""
        return identity in self._names and self._names[identity] not in self._heights

    def _limit_keys(self, node: Subschema) -> bool:
        """Express propertyNames with keywords that llguidance supports. Returns False if that is impossible."""
        keys = self._key_keywords(node.pop("propertyNames"))
        if not keys:
            return keys is not None
        value = node.get("additionalProperties", True)
        known = node.get("properties", {})
        patterned = node.get("patternProperties", {})
        if (names := self._key_names(keys)) is not None and not patterned:
            node["properties"] = {name: known.get(name, value) for name in names}
        elif not known and (pattern := _key_pattern(keys, list(patterned))):
            node["patternProperties"] = {pattern: next(iter(patterned.values()), value)}
        else:
            return False
        node["additionalProperties"] = False
        return True

    def _key_keywords(self, given: Any) -> dict[str, Any] | None:
        """The keywords of a propertyNames schema, other than its type. None if some cannot be enforced."""
        if isinstance(given, dict) and given.keys() & {*LIMITS, "$ref"} <= {"$ref", "type"} and "$ref" in given:
            with suppress(LookupError):
                given = self._references.find(str(given["$ref"]))[1]
        if not isinstance(given, dict):
            return {} if given is True else None
        keywords, faults = read_keywords(given)
        keywords.pop("type", None)
        return None if faults else keywords

    def _key_names(self, keys: dict[str, Any], depth: int = 0) -> list[str] | None:
        """All the keys that are allowed, if they are listed. pydantic lists integers too, and reads them from text."""
        if keys.keys() in ({"enum"}, {"const"}):
            values = keys["enum"] if "enum" in keys else [keys["const"]]
            return [value if isinstance(value, str) else json.dumps(value) for value in values]
        if keys.keys() != {"anyOf"} or depth:
            return None
        lists = [self._key_names(self._key_keywords(part) or {}, 1) for part in keys["anyOf"]]
        return None if None in lists else [name for names in lists for name in names or ()]


def _as_schema(given: Any) -> Any:
    """Expand the short forms that people and generators write for a whole subschema."""
    if given is None or given == []:
        return True
    if isinstance(given, str) and given in TYPES:
        return {"type": given}
    if isinstance(given, dict) and (given.get("not") is True or given.get("not") == {}):  # zod's never and undefined
        return False
    return given


def _move_siblings(node: Subschema, target: dict[str, Any], is_cycle: bool) -> dict[str, Any]:
    """llguidance cannot intersect a definition with anything from within it.

    This therefore removes the siblings of a reference that only repeat its target. In a cycle it also removes those
    that a copy of the target can hold, and returns them.
    """
    own = read_keywords(target)[0]
    moved = {}
    for key in [key for key in node if key in LIMITS]:
        if key in own and own[key] == node[key]:
            del node[key]
        elif is_cycle and key == "required":
            moved[key] = list(dict.fromkeys(own.get(key, []) + node.pop(key)))
        elif is_cycle and key not in own:
            moved[key] = node.pop(key)
    return moved


def _key_pattern(keys: dict[str, Any], others: list[str]) -> str | None:
    """One pattern for all that is asked of a key, if there is one."""
    found = {*others, *([keys["pattern"]] if "pattern" in keys else [])}
    if "format" in keys and "pattern" not in keys:
        found.add(formats.anchored(formats.FORMATS[keys["format"]]))
    elif keys.get("format") == "email":
        found = {*others, formats.anchored(formats.FORMATS["email"])}
    if len(found) > 1 or not keys.keys() <= {"pattern", "format", "minLength", "maxLength"}:
        return None
    return patterns.with_length(next(iter(found), None), keys.get("minLength", 0), keys.get("maxLength"))
