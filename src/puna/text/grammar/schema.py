"""Checks a JSON schema, and prepares it for llguidance."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

from puna.errors import RequestError
from puna.text.grammar.lark import Lark, check_size, fault
from puna.text.grammar.widths import Widths

Node = dict[str, Any] | bool

# llguidance recurses without limit, and overflows its stack. A path can pass each recursive definition once.
MAX_DEPTH = 100
_MAX_PATH = 1500
_MAX_TAGS = 16  # the properties that are tried as the tag of a union

_ONE = ("items", "additionalItems", "additionalProperties")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_MAPS = ("properties", "patternProperties")
_LIMITS = (
    *("type", "enum", "const", "required", "minProperties", "maxProperties", "minItems", "maxItems", "pattern"),
    *("format", "minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
# Keywords that no grammar here enforces, with the values that ask for nothing. Any other keyword is an annotation.
_UNENFORCED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("if", "contains", "$dynamicRef", "$recursiveRef"), ()),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), (True, {})),
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
    "not": (False,),
}

# Formats that every string has, which OpenAPI and pydantic use to say what it is for.
_LABELS = ("binary", "password", "path")

# llguidance lets an address run on for ever, and small models do. SMTP allows 64 characters before the @.
_SHORT_EMAIL = "^[^@]{1,64}@[^@]{1,64}$"

# Fixed spacing cannot run away, and lets the grammar write the keys and punctuation itself.
FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class _Part(dict[str, Any]):
    """Knows its place in the schema that was given, and so do its changed copies."""

    place = "#"

    def __or__(self, changes: Any) -> Any:
        copy = _Part(self, **changes)
        copy.place = self.place
        return copy


class Schema:
    """A copy with only the keywords that constrain, in which every reference leads to one of `definitions`.

    `lenient` leaves out what cannot be enforced, which is otherwise refused.
    """

    def __init__(self, given: Any, what: str = "the schema", *, lenient: bool = False) -> None:
        self._given, self._what, self.lenient = given, what, lenient
        try:
            check_size(json.dumps(given, allow_nan=False), what)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"{what} cannot be used as JSON: {error}") from error
        self.definitions: dict[str, Node] = {}
        self._names: dict[str, str] = {}
        self._heights: dict[str, int] = {}
        self._recursive: set[str] = set()
        self._objects: list[dict[str, Any]] = []
        self._intersections: list[Node] = []
        self._unions: list[tuple[dict[str, Any], Any]] = []  # each plain oneOf, and its discriminator
        self._tags: dict[int, dict[str, set[str | int]]] = {}
        self._widths = Widths()
        self.root, height = self._copy(given, "#", 0)
        if height > MAX_DEPTH or height * (1 + len(self._recursive)) > _MAX_PATH:
            raise self._too_deep("#")
        for union, discriminator in self._unions:
            self._tell_apart(union, discriminator)
        self._close_objects()
        if self._fault(self.root):
            raise self.refusal(*self._culprit(self.root, set()))

    def rule(self, lark: Lark, node: Node, spacing: dict[str, Any] = FIXED_SPACING) -> str:
        """A rule for one of its parts, written as JSON."""
        whole: dict[str, Any] = {"allOf": [node]} if isinstance(node, bool) else dict(node)
        if '"$ref"' in json.dumps(node):
            whole["$defs"] = self.definitions
        whole["x-guidance"] = spacing | {"lenient": self.lenient}
        return lark.rule(f"%json {json.dumps(whole, ensure_ascii=False)}")

    def resolved(self, node: Node) -> Node:
        """What a plain reference leads to."""
        for _ in range(MAX_DEPTH):
            if isinstance(node, dict) and node.keys() == {"$ref"}:
                node = self._target(node)
        return node

    def refusal(self, node: Node, cause: str) -> RequestError:
        return self._refusal(getattr(node, "place", "#"), cause)

    def _refusal(self, place: str, cause: str) -> RequestError:
        return RequestError(f"{self._what} cannot be enforced at {place[-300:]}: {cause}; change or remove that part")

    def _too_deep(self, place: str) -> RequestError:
        return self._refusal(place, f"it nests more than {MAX_DEPTH} levels deep, counting references")

    def _copy(self, given: Any, place: str, depth: int) -> tuple[Node, int]:
        """The copy of a part, and the levels in it."""
        if isinstance(given, bool):
            return given, 1
        if not isinstance(given, dict):
            raise self._refusal(place, "a schema must be an object, true or false")
        if depth > MAX_DEPTH:
            raise self._too_deep(place)
        if excess := self._widths.excess(given):
            raise self._refusal(place, excess)
        node, heights = _Part(), [0]
        node.place = place

        def inner(part: Any, path: str) -> Node:
            copied, height = self._copy(part, f"{place}/{path}", depth + 1)
            heights.append(height)
            return copied

        for key, value in given.items():
            if key in _LISTS and isinstance(value, list):
                node[key] = [inner(part, f"{key}/{i}") for i, part in enumerate(value)]
            elif key in _MAPS and isinstance(value, dict):
                node[key] = {name: inner(part, f"{key}/{name}") for name, part in value.items()}
            elif key in _ONE:
                node[key] = inner(value, key)
            elif key == "$ref":
                name = self._define(value, place, depth)
                node[key] = f"#/$defs/{name}"
                heights.append(self._heights.get(name, 0))
            elif key in _LIMITS:
                node[key] = value
            elif key in (*_LISTS, *_MAPS):
                raise self._refusal(place, f"{key} has the wrong type")
            elif key in _UNENFORCED and value not in _UNENFORCED[key] and not self.lenient:
                raise self._refusal(place, f"{key} is not supported")
        if node.get("properties"):
            self._objects.append(node)
        combines = len(node.keys() - {"type"}) > 1 and not node.keys().isdisjoint({"anyOf", "allOf", "$ref"})
        if node.keys() - {"type"} == {"oneOf"} and node["oneOf"]:
            self._unions.append((node, given.get("discriminator")))
        elif combines or "oneOf" in node or len(node.get("allOf", ())) > 1:
            self._intersections.append(node)
        if node.get("format") in _LABELS:
            del node["format"]
        if node.get("format") == "email":
            node.setdefault("pattern", _SHORT_EMAIL)
        return node, 1 + max(heights)

    def _tell_apart(self, union: dict[str, Any], discriminator: Any) -> None:
        """Objects that differ in a tag cannot overlap, which llguidance does not see through references."""
        objects: list[Any] = [self.resolved(part) for part in union["oneOf"]]
        for part in objects:
            if id(part) not in self._tags:
                self._tags[id(part)] = _tags(part)
        tags = [self._tags[id(part)] for part in objects]
        declared = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        for name in [declared] if isinstance(declared, str) else islice(tags[0], _MAX_TAGS):
            values = [each.get(name, set()) for each in tags]
            if not all(values) or len(set().union(*values)) < sum(map(len, values)):
                continue
            lacking = [part for part in objects if name not in part.get("required", [])]
            if name == declared or not lacking:
                for part in lacking:  # the reader needs a declared tag, even where it has a default
                    part["required"] = [*part.get("required", []), name]
                union["anyOf"] = union.pop("oneOf")
                return
        self._intersections.append(union)

    def _define(self, reference: Any, place: str, depth: int) -> str:
        if isinstance(reference, str) and reference.startswith("/$defs/"):  # as LiteLLM writes them for Anthropic
            reference = f"#{reference}"
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            raise self._refusal(place, "a $ref must point into the schema itself, as in #/$defs/name")
        if reference not in self._names:
            name = self._names[reference] = f"d{len(self._names)}"
            self.definitions[name], self._heights[name] = self._copy(self._find(reference, place), reference, depth + 1)
        elif self._names[reference] not in self._heights:
            self._recursive.add(reference)
        return self._names[reference]

    def _find(self, reference: str, place: str) -> Any:
        found = self._given
        try:
            for step in unquote(reference).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError) as error:
            raise self._refusal(place, f"{reference[:100]} leads nowhere") from error
        return found

    def _close_objects(self) -> None:
        """A model that may invent keys seldom stops. Forbidding them is safe except where schemas are intersected."""
        intersected, pending = set(), list(self._intersections)
        while pending:
            if id(part := pending.pop()) not in intersected:
                intersected.add(id(part))
                pending += self._parts(part)
        for node in (node for node in self._objects if id(node) not in intersected):
            required = node.get("required", [])
            listed = isinstance(required, list) and all(str(key) in node["properties"] for key in required)
            if listed and node.keys().isdisjoint({"patternProperties", "minProperties", "enum", "const"}):
                node.setdefault("additionalProperties", False)

    def _target(self, node: dict[str, Any]) -> Node:
        return self.definitions[node["$ref"].rpartition("/")[2]]

    def _fault(self, node: Node) -> str:
        lark = Lark()
        return fault(lark.source(self.rule(lark, node)))

    def _culprit(self, node: Node, seen: set[int]) -> tuple[Node, str]:
        """The innermost part that fails as `node` does."""
        seen.add(id(node))
        for part in self._parts(node):
            if isinstance(part, dict) and id(part) not in seen and self._fault(part):
                return self._culprit(part, seen)
        cause = self._fault(node).removeprefix("failed to compile JSON schema: ")
        return node, "the alternatives of oneOf may overlap, which anyOf would allow" if "one_of" in cause else cause

    def _parts(self, node: Node) -> Iterator[Node]:
        for key, value in node.items() if isinstance(node, dict) else ():
            if key == "$ref":
                yield self._target({key: value})
            elif key not in _LIMITS:
                yield from value.values() if key in _MAPS else value if isinstance(value, list) else [value]


def _tags(part: Node) -> dict[str, set[str | int]]:
    """The properties of an object whose values are listed, with those values."""
    if isinstance(part, bool) or part.get("type") != "object" or not isinstance(part.get("required", []), list):
        return {}
    found = {}
    for name, member in part.get("properties", {}).items():
        match member:
            case {"const": str() | int() as value}:
                found[name] = {value}
            case {"enum": list(values)} if set(map(type, values)) <= {str, int}:
                found[name] = set(values)
    return found
