"""How the store's verbs show their progress and their tables."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from puna.cli.terminal import note, one_line

if TYPE_CHECKING:
    from puna.store.model import Event, Report

insecure_flag = click.option("--insecure", is_flag=True, help="Speak plain HTTP to the registry in the name.")

_SPANS = {"year": 365 * 86400, "month": 30 * 86400, "week": 7 * 86400, "day": 86400, "hour": 3600, "minute": 60}


@contextmanager
def showing_progress() -> Iterator["Report"]:
    """Each step gets a line, with a bar if it has a size and this is a terminal."""
    with ExitStack() as stack:
        status, bar = "", None
        finished: set[str] = set()

        def report(event: "Event") -> None:
            nonlocal status, bar
            if event.status in finished:
                return
            if event.status != status:
                stack.close()
                status, bar = event.status, None
                if event.total:
                    label = f"{one_line(status)} ({amount(event.total)})"
                    bar = stack.enter_context(click.progressbar(length=event.total, label=label, file=sys.stderr))
                else:
                    note(status)
            if bar is not None:
                bar.update(event.completed - bar.pos)
            if event.digest and event.completed == event.total:
                finished.add(status)

        yield report


def write_table(rows: list[list[str]], indent: str = "") -> None:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        click.echo((indent + "    ".join(cell.ljust(width) for cell, width in zip(row, widths))).rstrip())


def amount(size: int) -> str:
    """In the decimal units that registries and hubs state."""
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)) if size >= pair[1]), ("B", 1))
    return f"{size / scale:.{1 if scale < size < 10 * scale and scale > 1 else 0}f} {unit}"


def relative(moment: datetime) -> str:
    seconds = (moment - datetime.now(UTC)).total_seconds()
    if seconds > 20 * _SPANS["year"]:
        return "Forever"
    unit, span = next((pair for pair in _SPANS.items() if abs(seconds) >= pair[1]), ("second", 1))
    count = int(abs(seconds) / span)
    return f"{count} {unit}{'s' * (count != 1)} {'from now' if seconds > 0 else 'ago'}"
