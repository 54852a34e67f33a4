"""JSON schemas from Python types, through pydantic. Importing this module imports pydantic, which is slow."""

import re
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from puna.errors import RequestError
from puna.text.grammar import formats

_KEY_PATTERNS = {
    "int": r"-?(0|[1-9]\d*)",
    "float": formats.decimal(),
    "decimal": formats.decimal(),
    "bool": "true|false",
}


class _Validatable(GenerateJsonSchema):
    """Adds what pydantic checks but leaves out of its schemas, so that an answer which fits also parses."""

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        number = super().decimal_schema(schema)["anyOf"][0]
        digits = schema.get("max_digits")
        places = schema.get("decimal_places")
        text = {"type": "string", "pattern": formats.anchored(formats.decimal(digits, places))}
        if number.keys() == {"type"}:
            finite = number | {"minimum": -1e18, "maximum": 1e18}  # which rules out an exponent
            return {"anyOf": [finite, text]} if digits is None and places is None else text
        # A pattern cannot hold a string to bounds.
        if places is not None:
            number.setdefault("multipleOf", float(f"1e-{places}"))
        if digits is not None:
            limit = 10 ** max(0, digits - (places or 0))
            number["exclusiveMaximum"] = min(limit, number.get("exclusiveMaximum", limit))
            number["exclusiveMinimum"] = max(-limit, number.get("exclusiveMinimum", -limit))
        return dict(number)

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().dict_schema(schema)
        if pattern := _KEY_PATTERNS.get(schema.get("keys_schema", {}).get("type")):
            described["propertyNames"] = {"pattern": formats.anchored(pattern)}
        return described

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        if schema.get("tz_constraint") == "naive":
            return {"type": "string", "pattern": formats.anchored(formats.LOCAL_DATE_TIME)}
        return super().datetime_schema(schema)

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        return _url(super().url_schema(schema), schema.get("allowed_schemes"))

    def multi_host_url_schema(self, schema: Any) -> JsonSchemaValue:
        return _url(super().multi_host_url_schema(schema), schema.get("allowed_schemes"))


def typed_schema(subject: Any, *, validatable: bool = False) -> tuple[Any, dict[str, Any]]:
    """pydantic's TypeAdapter for a type or for a function's arguments, and its JSON schema.

    A `validatable` one has more patterns, which suit a grammar but would only confuse a model that reads them.
    """
    try:
        adapter = pydantic.TypeAdapter(subject)
        return adapter, adapter.json_schema(schema_generator=_Validatable if validatable else GenerateJsonSchema)
    except (pydantic.PydanticUserError, NameError) as error:
        name = getattr(subject, "__name__", subject)
        raise RequestError(f"{name} has no JSON schema: {str(error).splitlines()[0]}") from error


def _url(described: JsonSchemaValue, schemes: list[str] | None) -> JsonSchemaValue:
    if schemes == ["file"]:
        return described | {"pattern": "^file:///"}
    pattern = formats.url(f"({'|'.join(map(re.escape, schemes))})") if schemes else formats.FORMATS["url"]
    return {key: value for key, value in described.items() if key != "format"} | {"pattern": formats.anchored(pattern)}
