import json
import re
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from text import samples
from text.guides import accepts, allowed, babble, guidance_for

from puna.errors import RequestError, UnsupportedError
from puna.text.grammar.constraint import Constraint
from puna.text.guide import Guidance, Guides, ReasoningBudget
from puna.text.infill import infill_prompt

TOKENIZER = samples.build(samples.byte_level(["</s>", "<|x|>"], ["<think>", "</think>"], eos_token_id=256))
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}}}


class Box(pydantic.BaseModel):
    size: int = pydantic.Field(ge=1, le=9)
    inner: "Box | None" = None


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf", "bud"] = "leaf"


class Twig(pydantic.BaseModel):
    kind: Literal["twig"] = "twig"
    tip: Annotated["Leaf | Twig", pydantic.Field(discriminator="kind")]


def undeclared(required):
    def variant(kind):
        return {"type": "object", "properties": {"v": {"const": 1}, "kind": {"const": kind}}, "required": required}

    return {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": variant("a"), "b": variant("b")}}


def tagged(*tags):
    objects = [{"type": "object", "properties": {"kind": tag}} for tag in tags]
    return {"oneOf": objects, "discriminator": {"propertyName": "kind"}}


@pytest.mark.parametrize(
    "schema",
    [
        TREE,
        Twig.model_json_schema(),
        tagged({"const": 1}, {"enum": [2, "a"]}),
        undeclared(["kind"]),
        {"type": "string", "format": "path", "maxLength": 3},
        Box.model_json_schema(),
        {"type": "string", "pattern": r"^\w{2}\/\d{3}$"},
        {"enum": ["<|x|>", 1.5, None]},
        {
            "allOf": [
                {"properties": {"a": {"const": 1}}, "required": ["a"]},
                {"properties": {"b": {"const": 2}}, "required": ["b"]},
            ]
        },
        {"definitions": {"a/b": {"type": "boolean"}}, "type": "array", "items": {"$ref": "#/definitions/a~1b"}},
        {"type": "array", "items": {"type": "null"}, "uniqueItems": False, "x-guidance": {"item_separator": ";"}},
    ],
)
def test_whatever_a_schema_allows_is_valid(schema):
    guidance = guidance_for(TOKENIZER, schema=schema)
    texts = [text for seed in range(20) if (text := babble(TOKENIZER, guidance, seed, b'"]}'))]
    assert len(texts) > 10
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


def test_json_mode_is_an_object_with_fixed_spacing():
    guidance = guidance_for(TOKENIZER, schema="json")
    assert accepts(TOKENIZER, guidance, '{"a": [1, {"b": null}]}')
    assert not any(accepts(TOKENIZER, guidance, text) for text in ("[1]", '{"a":  1}', '{"a": 1} ', "{\n}"))


def test_a_class_is_parsed():
    constraint = Constraint(TOKENIZER, Box)
    assert constraint.parse('{"size": 2, "inner": {"size": 1}}') == Box(size=2, inner=Box(size=1))
    assert constraint.parse('{"size": 2') is None


def test_a_tagged_union_always_has_its_tag_and_no_other_keys():
    guidance = guidance_for(TOKENIZER, schema=Twig)
    assert accepts(TOKENIZER, guidance, '{"kind": "twig", "tip": {"kind": "bud"}}')
    for tip in ("{}", '{"kind": "bud", "more": 1}'):
        assert not accepts(TOKENIZER, guidance, f'{{"kind": "twig", "tip": {tip}}}')


def test_a_schema_that_is_not_strict_keeps_what_can_be_enforced():
    guidance = guidance_for(TOKENIZER, schema=set[int], strict=False)
    assert accepts(TOKENIZER, guidance, "[1, 1]") and not accepts(TOKENIZER, guidance, '["a"]')


def chain(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "#/properties/a: uniqueItems"),
        ({"items": {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^(?=a)"}]}}, "#/items/anyOf/1: regex"),
        ({"$ref": "#/$defs/x", "$defs": {"x": {"type": "string", "format": "colour"}}}, "#/$defs/x: Unknown format"),
        ({"not": {"type": "null"}, "x-guidance": {"lenient": True}}, "#: not is"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 1}]}, "oneOf may overlap"),
        (tagged({"const": 1}, {"enum": [1, 2]}), "oneOf may overlap"),
        (tagged({"const": 1}, {"type": "integer"}), "oneOf may overlap"),
        (undeclared(["v"]), "oneOf may overlap"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "other.json"}, "must point into the schema itself"),
        ({"$ref": "#/nowhere"}, "leads nowhere"),
        ({"properties": ["a"]}, "wrong type"),
        (chain(5000), "levels deep"),
        ("xml", "must be a JSON schema"),
    ],
    ids=range(14),
)
def test_what_cannot_be_enforced_is_refused_with_its_place(schema, said):
    with pytest.raises(RequestError, match=re.escape(said)):
        Constraint(TOKENIZER, schema)


