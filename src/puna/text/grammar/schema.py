"""Checks a JSON schema, and prepares it for llguidance."""

import json
from typing import Any

from puna.errors import RequestError
from puna.text.grammar.isolation import isolated
from puna.text.grammar.lark import MAX_SOURCE, check_size
from puna.text.grammar.normalizer import Normalizer
from puna.text.grammar.recursion import end_recursion
from puna.text.grammar.repairs import fault_in, is_intersection, repair_combinations, repair_keywords
from puna.text.grammar.tasks import BudgetError
from puna.text.grammar.tree import SchemaTree, Subschema
from puna.text.grammar.unions import Unions


class Schema(SchemaTree):
    """A schema prepared for llguidance. `read_schema` builds it from JSON text, in a worker.

    With `outline`, only the names and types of the outermost properties are enforced, which is the last resort.
    """

    def __init__(self, text: str, what: str, lenient: bool, outline: bool) -> None:
        super().__init__(what, lenient)
        given = json.loads(text)
        cause = "it is too large" if outline else self._prepare(given)
        if cause:
            self._loosened.clear()
            self.give_up("#", "properties", cause)
            if self._prepare(_outline(given)):
                self.root = {"type": "object"}

    def _prepare(self, given: Any) -> str:
        """Returns what is still wrong with the whole, if anything."""
        self.definitions = {}
        normalizer = Normalizer(self, given)
        if len(json.dumps([self.root, self.definitions])) > 2 * MAX_SOURCE and self.lenient:
            return "it is too large"
        end_recursion(self, normalizer.parts)
        unions = Unions(self)
        for part in normalizer.parts:
            unions.drop_shared_type(part)
            if part.keys() - {"type"} == {"oneOf"} and part["oneOf"]:
                unions.tell_apart(part, normalizer.tags.get(id(part)))
        self._close_objects(normalizer.parts)
        # llguidance silently skips an optional subschema that nothing satisfies, so a lenient schema is always
        # searched.
        if self.lenient or fault_in(self, self.root):
            repair_keywords(self, normalizer.parts)
            repair_combinations(self, normalizer.parts)
        return fault_in(self, self.root)

    def _close_objects(self, parts: list[Subschema]) -> None:
        """Forbid additional properties, since a model that may invent keys seldom stops.

        This is safe except where schemas are intersected.
        """
        intersected = set(map(id, self.reachable(part for part in parts if is_intersection(part))))
        for part in parts:
            known = part.get("properties", {})
            is_described = known or part.get("patternProperties")
            is_listed = all(key in known for key in part.get("required", ()))
            is_plain = id(part) not in intersected and part.keys().isdisjoint({"minProperties", "enum", "const"})
            if is_described and is_listed and is_plain:
                part.setdefault("additionalProperties", False)


def read_schema(given: Any, what: str = "the schema", *, lenient: bool = False, outline: bool = False) -> Schema:
    try:
        text = json.dumps(given)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{what} cannot be used as JSON: {error}") from error
    if not lenient:
        check_size(text, what)
    try:
        return isolated(Schema, text, what, lenient, outline)
    except BudgetError:
        if outline or not lenient:
            raise
        return isolated(Schema, text, what, lenient, True)


def _outline(given: Any) -> dict[str, Any]:
    def type_alone(part: Any) -> dict[str, Any]:
        return {"type": part.get("type")} if isinstance(part, dict) else {}

    members = given.get("properties") if isinstance(given, dict) else None
    if not isinstance(members, dict):
        return type_alone(given)
    properties = {name: type_alone(member) for name, member in members.items()}
    return type_alone(given) | {"properties": properties, "required": given.get("required")}
