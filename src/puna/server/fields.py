"""Reads a request's JSON into a typed struct. This is where every API decides whether to go on or to refuse.

- Another spelling of something clear is taken: null for a field that is left out, 2048.0 or "2048" for 2048, and
  UTF-16 or a byte-order mark.
- An offer or a hint that a right answer need not use is passed over and named. That goes for any field that the struct
  lacks, so a client that is newer than puna keeps working.
- A demand that puna cannot meet is refused with its remedy, and so is content that would be lost.
"""

import json
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import inspect

from puna.errors import RequestError, UnsupportedError

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]

NEVER: tuple[object, ...] = ()
EMPTY: tuple[object, ...] = ("", [], {}, False)

_STATELESS = "puna stores no conversations, so send the whole conversation each time"
_TEXT_ONLY = "puna reads text and images, so send the text that it holds"
# For refused fields, where there is more to say than to leave them out.
_REMEDIES = {
    **dict.fromkeys(["previous_response_id", "conversation", "thread", "resumption"], _STATELESS),
    "background": "wait for the reply, or stream it",
    "prompt": "puna stores no prompts, so send its text as instructions",
    "file_id": "puna stores no files, so send the image inline, as a base64 data URL",
    "images": "put them in the message that they belong to",
    "template": "create a model with that template",
}
# The types of content that puna cannot read, in any API's lists.
_UNREADABLE = {
    **dict.fromkeys(["file", "input_file", "container_upload"], _TEXT_ONLY),
    **dict.fromkeys(["input_audio", "audio_url", "input_video", "video_url"], _TEXT_ONLY),
    "item_reference": f"{_STATELESS}, with store set to false",
    "compaction": "only its maker can read it, so begin a new conversation",
}


class Fields(msgspec.Struct, kw_only=True):
    # Demands that puna cannot meet, each with the values that ask for nothing.
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Hints, each with the values that ask for what puna does anyway. Other values are named as unused.
    hints: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Lists, each with the types of item that are taken out of it and named as unused.
    left_out: ClassVar[Mapping[str, Container[str]]] = {}

    def unheeded(self) -> list[str]:
        """The fields of the struct whose values are hints that puna has no use for."""
        return []


class Listing(Fields):
    """For a body that is a list, which its one field takes."""


@dataclass(frozen=True)
class AllBut:
    """For `left_out`, where new types keep appearing, as hosted tools do."""

    types: tuple[str, ...]

    def __contains__(self, name: object) -> bool:
        return name not in self.types


F = TypeVar("F", bound=Fields)
_described = cache(inspect.type_info)


def read(body: bytes | bytearray, kind: type[F]) -> tuple[F, list[str]]:
    """The request, and the names of what has no effect in it."""
    try:
        encoding = json.detect_encoding(body)
        text = (body if encoding == "utf-8" else body.decode(encoding)) or "{}"
        if issubclass(kind, Listing):
            given: dict[str, Any] = {kind.__struct_fields__[0]: msgspec.json.decode(text, type=list[Any])}
        else:
            given = msgspec.json.decode(text, type=dict[str, Any])
        unused = dict.fromkeys(_prune(given, _described(kind), ""))
        request = msgspec.convert(given, kind, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"invalid request: {str(error)[:300]}".replace("`$.", "`")) from error
    return request, list(unused | dict.fromkeys(_unused(given, request, "")))


def _prune(given: Any, kind: inspect.Type, path: str) -> Iterator[str]:
    """Take nulls and left-out items from every struct, but not from the caller's own JSON, such as a schema."""
    if isinstance(kind, inspect.UnionType):
        for alternative in kind.types:
            yield from _prune(given, alternative, path)
    elif isinstance(kind, inspect.ListType) and isinstance(given, list):
        for item in given:
            if isinstance(item, dict):
                _check_readable(item, kind.item_type, path)
                yield from _prune(item, kind.item_type, path)
    elif isinstance(kind, inspect.StructType) and isinstance(given, dict):
        yield from _prune_struct(given, kind, path)


def _prune_struct(given: dict[str, Any], kind: inspect.StructType, path: str) -> Iterator[str]:
    if kind.tag_field and given.get(kind.tag_field, kind.tag) != kind.tag:
        return
    for name in [name for name, value in given.items() if value is None]:
        del given[name]
    for name, types in getattr(kind.cls, "left_out", {}).items():
        if isinstance(items := given.get(name), list):
            yield from (f"{path}{name}.{_type_of(item)}" for item in items if _is_one_of(item, types))
            given[name] = [item for item in items if not _is_one_of(item, types)]
    for field in kind.fields:
        if isinstance(inner := given.get(field.encode_name), dict | list):
            yield from _prune(inner, field.type, f"{path}{field.encode_name}.")


def _type_of(item: object) -> str:
    name = item.get("type") if isinstance(item, dict) else None
    return name if isinstance(name, str) else ""


def _is_one_of(item: object, types: Container[str]) -> bool:
    return bool(name := _type_of(item)) and name in types


def _check_readable(item: dict[str, Any], kind: inspect.Type, path: str) -> None:
    if (name := _type_of(item)) in _UNREADABLE and isinstance(kind, inspect.StructType | inspect.UnionType):
        raise UnsupportedError(f"puna cannot read the {name} in {path.removesuffix('.')}; {_UNREADABLE[name]}")


def _unused(given: Any, parsed: object, path: str) -> Iterator[str]:
    if isinstance(parsed, list):
        for pair in zip(given, parsed):
            if isinstance(pair[1], Fields):
                yield from _unused(*pair, path)
    elif isinstance(parsed, Fields):
        yield from (path + name for name in parsed.unheeded())
        attributes = dict(zip(parsed.__struct_encode_fields__, parsed.__struct_fields__))
        for name, value in given.items():
            if name in attributes:
                yield from _unused(value, getattr(parsed, attributes[name]), f"{path}{name}.")
            elif name in parsed.refused:
                _check_demand(name, value, parsed.refused[name], path)
            elif name != parsed.__struct_config__.tag_field and value not in parsed.hints.get(name, NEVER):
                yield path + name


def _check_demand(name: str, value: object, neutral: tuple[object, ...], path: str) -> None:
    if value not in neutral:
        remedy = _REMEDIES.get(name, "leave it out")
        raise UnsupportedError(f"puna does not support the field {path}{name} with this value; {remedy}")