KEYS = [f"k{number}" for number in range(50_000)]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"schema": {"properties": dict.fromkeys(KEYS, True)}}, "properties has more than 2000 parts"),
        ({"schema": {"required": KEYS}}, "more than 5000 different keys"),
        ({"schema": {"allOf": [{"required": KEYS[i::50]} for i in range(50)]}}, "at #/allOf/5: there are more than"),
        ({"schema": {"enum": [[dict.fromkeys(KEYS, 0)]]}}, "more than 5000 different keys"),
        ({"schema": {"oneOf": [{"const": key} for key in KEYS[:30_000]]}}, "oneOf has more than 5000 parts"),
        ({"schema": {"allOf": [{"pattern": key} for key in KEYS[:64]]}}, "more than 16 parts with patterns"),
        ({"schema": {"pattern": "a?" * 20_000}}, "more than 4096 groups"),
        ({"regex": "(a|)" * 20_000}, "more than 4096 groups"),
    ],
    ids=range(8),
)
def test_what_would_overflow_the_stack_or_take_minutes_is_refused(given, said):
    with pytest.raises(RequestError, match=said):
        Constraint(TOKENIZER, **given)


def test_a_schema_may_have_as_many_keys_as_the_limit():
    assert allowed(Guides(TOKENIZER).make(guidance_for(TOKENIZER, schema={"required": KEYS[:5000]}), 1)[0], TOKENIZER)


def test_regex():
    guidance = guidance_for(TOKENIZER, regex=r"^\d+/(a|é)\n$")
    assert all(re.fullmatch(r"\d+/(a|é)\n", babble(TOKENIZER, guidance, seed, b"/")) for seed in range(10))
    with pytest.raises(RequestError, match="unclosed group"):
        Constraint(TOKENIZER, regex="(a")


def test_forced_text_gets_no_leading_space_from_sentencepiece():
    tokenizer = samples.public("llama-spm")
    (guide,) = Guides(tokenizer).make(guidance_for(tokenizer, regex="hello world🦒[ab]"), 1)
    assert b"".join(map(tokenizer.piece, guide.forced)).decode() == "hello world🦒"
    assert len(guide.forced) == 6


def test_a_draft_gets_the_masks_of_one_token_at_a_time(monkeypatch):
    monkeypatch.setattr("puna.text.guide._PATIENCE", 30)
    ahead, plain = Guides(TOKENIZER).make(guidance_for(TOKENIZER, regex="[ab][cd][ef][gh]"), 2)
    draft = ahead.allowed(list(b"acex"))
    masks = np.zeros((4, 9), np.uint32)
    assert draft == list(b"ace") and ahead.write(masks, draft)
    assert allowed(ahead, TOKENIZER) == list(b"ab")
    for row, token in zip(masks, b"aceg"):
        assert np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist() == allowed(
            plain, TOKENIZER
        )
        plain.replay([token])


def thought(budget, wish):
    """What a model that wants to write some tokens does write."""
    (guide,) = Guides(TOKENIZER).make(Guidance(budget=budget), 1)
    written = []
    for token in [*TOKENIZER.tokenize(wish), None]:
        while guide.forced:
            written += allowed(guide, TOKENIZER)
            guide.advance(written[-1])
        if token is not None:
            written.append(token)
            guide.advance(token)
    return TOKENIZER.detokenize(written)


@pytest.mark.parametrize(
    ("tokens", "open_", "wish", "expected"),
    [
        (2, "<think>", "\n<think>abc", "\n<think>ab Enough.</think>c"),
        (2, "<think>", "<think>a🦙c", "<think>a🦙 Enough.</think>c"),
        (2, "<think>", "<think>a</think>bcd", "<think>a</think>bcd"),
        (0, "<think>", "<think>a", "<think> Enough.</think>a"),
        (0, "<think>", "a<think>b", "a<think>b"),
        (0, "", "a", " Enough.</think>a"),
        (1, "", "ab", "a Enough.</think>b"),
    ],
)
def test_the_reasoning_budget(tokens, open_, wish, expected):
    assert thought(ReasoningBudget(tokens, open_, "</think>", " Enough.</think>"), wish) == expected


def test_a_close_that_has_begun_is_only_completed():
    assert thought(ReasoningBudget(4, "", "[DONE]", " Enough.[DONE]"), "a[DO!") == "a[DONE]!"


def test_infill():
    tokenizer = samples.public("starcoder")
    expected = tokenizer.tokenize("<fim_prefix>def f(<fim_suffix>):<fim_middle>", parse_special=True)
    assert infill_prompt(tokenizer, "def f(", "):") == expected
    assert infill_prompt(tokenizer, "<fim_middle>", "").count(expected[-1]) == 1
    with pytest.raises(UnsupportedError, match="fill-in-the-middle"):
        infill_prompt(TOKENIZER, "a", "b")
