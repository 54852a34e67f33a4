"""Makes a flag from a row of a table of options. Limits are left for the API to check."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, get_args, get_origin

import click

from puna.options.table import Option


def flag_for(option: Option, peers: Collection[str], names: Sequence[str] = (), **overrides: Any) -> click.Option:
    """`peers` are the options that its help may name. `names` and `overrides` replace what its row implies."""
    name = _dashed(option.name)
    kind = option.plain_type
    keywords: dict[str, Any] = {"default": None, "type": kind}
    default = option.shown_default.strip('"')
    if kind is bool:
        names = [f"{name}/--no-{name.removeprefix('--')}"]
        default = {"True": "on", "False": "off"}.get(default, default)
    elif get_origin(option.type) is Literal:
        keywords["type"] = click.Choice(get_args(option.type), case_sensitive=False)
    elif get_origin(kind) is list:
        keywords |= {"type": get_args(kind)[0], "multiple": True}
    elif get_origin(kind) is dict:
        keywords |= {"type": str, "multiple": True, "metavar": "KEY=VALUE", "callback": _pairs(*get_args(kind))}
    elif kind is Any:
        keywords["type"] = str
    keywords |= overrides
    notes = [
        option.help,
        "Repeatable." if keywords.get("multiple") else "",
        "" if default == "none" else f"[{default}]",
    ]
    help = re.sub(
        r"`(.*?)`", lambda code: _dashed(code[1]) if code[1] in peers else code[1], " ".join(filter(None, notes))
    )
    return click.Option(names or [name], help=help, **keywords)


def _dashed(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _pairs(key_type: type, value_type: type) -> Callable[..., dict[Any, Any]]:
    key = click.types.convert_type(key_type)
    value = click.types.convert_type(value_type)

    def parse(ctx: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> dict[Any, Any]:
        if not all("=" in text for text in texts):
            raise click.BadParameter("write it as KEY=VALUE")
        return {key(left, flag, ctx): value(right, flag, ctx) for left, _, right in (t.partition("=") for t in texts)}

    return parse
