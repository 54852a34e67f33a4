import csv
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

from puna.cli.flags import FILE, WithFlags, load, setting_flags
from puna.cli.terminal import note, read_text, write_json

if TYPE_CHECKING:
    from puna.tools.bench import Line

_SETTINGS = ("context", "memory", "device", "kv_type")


def _sweep(flag: str, default: str | None, help: str, least: int = 1) -> Callable[[Any], Any]:
    def numbers(text: str) -> list[int]:
        return [click.IntRange(least, 1 << 24)(word) for word in text.split(",")]

    return click.option(flag, type=numbers, metavar="N,...", default=default, show_default=True, help=help)


@click.command(cls=WithFlags, flags=lambda: setting_flags(lambda name: name in _SETTINGS))
@click.argument("name", metavar="[MODEL]", required=False)
@_sweep("--prompt", "512", "Tokens to read.")
@_sweep("--depth", "0", "Tokens that each stream holds already.", least=0)
@_sweep("--streams", "1", "Requests at once.")
@_sweep("--threads", None, "By default, every core.")
@click.option("--tokens", type=click.IntRange(min=1), default=64, show_default=True, help="Tokens to decode.")
@click.option("--runs", type=click.IntRange(min=1), default=3, show_default=True, help="The median of these counts.")
@click.option("--format", type=click.Choice(["table", "json", "csv"]), default="table", show_default=True)
@click.option("--compare", type=FILE, nargs=2, metavar="OLD NEW", help="Compare two runs saved with --format json.")
def bench(
    name: str | None,
    prompt: list[int],
    depth: list[int],
    streams: list[int],
    threads: list[int] | None,
    tokens: int,
    runs: int,
    format: str,
    compare: tuple[str, str] | None,
    **values: Any,
) -> None:
    """Measure prefill and decode, in tokens a second.

    Every combination of the listed numbers runs on random prompts, with speculation off.
    """
    from puna.tools import bench

    if bool(name) == bool(compare):
        raise click.UsageError("give either a MODEL or --compare")
    if name:
        heading = bench.heading(name)
        cases = bench.cases(threads, streams, depth, prompt, tokens)
        lines = bench.sweep(lambda count: load(name, values | {"threads": count, "speculate": False}), cases, runs)
    elif compare:
        old, new = (bench.parse(read_text(path), path) for path in compare)
        heading, lines = {"old": old.describe(), "new": new.describe()}, bench.compare(old, new)
    if format == "json":
        write_json({"version": bench.VERSION, **heading, "results": list(lines)})
    else:
        note("; ".join(f"{key}: {value}" for key, value in heading.items()))
        _write_rows(lines, csv.writer(sys.stdout, lineterminator="\n").writerow if format == "csv" else _write_aligned)


def _write_rows(lines: Iterable["Line"], write_row: Callable[[Iterable[object]], object]) -> None:
    for number, line in enumerate(lines):
        if number == 0:
            write_row(line.keys())
        write_row(line.values())
        sys.stdout.flush()


def _write_aligned(cells: Iterable[object]) -> None:
    click.echo(" ".join(f"{'-' if cell is None else cell:>{8 if i < 5 else 13}}" for i, cell in enumerate(cells)))
