"""Finds the subschemas that have no finite value, for which generation would never end."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

from puna.text.grammar.tree import Node, SchemaTree, Subschema

T = TypeVar("T", bound=Hashable)

_ENDLESS = "it must always hold another of itself, so it has no finite value"


def _endless(needs: Mapping[T, Iterable[Iterable[T]]]) -> set[T]:
    """The items that have no finite value, found in linear time.

    An item is finite if each of its groups has a finite member. Anything that is not a key of `needs` is finite.
    """
    waiting = defaultdict[T, list[tuple[T, int]]](list)
    unmet: dict[T, set[int]] = {item: set() for item in needs}
    for item, groups in needs.items():
        for number, group in enumerate(map(list, groups)):
            if group and all(member in needs for member in group):
                unmet[item].add(number)
                for member in group:
                    waiting[member].append((item, number))
    finite = [item for item, groups in unmet.items() if not groups]
    while finite:
        for item, number in waiting.pop(finite.pop(), ()):
            if unmet[item] == {number}:
                finite.append(item)
            unmet[item].discard(number)
    return {item for item, groups in unmet.items() if groups}


def end_recursion(tree: SchemaTree, parts: list[Subschema]) -> None:
    """Break every endless cycle, at its reference to a later subschema. `parts` must list children first."""
    order = {id(part): number for number, part in enumerate(parts)}
    references = [part for part in parts if "$ref" in part and order.get(id(tree.target(part)), -1) >= order[id(part)]]
    while references and (stuck := _endless({id(part): _needed_ids(tree, part) for part in parts})):
        closing = {id(part): part for part in references if id(part) in stuck and "$ref" in part}
        if not _make_optional(tree, [part for part in parts if id(part) in stuck], set(closing)):
            for part in closing.values():
                tree.drop(part, "$ref", _ENDLESS)


def _needed_ids(tree: SchemaTree, part: Subschema) -> list[list[int]]:
    return [list(map(id, group)) for _, group in _needs(tree, part)]


def _make_optional(tree: SchemaTree, stuck: list[Subschema], closing: set[int]) -> bool:
    """Stops requiring the members that close a cycle. False if there are none."""
    changed = False
    for part in stuck:
        for (keyword, name), group in _needs(tree, part):
            if keyword in ("required", "minItems") and id(group[0]) in closing:
                schema_path = f"{part.schema_path}/properties/{name}" if name and not tree.lenient else part.schema_path
                tree.give_up(schema_path, keyword, _ENDLESS)
                if keyword == "required":
                    part["required"] = [other for other in part["required"] if other != name]
                else:
                    part.pop("minItems", None)
                changed = True
    return changed


def _needs(tree: SchemaTree, part: dict[str, Any]) -> list[tuple[tuple[str, str], list[Node]]]:
    """The groups of subschemas of which a value must contain one, each with the keyword and key that require it."""
    needs: list[tuple[tuple[str, str], list[Node]]] = [(("allOf", ""), [each]) for each in part.get("allOf", ())]
    if "$ref" in part:
        needs.append((("$ref", ""), [tree.target(part)]))
    for keyword in ("anyOf", "oneOf"):
        needs.append(((keyword, ""), [each for each in part.get(keyword, ()) if each is not False]))
    others = part.get("additionalProperties", True)
    if part.get("type") == "object":
        members = part.get("properties", {})
        needs += [(("required", name), [members.get(name, others)]) for name in part.get("required", ())]
    if part.get("type") == "array" and (least := part.get("minItems")):
        items = [*part.get("prefixItems", ()), part.get("items", True)]
        needs += [(("minItems", ""), [item]) for item in items[:least]]
    return needs
