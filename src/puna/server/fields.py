"""Reading a request's JSON into a typed struct, so that no field is dropped in silence.

A field of the struct is honoured, and one in its table `refused` is refused unless it asks for nothing. The names of
the rest are reported.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import inspect

from puna.errors import RequestError, UnsupportedError

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]

NEVER: tuple[object, ...] = ()
EMPTY: tuple[object, ...] = ("", [], {}, False)


class Fields(msgspec.Struct, kw_only=True):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {}  # for each field, the values that ask for nothing

    def unheeded(self) -> list[str]:
        """The fields of the struct whose values are hints that puna has no use for."""
        return []


class Listing(Fields):
    """For a body that is a list, which its one field takes."""


F = TypeVar("F", bound=Fields)
_described = cache(inspect.type_info)


def read(body: bytes, kind: type[F]) -> tuple[F, list[str]]:
    """The request, and the names of the fields that have no effect. Null is the same as leaving a field out."""
    try:
        text = body.removeprefix(b"\xef\xbb\xbf") or b"{}"
        if issubclass(kind, Listing):
            given: dict[str, Any] = {kind.__struct_fields__[0]: msgspec.json.decode(text, type=list[Any])}
        else:
            given = msgspec.json.decode(text, type=dict[str, Any])
        _drop_nulls(given, _described(kind))
        request = msgspec.convert(given, kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"invalid request: {str(error)[:300]}".replace("`$.", "`")) from error
    return request, list(dict.fromkeys(_unused(given, request, "")))


def _drop_nulls(given: Any, kind: inspect.Type) -> None:
    """From every struct, but not from the caller's own JSON, such as a schema or a call's arguments."""
    if isinstance(kind, inspect.UnionType):
        for alternative in kind.types:
            _drop_nulls(given, alternative)
    elif isinstance(kind, inspect.ListType) and isinstance(given, list):
        for item in given:
            if isinstance(item, dict):
                _drop_nulls(item, kind.item_type)
    elif isinstance(kind, inspect.StructType) and isinstance(given, dict):
        if kind.tag_field and given.get(kind.tag_field, kind.tag) != kind.tag:
            return
        for name in [name for name, value in given.items() if value is None]:
            del given[name]
        for field in kind.fields:
            if isinstance(inner := given.get(field.encode_name), dict | list):
                _drop_nulls(inner, field.type)


def _unused(given: Any, parsed: object, path: str) -> Iterator[str]:
    if isinstance(parsed, list):
        for pair in zip(given, parsed):
            if isinstance(pair[1], Fields):
                yield from _unused(*pair, path)
    elif isinstance(parsed, Fields):
        yield from (path + name for name in parsed.unheeded())
        attributes = dict(zip(parsed.__struct_encode_fields__, parsed.__struct_fields__))
        for name, value in given.items():
            if name == parsed.__struct_config__.tag_field:
                continue
            if name in attributes:
                yield from _unused(value, getattr(parsed, attributes[name]), f"{path}{name}.")
            elif name not in parsed.refused:
                yield path + name
            elif value not in parsed.refused[name]:
                raise UnsupportedError(f"puna does not support the field {path}{name} with this value; leave it out")
