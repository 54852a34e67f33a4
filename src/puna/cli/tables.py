"""Tables, and the sizes and times in them."""

from collections.abc import Mapping
from datetime import UTC, datetime

import click

from puna.cli.terminal import one_line

_SPANS = {"year": 365 * 86400, "month": 30 * 86400, "week": 7 * 86400, "day": 86400, "hour": 3600, "minute": 60}


def write_table(rows: list[list[str]], indent: str = "") -> None:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        click.echo((indent + "    ".join(cell.ljust(width) for cell, width in zip(row, widths))).rstrip())


def write_fields(fields: Mapping[str, object]) -> None:
    for name, value in fields.items():
        click.echo(f"{name:<14}{one_line(value)}")


def size(count: int) -> str:
    return f"{count / (1 << 20):,.0f} MiB"


def amount(size: int) -> str:
    """A size in the decimal units that registries and hubs use."""
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)) if size >= pair[1]), ("B", 1))
    return f"{size / scale:.{1 if scale < size < 10 * scale and scale > 1 else 0}f} {unit}"


def relative(moment: datetime) -> str:
    seconds = (moment - datetime.now(UTC)).total_seconds()
    if seconds > 20 * _SPANS["year"]:
        return "Forever"
    unit, span = next((pair for pair in _SPANS.items() if abs(seconds) >= pair[1]), ("second", 1))
    count = int(abs(seconds) / span)
    return f"{count} {unit}{'s' * (count != 1)} {'from now' if seconds > 0 else 'ago'}"
