"""Finds the keywords that llguidance rejects, and rewrites or drops them.

Subschemas are compiled in batches, and a batch that fails is bisected, so the search takes about linear time.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from puna.text.grammar import patterns
from puna.text.grammar.keywords import BOUNDS, LIMITS, MAPS
from puna.text.grammar.lark import Lark, fault
from puna.text.grammar.tree import Node, SchemaTree, Subschema

_LARGEST = 2**63 - 1024  # of the floats that llguidance can turn into a 64-bit integer
_MAX_ITEMS = 5000  # llguidance has rules for each item that is counted
_BATCH = 256
_COMBINING = ("$ref", "anyOf", "oneOf", "allOf")


def fault_in(tree: SchemaTree, node: Node) -> str:
    """Why llguidance rejects a subschema, if it does."""
    lark = Lark()
    cause = fault(lark.source(tree.rule(lark, node))).removeprefix("failed to compile JSON schema: ")
    return "the alternatives of oneOf may overlap, which anyOf would allow" if "one_of" in cause else cause


def is_intersection(node: dict[str, Any]) -> bool:
    """Whether llguidance has to combine schemas for it, or to compare them."""
    if "oneOf" in node or len(node.get("allOf", ())) > 1:
        return True
    return len(node.keys() - {"type"}) > 1 and not node.keys().isdisjoint(_COMBINING)


def repair_keywords(tree: SchemaTree, parts: Sequence[Subschema]) -> None:
    """Repair the keywords that are rejected in each subschema on its own, ignoring its children."""
    for part in _rejected(tree, [part for part in parts if part.keys() - {"type", *_COMBINING}], _shallow):
        kept: dict[str, Any] = {}
        # Where two keywords contradict each other, the later one is dropped.
        for keyword in sorted(part, key=lambda keyword: (keyword == "additionalProperties", keyword != "type")):
            if keyword in part and (cause := fault_in(tree, _shallow(kept | {keyword: part[keyword]}))):
                _repair(tree, part, keyword, kept, cause)
            if keyword in part:
                kept[keyword] = part[keyword]


def repair_combinations(tree: SchemaTree, parts: Sequence[Subschema]) -> None:
    """Repair the subschemas whose keywords are valid alone but not in combination. `parts` must list children first."""
    combining = [part for part in parts if is_intersection(part) or ("type" in part and part.keys() & _COMBINING)]
    for part in _rejected(tree, combining, lambda part: part):
        cause = fault_in(tree, part)
        if "oneOf" in part and "anyOf" not in part:
            tree.give_up(part.schema_path, "oneOf", cause)
            part["anyOf"] = part.pop("oneOf")
        # A reference or a union usually says more than its siblings, unless those list the properties.
        siblings = [keyword for keyword in part if keyword not in _COMBINING]
        combiners = [keyword for keyword in reversed(_COMBINING) if keyword in part]
        for keyword in combiners + siblings if "properties" in part else siblings + combiners:
            if keyword in part and (cause := fault_in(tree, part)):
                tree.drop(part, keyword, cause)


def _repair(tree: SchemaTree, part: Subschema, keyword: str, kept: dict[str, Any], cause: str) -> None:
    """`kept` are the keywords that are known to be valid together."""
    for value, is_enforced in _substitutes(keyword, part[keyword], tree.lenient):
        if not fault_in(tree, _shallow(kept | {keyword: value})):
            if not is_enforced:
                tree.give_up(part.schema_path, keyword, cause)
            part[keyword] = value
            return
    tree.drop(part, keyword, cause)


def _substitutes(keyword: str, value: Any, lenient: bool) -> Iterator[tuple[Any, bool]]:
    """Other values for a keyword, and whether each still allows only what is valid."""
    if keyword == "pattern":
        yield patterns.respelled(value), True
        yield patterns.without_assertions(patterns.respelled(value)), False
    elif keyword == "patternProperties":
        yield {patterns.respelled(pattern): member for pattern, member in value.items()}, True
    elif lenient:
        return  # a narrower limit would forbid values that a tool accepts
    elif keyword in BOUNDS:
        yield (min(value, _LARGEST) if "max" in keyword.lower() else max(value, -_LARGEST)), True
    elif keyword == "maxItems":
        yield min(value, _MAX_ITEMS), True


def _rejected(tree: SchemaTree, parts: Sequence[Subschema], form: Callable[[Subschema], Node]) -> Iterator[Subschema]:
    """Yield the rejected subschemas in order. The caller may repair each before the search goes on."""
    batches = [parts[start : start + _BATCH] for start in reversed(range(0, len(parts), _BATCH))]
    while batches:
        batch = batches.pop()
        forms = list(map(form, batch))
        if not fault_in(tree, {"type": "array", "prefixItems": forms, "items": False, "minItems": len(forms)}):
            continue
        if len(batch) == 1:
            yield batch[0]
        else:
            batches += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]


def _shallow(node: dict[str, Any]) -> dict[str, Any]:
    """A subschema on its own, with each child replaced by true or false."""
    shallow = {}
    for key, value in node.items():
        if key in LIMITS:
            shallow[key] = value
        elif key in MAPS:
            shallow[key] = {name: member is not False for name, member in value.items()}
        elif key not in _COMBINING:
            shallow[key] = [item is not False for item in value] if isinstance(value, list) else value is not False
    return shallow
