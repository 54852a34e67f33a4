"""Draws a server's throughput and latency against its number of streams."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np

from puna.errors import RequestError, UnsupportedError
from puna.files import replacing
from puna.workshop.bench.rates import Line
from puna.workshop.bench.serving import PERCENTILES

_LATENCIES = {"first": "Time to the first token", "gap": "Time between tokens", "whole": "Time for a request"}


def plotted(lines: Iterable[Line], path: Path, title: str) -> Iterator[Line]:
    """Pass the lines on as they come, and draw them after the last."""
    if path.suffix.lower() not in (".png", ".svg") or not path.parent.is_dir():
        raise RequestError(f"cannot draw into {path}; name a .png or .svg file in a folder that exists")
    if not find_spec("matplotlib"):
        raise UnsupportedError("a plot needs matplotlib; install it, or puna's extra 'plot'")
    kept = []
    for line in lines:
        kept.append(line)
        yield line
    _draw(kept, path, title)


def _draw(lines: list[Line], path: Path, title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = {"Throughput (tokens/s)": {"tokens/s": "all streams"}} | {
        f"{label} (ms)": {f"{name}_p{p}": f"p{p}" for p in PERCENTILES} for name, label in _LATENCIES.items()
    }
    columns = {name: np.array([line[name] for line in lines], float) for name in lines[0]}
    prompts = columns["prompt"]
    streams = columns["streams"]
    for place, (heading, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(2, 2, place, title=heading, xlabel="Streams")
        for (colour, words), (name, style) in product(enumerate(np.unique(prompts)), zip(curves, ("-", "--", ":"))):
            rows = sorted(np.flatnonzero(prompts == words), key=lambda row: streams[row])
            axes.plot(
                streams[rows], columns[name][rows], f"oC{colour}{style}", label=f"{words:g} words, {curves[name]}"
            )
        axes.set_xscale("log", base=2)
        axes.set_xticks(streams, [f"{count:g}" for count in streams])
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())
