"""A flag for each field of a struct."""

import json
from collections.abc import Callable
from typing import Any

import click
from msgspec import NODEFAULT, inspect

from puna.cli.descriptions import DESCRIPTIONS


def struct_flags(struct: type) -> list[click.Option]:
    described = inspect.type_info(struct)
    assert isinstance(described, inspect.StructType)
    return [_flag(field) for field in described.fields]


def _flag(field: inspect.Field) -> click.Option:
    name = field.name.replace("_", "-")
    kind = _unwrapped(field.type)
    default = field.default if field.default_factory is NODEFAULT else field.default_factory()
    names = [f"--{name}"]
    keywords = dict[str, Any](default=None)
    match kind:
        case inspect.BoolType():
            names = [f"--{name}/--no-{name}"]
            default = "on" if default else "off"
        case inspect.ListType(item_type=item):
            keywords |= {"type": _parser(item), "multiple": True}
        case inspect.DictType(key_type=inspect.IntType() as key, value_type=value):
            keywords |= {"multiple": True, "metavar": "KEY=VALUE", "callback": _pairs(_parser(key), _parser(value))}
        case _:
            keywords["type"] = _parser(kind)
    shown = default if isinstance(default, str) else json.dumps(default)
    notes = [
        DESCRIPTIONS.get(field.name),
        "Repeatable." if "multiple" in keywords else "",
        "" if default in (None, [], {}) else f"[{shown}]",
    ]
    return click.Option(names, help=" ".join(filter(None, notes)), **keywords)


def _unwrapped(kind: inspect.Type) -> inspect.Type:
    """A type without its "or None"."""
    if isinstance(kind, inspect.UnionType):
        return next(member for member in kind.types if not isinstance(member, inspect.NoneType))
    return kind


def _parser(kind: inspect.Type) -> Any:
    """Whatever is not a number or text is given as JSON. Limits are left for the API to check."""
    match _unwrapped(kind):
        case inspect.IntType():
            return click.INT
        case inspect.FloatType():
            return click.FLOAT
        case inspect.LiteralType(values=values):
            return click.Choice(values, case_sensitive=False)
        case inspect.StrType():
            return click.STRING
    return json.loads


def _pairs(key: Any, value: Any) -> Callable[..., dict[Any, Any]]:
    def parse(ctx: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> dict[Any, Any]:
        if not all("=" in text for text in texts):
            raise click.BadParameter("write it as KEY=VALUE")
        return {key(left, flag, ctx): value(right, flag, ctx) for left, _, right in (t.partition("=") for t in texts)}

    return parse
