"""A tool that is not strict never fails a request, and loses only the keywords that cannot be enforced."""

import copy
import json
import random

import jsonschema
import pytest
from chat.test_format import NOTATIONS, exchange_for
from chat.test_replies import load, read
from text.guides import accepts, babble

from puna.errors import RequestError

NODE = {"$ref": "#/$defs/node"}


def taking(value, **more):
    return {"type": "object", "properties": {"v": value, "n": {"enum": [1, 2]}}, "required": ["v"], **more}


def linked(link, **more):
    return taking(NODE, **{"$defs": {"node": {"type": "object", "properties": {"next": link}, **more}}})


def chain(length):
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return taking({"$ref": "#/$defs/d0"}, **{"$defs": links | {f"d{length}": {"type": "null"}}})


def text(**keywords):
    return taking({"type": "string", **keywords})


# The parameters, a value that must be allowed, one that must not, and what is loosened.
CASES = {
    "look-ahead": (text(pattern=r"^(?!-)[a-z-]+$"), "a-b", "A", ["properties.v.pattern"]),
    "word boundary": (text(pattern=r"^\b\d+\b$", maxLength=2), "12", "123", ["properties.v.pattern"]),
    "back-reference": (text(pattern=r"^(a|b)-\1$"), "a-a", "c-c", ["properties.v.pattern"]),
    "broken pattern": (text(pattern="(", maxLength=1), "a", "ab", ["properties.v.pattern"]),
    "JavaScript's pattern": (text(pattern=r"^{[^]}[[\<]$"), "{x}<", "{x}a", []),
    "int64": (taking({"type": "integer", "minimum": -(2**63), "maximum": 9}), -(2**63), 10, ["properties.v.minimum"]),
    "double": (taking({"type": "number", "minimum": 0, "maximum": 1.79e308}), 1.5, -1, ["properties.v.maximum"]),
    "infinity": (taking({"type": "number", "maximum": float("inf"), "default": float("nan")}), 1, "a", []),
    "nulls": (taking({"type": "string", "enum": None, "format": None}, required=None, anyOf=None), "a", 1, []),
    "whole floats": (text(maxLength=2.0, minLength="1"), "ab", "abc", []),
    "no limit": (taking({"type": "array", "maxItems": 2**53, "items": "string"}), ["a"], [1], []),
    "unknown format": (text(format="phone", maxLength=1), "a", "ab", ["properties.v.format"]),
    "format with its pattern": (text(format="cuid", pattern="^c"), "ca", "a", []),
    "format of a number": (taking({"type": "integer", "format": "uint32"}), 1, "1", []),
    "other names of types": (taking({"type": ["INT", "bool"]}, type="OBJECT"), True, "a", []),
    "unknown type": (taking({"type": "file", "enum": ["a"]}), "a", "b", ["properties.v.type"]),
    "draft 3": (taking({"type": "object", "properties": {"a": {"required": True}}}), {"a": 1}, {}, []),
    "draft 4 bound": (taking({"type": "integer", "minimum": 1, "exclusiveMinimum": True}), 2, 1, []),
    "draft 4 tuple": (taking({"items": [{"const": 1}], "additionalItems": False}), [1], [1, 1], []),
    "zod's optional": (taking({"anyOf": [{"not": {}}, {"type": "null"}]}), None, 1, []),
    "set": (taking({"type": "array", "uniqueItems": True}), [1, 1], 1, ["properties.v.uniqueItems"]),
    "external": (taking({"$ref": "other.json", "type": "null"}), None, 1, ["properties.v.$ref"]),
    "dangling": (taking(NODE | {"type": "null"}), None, 1, ["properties.v.$ref"]),
    "anchor": (taking({"$ref": "#a"}, definitions={"x": {"$anchor": "a", "const": 1}}), 1, 2, []),
    "repeated type": (linked(NODE | {"type": "object"}), {"next": {}}, {"next": 1}, []),
    "sibling": (linked(NODE | {"maxProperties": 0}), {"next": {}}, {"next": 1}, ["$defs.node.maxProperties"]),
    "endless": (linked(NODE, required=["next"]), {"next": {}}, {"next": 1}, ["$defs.node.required"]),
    "only itself": (taking(NODE, **{"$defs": {"node": NODE}}), 1, None, ["$defs.node.$ref"]),
    "no number": (taking({"type": "integer", "minimum": 3, "maximum": 1}), 3, 2, ["properties.v.maximum"]),
    "no value": (taking({"type": "string", "enum": []}), "a", 1, ["properties.v.enum"]),
    "no type": (taking({"allOf": [{"type": "string"}, {"type": "null"}]}), "a", None, ["properties.v.allOf"]),
    "overlap": (taking({"oneOf": [{"type": "integer"}, {"type": "number"}]}), 1, "a", ["properties.v.oneOf"]),
    "no overlap": (taking({"oneOf": [{"const": 1}, {"const": 2}]}), 1, 3, []),
    "condition": (taking({"type": "null"}, **{"if": {}, "then": {}}), None, 1, ["if"]),
    "no schema": (taking(7), "a", None, ["properties.v"]),
    "wide": (taking({"properties": {f"k{i}": {} for i in range(2001)}}), {"a": 1}, None, ["properties.v.properties"]),
    "deep": (chain(300), [[]], [1], ["$defs.d49"]),
    "not an object": (taking({"type": "null"}, type="array"), None, 1, ["type"]),
    "as text": (json.dumps(taking({"type": "null"})), None, 1, []),
}


