import csv
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from puna.cli.flags import FILE, WithFlags, given, load, setting_flags
from puna.cli.terminal import note, read_text, write_json

if TYPE_CHECKING:
    from puna import Model
    from puna.workshop.bench.rates import Line

_SETTINGS = ("context", "memory", "device", "kv_type")
# The arguments that each way of running uses, besides --format.
_USES = {
    "compare": {"compare"},
    "ops": {"ops", "prompt", "depth", "threads", "runs", "device"},
    "url": {"url", "name", "prompt", "streams", "tokens", "requests", "timeout", "ignore_eos", "api_key", "plot"},
    "name": {"name", "prompt", "depth", "streams", "threads", "tokens", "runs", *_SETTINGS},
}

_Report = tuple[dict[str, str], Iterable["Line"]]


def _sweep(flag: str, default: str | None, help: str, least: int = 1) -> Callable[[Any], Any]:
    def numbers(text: str) -> list[int]:
        return [click.IntRange(least, 1 << 24)(word) for word in text.split(",")]

    return click.option(flag, type=numbers, metavar="N,...", default=default, show_default=True, help=help)


@click.command(cls=WithFlags, flags=lambda: setting_flags(lambda name: name in _SETTINGS))
@click.argument("name", metavar="[MODEL]", required=False)
@_sweep("--prompt", None, "Tokens to read. By default 512, or 32 with --url, or 1,8,512 with --ops.")
@_sweep("--depth", "0", "Tokens that each stream holds already.", least=0)
@_sweep("--streams", "1", "Requests at once.")
@_sweep("--threads", None, "By default, every core.")
@click.option("--tokens", type=click.IntRange(min=1), default=64, show_default=True, help="Tokens to decode.")
@click.option("--runs", type=click.IntRange(min=1), default=3, show_default=True, help="The median of these counts.")
@click.option("--format", type=click.Choice(["table", "json", "csv"]), default="table", help="How to print. [table]")
@click.option("--compare", type=FILE, nargs=2, metavar="OLD NEW", help="Compare two runs saved with --format json.")
@click.option("--ops", is_flag=False, flag_value="", metavar="[PATTERN]", help="Time the operations with these words.")
@click.option("--url", help="Load the OpenAI-compatible server at this base, such as http://127.0.0.1:11434/v1.")
@click.option("--requests", type=click.IntRange(min=1), default=4, show_default=True, help="For each stream of --url.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=300, help="Seconds for a request; 300.")
@click.option("--ignore-eos", is_flag=True, help="Ask the server for exactly --tokens, which not all allow.")
@click.option("--api-key", help="The key of the server at --url.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw --url's results as PNG or SVG.")
@click.pass_context
def bench(context: click.Context, /, format: str, **values: Any) -> None:
    """Measure a model's prefill and decode, a server under load, or single operations.

    Every combination of the listed numbers runs, on random prompts. A local model has speculation off.
    """
    from puna.workshop.bench.rates import VERSION

    mode = next((mode for mode in _USES if values[mode] is not None), None)
    if mode is None or (mode == "url" and not values["name"]):
        raise click.UsageError("give a MODEL, a MODEL and --url, --ops, or --compare")
    for name in sorted(values.keys() - _USES[mode]):
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{_spelled(name)} does not go with {_spelled(mode)}")
    measure = {"compare": _comparison, "ops": _operations, "url": _server, "name": _model}[mode]
    heading, lines = measure(values)
    if format == "json":
        write_json({"version": VERSION, **heading, "results": list(lines)})
    else:
        note("; ".join(f"{key}: {value}" for key, value in heading.items()))
        _write_rows(lines, format)


def _spelled(name: str) -> str:
    return "a MODEL" if name == "name" else "--" + name.replace("_", "-")


def _model(values: dict[str, Any]) -> _Report:
    from puna.workshop.bench import rates

    def load_with(threads: int) -> "Model":
        return load(values["name"], values | {"threads": threads, "speculate": False})

    prompts = values["prompt"] or [512]
    cases = rates.workloads(values["threads"], values["streams"], values["depth"], prompts, values["tokens"])
    return rates.heading(values["name"]), rates.sweep(load_with, cases, values["runs"])


def _comparison(values: dict[str, Any]) -> _Report:
    from puna.workshop.bench import rates

    old, new = (rates.parse(read_text(path), path) for path in values["compare"])
    return {"old": old.describe(), "new": new.describe()}, rates.compare(old, new)


def _operations(values: dict[str, Any]) -> _Report:
    from puna.workshop.bench import machine, operations

    cases = operations.matching(values["ops"])
    counts = values["prompt"] or [1, 8, 512]
    settings = given(values, setting_flags(lambda name: name == "device"))
    lines = operations.sweep(cases, settings, values["threads"], values["depth"], counts, values["runs"])
    return {"processor": machine.processor_name()}, lines


def _server(values: dict[str, Any]) -> _Report:
    from puna.workshop.bench import plot, serving

    server = serving.TargetServer(*(values[name] for name in ("url", "name", "api_key", "timeout", "ignore_eos")))
    lines = serving.sweep(server, values["prompt"] or [32], values["streams"], values["tokens"], values["requests"])
    return {"model": server.model}, plot.plotted(lines, values["plot"], server.model) if values["plot"] else lines


def _write_rows(lines: Iterable["Line"], format: str) -> None:
    for number, line in enumerate(lines):
        header: Line = {column: column for column in line}
        for cells in [line] if number else [header, line]:
            if format == "csv":
                csv.writer(sys.stdout, lineterminator="\n").writerow(cells.values())
            else:
                click.echo(" ".join(map(_aligned, line, cells.values())))
        sys.stdout.flush()


def _aligned(column: str, cell: object) -> str:
    return f"{cell:<40}" if column == "case" else f"{'-' if cell is None else cell:>{max(9, len(column) + 1)}}"
