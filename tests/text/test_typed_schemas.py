"""Whatever the grammar of a Python type allows, pydantic must read, and jsonschema must find valid."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from text.guides import accepts, babble, guidance_for
from text.test_constraints import TOKENIZER

from puna.errors import RequestError
from puna.text.grammar import formats

CHECKER = jsonschema.Draft202012Validator.FORMAT_CHECKER


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Node(pydantic.BaseModel):
    parent: "Node"


def limited(kind, **limits):
    return Annotated[kind, pydantic.Field(**limits)]


# These say all in their schemas, so that clients can also send them over HTTP.
DESCRIBED = [
    (pydantic.UUID1, str(uuid.uuid1(node=1))),
    (pydantic.UUID3, str(uuid.uuid3(uuid.NAMESPACE_DNS, "a"))),
    (pydantic.UUID4, str(uuid.uuid4())),
    (pydantic.UUID5, str(uuid.uuid5(uuid.NAMESPACE_DNS, "a"))),
    (pydantic.UUID7, "01890a5d-ac96-774b-bcce-b302099a8057"),
    (dict[Colour, bool], {"blue": True}),
    (dict[Literal["a"], bool], {"a": True}),
    (dict[Literal["a", "b"], bool], {"a": True, "b": False}),
    (dict[uuid.UUID, bool], {str(uuid.uuid4()): True}),
    (dict[datetime.date, bool], {"2000-02-29": True}),
    (dict[limited(str, min_length=2, max_length=3), bool], {"ab": True}),
    (dict[limited(str, pattern="^a"), bool], {"ab": True}),
    (dict[limited(str, pattern="^[a-c]+$", max_length=3), bool], {"ab": True}),
    (datetime.date, "2024-02-29"),
    (datetime.datetime, "2024-12-31T23:59:59.5+01:00"),
    (datetime.time, "10:00:00Z"),
    (datetime.timedelta, "P1DT2H30M"),
    (ipaddress.IPv4Address, "10.0.0.1"),
    (ipaddress.IPv6Address, "2001:db8::1"),
    (ipaddress.IPv4Network, "172.16.0.0/12"),
    (ipaddress.IPv6Network, "2001:db8::/48"),
    (pydantic.IPvAnyAddress, "::1"),
    (pydantic.IPvAnyInterface, "10.0.0.1/8"),
    (pydantic.IPvAnyNetwork, "0.0.0.0/0"),
    (pydantic.Base64Bytes, "YWJjZA=="),
    (fractions.Fraction, "1/3"),
    (limited(int, ge=-(2**63), le=2**63 - 1), -(2**62)),
]
AS_CLASSES = [
    (dict[Level, bool], {"2": True}),
    (dict[int, bool], {"-7": True}),
    (decimal.Decimal, "1.50"),
    (limited(decimal.Decimal, max_digits=4, decimal_places=2), "12.34"),
    (limited(decimal.Decimal, max_digits=3), "1.23"),
    (limited(decimal.Decimal, ge=0, max_digits=4, decimal_places=2), 12.34),
    (pydantic.NaiveDatetime, "2024-01-01T00:00:00"),
    (pydantic.HttpUrl, "https://example.com:8080/a?b=c#d"),
    (pydantic.AnyUrl, "ftp://example.com/a"),
    (pydantic.PostgresDsn, "postgresql://user:word@localhost/data"),
]


def answers(schema, example):
    guidance = guidance_for(TOKENIZER, schema=schema)
    assert accepts(TOKENIZER, guidance, json.dumps(example))
    texts = [text for seed in range(8) if (text := babble(TOKENIZER, guidance, seed, b'"}', limit=200))]
    assert len(texts) > 3
    return texts


@pytest.mark.parametrize(("kind", "example"), DESCRIBED, ids=range(len(DESCRIBED)))
def test_the_schema_of_a_type(kind, example):
    adapter = pydantic.TypeAdapter(kind)
    for text in answers(adapter.json_schema(), example):
        jsonschema.validate(json.loads(text), adapter.json_schema(), format_checker=CHECKER)
        adapter.validate_json(text)


@pytest.mark.parametrize(("kind", "example"), AS_CLASSES, ids=range(len(AS_CLASSES)))
def test_a_type_whose_schema_leaves_out_checks(kind, example):
    for text in answers(list[kind], [example]):
        pydantic.TypeAdapter(list[kind]).validate_json(text)


@pytest.mark.parametrize(
    "rest", [r"\d*\.?\d*$", r"\d*\.?\d{0,2}0*$", r"(?:\d{0,2}|(?=[\d.]{1,5}0*$)\d{0,2}\.\d{0,2}0*$)"]
)
def test_decimals_as_older_pydantic_describes_them(rest):
    schema = {"type": "string", "pattern": "^(?!^[-+.]*$)[+-]?0*" + rest}
    for text in answers(schema, "12.34"):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("name", sorted(formats.FORMATS))
def test_every_format_can_be_written(name):
    schema = {"type": "string", "format": name}
    guidance = guidance_for(TOKENIZER, schema=schema)
    text = next(filter(None, (babble(TOKENIZER, guidance, seed, b'"@:.') for seed in range(9))))
    jsonschema.validate(json.loads(text), schema, format_checker=CHECKER)


def test_a_class_with_no_finite_value_is_refused_with_the_place():
    with pytest.raises(RequestError, match=r"at #/\$defs/Node/properties/parent: .* no finite value"):
        guidance_for(TOKENIZER, schema=Node)