def offered(notation, parameters, **more):
    tools = [{"name": "f", "parameters": parameters, **more}]
    return exchange_for(notation, tools=tools, tool_choice="f", parallel_tool_calls=False, reasoning=False)


@pytest.mark.parametrize("case", CASES)
def test_only_what_cannot_be_enforced_is_loosened(case):
    parameters, allowed, forbidden, loosened = CASES[case]
    exchange = offered("chatml", parameters)

    def may_call(**arguments):
        call = json.dumps({"name": "f", "arguments": arguments})
        return accepts(load("chatml")[1], exchange.guidance, f"<tool_call>\n{call}\n</tool_call>")

    assert exchange.unused == tuple(f"tools.f.{place}" for place in loosened)
    assert may_call(v=allowed, n=1) and not may_call(v=allowed, n=3)
    assert forbidden is None or not may_call(v=forbidden, n=1)


@pytest.mark.parametrize("case", CASES)
def test_a_strict_tool_is_enforced_or_refused(case):
    parameters, _, _, loosened = CASES[case]
    if not loosened or case in ("int64", "double"):  # those bounds are narrowed
        assert not offered("chatml", parameters, strict=True).unused
    else:
        with pytest.raises(RequestError, match="the tool f"):
            offered("chatml", parameters, strict=True)


@pytest.mark.parametrize("notation", NOTATIONS)
def test_every_notation_takes_them_all(notation):
    for parameters, *_ in [*CASES.values(), *([other] for other in (True, False, [], "none", 3, ["a"], {}))]:
        exchange = offered(notation, parameters)
        if reply := babble(load(notation)[1], exchange.guidance, 0, b"\"'<>/)]}", limit=150):
            assert read(exchange, [reply])[2], (parameters, reply)


def test_a_notation_keeps_the_properties_beside_what_it_cannot_follow():
    parameters = taking({"type": "boolean"}, anyOf=[{"required": ["n"]}, {"required": ["v"]}])
    exchange = offered("Qwen3-Coder", parameters)
    assert exchange.unused == ("tools.f.anyOf",)
    for reply in filter(None, (babble(load("Qwen3-Coder")[1], exchange.guidance, seed) for seed in range(5))):
        jsonschema.validate(read(exchange, [reply])[2][0][1], parameters)


def mutated(generator):
    """One of the cases, with parts of others and stray values put under keywords at random."""
    small = [case[0] for name, case in CASES.items() if name not in ("wide", "deep", "as text")]
    parameters = copy.deepcopy(generator.choice(small))
    places = [parameters, parameters["properties"], *parameters["properties"].values()]
    places += parameters.get("$defs", {}).values()
    for _ in range(generator.randint(1, 5)):
        other = copy.deepcopy(generator.choice(small)["properties"]["v"])
        values = [other, [other], [other, NODE], {"a": other}, {"$ref": "#"}, None, True, False, -1, 2, "a", ["a"], {}]
        place = generator.choice([place for place in places if isinstance(place, dict)])
        place[generator.choice(KEYWORDS)] = copy.deepcopy(generator.choice(values))
    return parameters


KEYWORDS = [
    *("type", "enum", "const", "required", "properties", "patternProperties", "additionalProperties", "propertyNames"),
    *("items", "prefixItems", "anyOf", "oneOf", "allOf", "not", "$ref", "pattern", "format", "minimum", "multipleOf"),
    *("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties", "discriminator"),
]


@pytest.mark.parametrize("notation", ["chatml", "Qwen3-Coder", "google-gemma-4-31B-it"])
def test_no_mutation_fails_a_request(notation):
    for seed in range(60):
        exchange = offered(notation, mutated(random.Random(seed)))
        assert babble(load(notation)[1], exchange.guidance, seed, b"\"'<>/)]}", limit=40) != ""
