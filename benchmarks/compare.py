"""Runs puna and llama.cpp side by side, and prints a Markdown table."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click
import numpy as np
from ceilings import measure_ceilings
from engines import CACHE, find_peer, model_file
from rows import ROWS, Row, Trial, generation

import puna
from puna.backends.cpu.target import choose
from puna.system import usable_cores
from puna.workshop.bench.machine import processor_name

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_COUNT = click.IntRange(min=1)
_COLUMNS = ("Row", "File", "Measure", "llama.cpp", "puna", "Ratio", "Target", "Met", "Of ceiling: llama.cpp", "puna")


@click.command(epilog=f"Rows: {', '.join(ROWS)}.")
@click.argument("names", metavar="[ROW]...", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--runs", type=_COUNT, default=3, show_default=True, help="Runs of each engine; the median counts.")
@click.option("--threads", type=_COUNT, default=usable_cores, help="For both engines. The default is every core.")
@click.option("--peer-python", type=_FILE, help="A Python that has llama-cpp-python. By default one is built.")
@click.option("--models", type=Path, default=CACHE / "models", help="Holds 1.7b-q4_k_m.gguf and so on, or gets them.")
@click.option("--file", type=_FILE, help="Time this file, or run the given rows on it.")
@click.option("--prompt", type=_COUNT, default=512, show_default=True, help="Prompt length for --file with no rows.")
@click.option("--float32", type=_FILE, help="The float32 model for the kl rows on --file.")
@click.option("--json", "out", type=click.File("w", lazy=False), help="Also write the figures to this file.")
def compare(names, runs, threads, peer_python, models, file, prompt, float32, out):
    """Run some rows, or all, with puna and with llama-cpp-python. Keep the machine otherwise idle.

    The engines take turns, each run in a new process. llama.cpp runs with flash attention off and on, and the better
    counts in each cell. Prompts are 512 random tokens unless the row says otherwise, and 64 tokens are decoded.
    """
    if file and not float32 and any(name.startswith("kl-") for name in names):
        raise click.UsageError("the kl rows need --float32 beside --file")
    rows = {name: ROWS[name] for name in names or ROWS}
    if file and not names:
        rows = {f"prompt {prompt}": Row(file.stem, partial(generation, prompt=prompt))}
    peer = find_peer(peer_python)
    ceilings = measure_ceilings(threads)
    setting = {
        "processor": processor_name(),
        "target": choose().name,
        "threads": threads,
        "puna": puna.__version__,
        "llama-cpp-python": peer.run("version")["version"],
        "runs": runs,
    }
    click.echo("; ".join(f"{name}: {value}" for name, value in setting.items()))
    click.echo(f"\nCeilings: {ceilings}.\n\n{_line(_COLUMNS)}\n{_line(['---'] * len(_COLUMNS))}")
    figures = []
    for name, row in rows.items():
        path = file or model_file(models, row.model, peer)
        exact = partial(_float32_file, float32, models, row.model, peer)
        for figure in row.measure(Trial(path, peer, threads, runs, ceilings, exact)):
            click.echo(_line([name, path.stem, *_cells(figure)]))
            figures.append({"row": name, "file": path.name, **asdict(figure), "met": figure.met})
    if out:
        json.dump({"version": 1, "setting": setting, "ceilings": ceilings._asdict(), "figures": figures}, out, indent=1)


def _float32_file(given, models, name, peer):
    return given or model_file(models, f"{name.split('-')[0]}-f32", peer)


def _line(cells):
    return f"| {' | '.join(cells)} |"


def _number(value):
    return f"{value:,.0f}" if value >= 100 else np.format_float_positional(value, 3, fractional=False, trim="-")


def _cells(figure):
    both = figure.baseline, figure.puna
    ratio = f"{figure.puna / figure.baseline:.2f}x" if figure.baseline else ""
    target = f"{figure.target_ratio}x" if figure.target_ratio else ""
    limit = f"at most {_number(figure.limit)}" if figure.limit else ""
    shares = [f"{value / figure.ceiling:.0%}" if figure.ceiling else "" for value in both]
    met = {True: "yes", False: "**no**", None: ""}[figure.met]
    return [figure.measure, *map(_number, both), ratio, target or limit, met, *shares]


if __name__ == "__main__":
    compare()
