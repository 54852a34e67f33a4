"""Runs puna and its peers side by side, and prints a Markdown table. The cases are in `comparison/cases.py`."""

import json
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

import click
from comparison.cases import CASES, engine_case
from comparison.engine_cases import generation
from comparison.engines import LlamaCpp
from comparison.figures import COLUMNS, table_line
from comparison.model_files import CACHE
from comparison.peers import DEFAULT_PEERS, INTERFACES, PEERS
from comparison.testbed import Testbed
from comparison.workers.protocol import Unsupported

import puna
from puna.backends.cpu.target import choose
from puna.system import usable_cores
from puna.workshop.bench.machine import processor_name

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_COUNT = click.IntRange(min=1)
_NAMES = list(dict.fromkeys(case.name for case in CASES))


@click.command(epilog=f"Cases: {', '.join(_NAMES)}.")
@click.argument("names", metavar="[CASE]...", nargs=-1, type=click.Choice(_NAMES))
@click.option("-i", "--interface", "interfaces", multiple=True, type=click.Choice(INTERFACES), default=INTERFACES)
@click.option("--peer", "peers", multiple=True, type=click.Choice(PEERS), default=DEFAULT_PEERS, show_default=True)
@click.option("--alone", is_flag=True, help="Leave out the peers.")
@click.option(
    "--program",
    "programs",
    multiple=True,
    type=(click.Choice(PEERS), str),
    metavar="PEER PATH",
    help="Where a peer's program is, if not on the path.",
)
@click.option("--peer-python", type=_FILE, help="A Python that has llama-cpp-python. By default one is built.")
@click.option("--runs", type=_COUNT, default=3, show_default=True, help="Runs of each engine; the median counts.")
@click.option("--threads", type=_COUNT, default=usable_cores, help="For engine and python. By default every core.")
@click.option("--quick", is_flag=True, help="Leave out the largest size of each feature.")
@click.option("--models", type=Path, default=CACHE / "models", help="Holds 1.7b-q4_k_m.gguf and so on, or gets them.")
@click.option("--file", type=_FILE, help="Time this file, or run the given engine cases on it.")
@click.option("--prompt", type=_COUNT, default=512, show_default=True, help="Prompt length for --file with no cases.")
@click.option("--float32", type=_FILE, help="The float32 model for the kl cases on --file.")
@click.option("--json", "out", type=click.File("w", lazy=False), help="Also write the figures to this file.")
def compare(names, interfaces, peers, alone, programs, peer_python, prompt, out, **choices):
    """Run some cases, or all, with puna and its peers. Keep the machine otherwise idle.

    The interface `engine` measures rates, memory and accuracy, each run in a new process. Prompts are 512 random tokens
    unless the case says otherwise, and 64 tokens are decoded. llama.cpp runs with flash attention off and on, and the
    better counts.

    The interfaces `python`, `cli` and `http` time whole jobs on fresh inputs, in fewer runs once an engine has taken
    two seconds. A ratio above 1 is in puna's favour.
    """
    cases = _chosen(names, interfaces, prompt, choices["file"], choices["float32"])
    with ExitStack() as stack:
        bed = Testbed(
            stack=stack,
            scratch=Path(stack.enter_context(tempfile.TemporaryDirectory())),
            interfaces={case.interface for case in cases},
            peers=() if alone else peers,
            programs=dict(programs),
            llama_cpp=LlamaCpp(peer_python),
            **choices,
        )
        setting = _setting(bed)
        click.echo("; ".join(f"{name}: {value}" for name, value in setting.items()))
        click.echo(f"\nCeilings: {bed.ceilings}.\n\n{table_line(COLUMNS)}\n{table_line(['---'] * len(COLUMNS))}")
        figures = [figure for case in cases for figure in _run(case, bed)]
    if out:
        report = {"version": 2, "setting": setting, "ceilings": bed.ceilings._asdict(), "figures": figures}
        json.dump(report, out, indent=1)


def _chosen(names, interfaces, prompt, file, float32):
    if file and not names:
        return [engine_case(f"prompt {prompt}", None, generation, prompt=prompt)]
    if file and not float32 and any(name.startswith("kl-") for name in names):
        raise click.UsageError("the kl cases need --float32 beside --file")
    interfaces = ["engine"] if file else interfaces
    cases = [case for case in CASES if case.name in (names or _NAMES) and case.interface in interfaces]
    if missing := set(names) - {case.name for case in cases}:
        raise click.UsageError(f"{', '.join(sorted(missing))} cannot run through {' or '.join(interfaces)}")
    return cases


def _setting(bed):
    setting = {"processor": processor_name(), "target": choose().name, "threads": bed.threads, "runs": bed.runs}
    setting |= {"file": bed.file.name} if bed.file else {}
    setting["puna"] = puna.__version__
    for interface in sorted(bed.interfaces):
        for engine in bed.engines(interface)[1:]:
            with suppress(Unsupported):
                setting[engine.name] = engine.run("version")["version"]
    return setting


def _run(case, bed):
    """Print each figure as it comes, and yield it for the JSON file."""
    for figure in case.measure(bed):
        click.echo(table_line([case.name, case.interface, *figure.cells()]))
        yield {
            "case": case.name,
            "interface": case.interface,
            **asdict(figure),
            "ratio": figure.ratio,
            "met": figure.met,
        }


if __name__ == "__main__":
    compare()
