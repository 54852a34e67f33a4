"""Times every feature through Python, the command line and HTTP, beside the peers, and prints a Markdown table."""

import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click
from engines import CACHE, find_peer
from wide.features import FEATURES
from wide.inputs import Inputs
from wide.sides import OllamaCommand, OllamaServer, PunaCommand, PunaServer, Worker

from puna.system import usable_cores

INTERFACES = ("python", "cli", "http")
_ENOUGH_SECONDS = 2
_REST_SECONDS = 0.1


@click.command(epilog=f"Features: {', '.join(FEATURES)}.")
@click.argument("names", metavar="[FEATURE]...", nargs=-1, type=click.Choice(list(FEATURES)))
@click.option("--interface", "interfaces", multiple=True, type=click.Choice(INTERFACES), default=INTERFACES)
@click.option("--runs", type=click.IntRange(min=1), default=3, show_default=True, help="The most of each side.")
@click.option("--quick", is_flag=True, help="Leave out the largest sizes.")
@click.option("--alone", is_flag=True, help="Leave out the peers.")
@click.option("--peer-python", type=Path, help="A Python that has llama-cpp-python. By default one is built.")
@click.option("--ollama", default="ollama", help="Ollama's program.")
@click.option("--models", type=Path, default=CACHE / "models", help="Holds 1.7b-q4_k_m.gguf and so on, or gets them.")
def wide_timing(names, interfaces, runs, quick, alone, peer_python, ollama, models):
    """The peer is llama-cpp-python's `Llama` in Python, and otherwise Ollama. Keep the machine idle.

    The sides take turns on fresh inputs until one has taken two seconds, and the median counts. Times are seconds,
    puna's first. The ratio is the peer's over puna's, and growth is puna's last time over the one before.
    """
    peer = find_peer(peer_python)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sides = _sides(stack, scratch, None if alone else (peer.python, ollama))
        inputs = Inputs(models, scratch, peer, sides["http"])
        click.echo("| Feature | Interface | Small | Usual | Large | Growth |\n|---|---|---|---|---|---|")
        for name, feature in FEATURES.items():
            for interface in interfaces if name in (names or FEATURES) else ():
                sizes = feature.sizes[:-1] if quick else feature.sizes
                times = [_compare(sides[interface], feature, inputs, size, runs) for size in sizes] + [[None]] * quick
                if any(ours for ours, *_ in times):
                    click.echo(_row(name, feature, interface, times))


def _sides(stack, scratch, peers):
    """For each interface, puna and then its peer. Neither engine sees the user's own models."""
    (theirs := scratch / "ollama").mkdir()
    private = {"PUNA_HOME": str(scratch / "puna"), "OLLAMA_MODELS": str(scratch / "none"), "PUNA_REGISTRY": "none"}
    workers = [Worker(sys.executable, "puna", usable_cores(), private, scratch / "puna.log")]
    sides = {"python": workers, "cli": [PunaCommand(private)], "http": [PunaServer(stack, private)]}
    if peers:
        workers.append(Worker(peers[0], "peer", usable_cores(), {}, scratch / "peer.log"))
        sides["http"].append(server := OllamaServer(stack, peers[1], theirs))
        sides["cli"].append(OllamaCommand(server))
    for worker in workers:
        stack.enter_context(worker.process)
    return sides


def _compare(sides, feature, inputs, size, runs):
    """Each side's seconds, or None."""
    rng = random.Random()
    if feature.primed or size == feature.sizes[0]:
        job = feature.job(inputs, size, rng)
        for side in sides:
            side.time(job)
    times = [[] for _ in sides]
    while len(times[0]) < runs and max(map(sum, times)) < _ENOUGH_SECONDS:
        job = feature.job(inputs, size, rng)
        for side, own in zip(sides, times):
            time.sleep(_REST_SECONDS)  # for the other side to unload, or to stop spinning
            own.append(_seconds(side.time(job), job))
    return [statistics.median(own) or None for own in times]


def _seconds(result, job):
    """A peer's sampled reply that ends early is counted as if it had gone on at the same rate."""
    seconds, written = result or (0, None)
    return seconds * job["tokens"] / written if written and "tokens" in job else seconds


def _row(name, feature, interface, times):
    cells = [_cell(*each) for each in times]
    cells[1:1] = [""] * (3 - len(cells))
    growth = f"{times[-1][0] / times[-2][0]:.1f}x" if times[-1][0] and times[-2][0] else ""
    sizes = ", ".join(f"{size:,}" if isinstance(size, int) else size for size in feature.sizes)
    return f"| `{name}`: {sizes} {feature.unit} | {interface} | {' | '.join(cells)} | {growth} |".replace("  |", " |")


def _cell(ours, theirs=None):
    if not (ours and theirs):
        return f"{ours:.3g}" if ours else ""
    ratio = f"{theirs / ours:.1f}x" if theirs >= ours else f"**{theirs / ours:.2f}x**"
    return f"{ours:.3g} / {theirs:.3g} = {ratio}"


if __name__ == "__main__":
    wide_timing()
