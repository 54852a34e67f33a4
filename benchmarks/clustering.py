"""Measures replicas and stages on a private cluster: python benchmarks/isolation.py python benchmarks/clustering.py"""

import asyncio
import time
from contextlib import ExitStack
from itertools import count
from statistics import median

import click
import numpy as np
import psutil
from isolation import isolated

import puna

_FILE = click.argument("file", type=click.Path(exists=True, dir_okay=False))
_RUNS = click.option("--runs", type=click.IntRange(min=1), default=5, show_default=True)
_SETTINGS = {"device": "cpu", "threads": 1, "speculate": False, "context": 2048}
_seeds = count()


@click.group()
def clustering():
    """Every worker has one thread. The sides take turns, and medians count. Keep the machine idle."""
    if not isolated():
        raise click.ClickException("Ray may start only in isolation; run this through benchmarks/isolation.py")


def _prompt(length):
    return np.random.default_rng(next(_seeds)).integers(100, 10_000, length).tolist()


def _seconds(model, clients, prompt, reply):
    async def client():
        options = {"max_tokens": reply, "ignore_eos": True, "seed": 1, "interval": 0.025}  # the server's interval
        return [piece async for piece in model.astream(_prompt(prompt), **options)]

    async def together():
        await asyncio.gather(*(client() for _ in range(clients)))

    start = time.perf_counter()
    asyncio.run(together())
    return time.perf_counter() - start


def _in_turns(models, runs, *work):
    """The seconds of each run, by model."""
    for model in models:
        _seconds(model, 2, 8, 2)
    return np.array([[_seconds(model, *work) for model in models] for _ in range(runs)]).T


@clustering.command()
@_FILE
@_RUNS
@click.option("--clients", type=click.IntRange(min=1), default=128, show_default=True)
def replicas(file, runs, clients):
    """Two replicas against one, with the same clients, which each send 32 tokens and get 32."""
    with (
        puna.load(file, cluster="local", replicas=1, **_SETTINGS) as one,
        puna.load(file, cluster="local", replicas=2, **_SETTINGS) as two,
    ):
        single, double = _in_turns([one, two], runs, clients, 32, 32)
    rates = (32 * clients / median(seconds) for seconds in (single, double))
    ratios = single / double
    click.echo("{:.0f} and {:.0f} tokens a second: ".format(*rates), nl=False)
    click.echo(f"{median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}")


@clustering.command()
@_FILE
@_RUNS
def hop(file, runs):
    """What each stage adds to the time of a token, for one client."""
    counts = (2, 4)
    tokens = 128
    with ExitStack() as stack:
        spreads = [{}, *({"cluster": "local", "stages": stages} for stages in counts)]
        models = [stack.enter_context(puna.load(file, **spread, **_SETTINGS)) for spread in spreads]
        plain, *staged = 1000 * _in_turns(models, runs, 1, 1, tokens) / tokens
    click.echo(f"one process: {median(plain):.2f} ms a token")
    for stages, times in zip(counts, staged):
        click.echo(f"{stages} stages: {median(times):.2f} ms a token, {median(times - plain) / stages:.2f} ms a hop")


@clustering.command()
@_FILE
@_RUNS
def stages(file, runs):
    """Two stages against one process: their bits, their memory, and how well they overlap."""
    with puna.load(file, cluster="local", stages=2, **_SETTINGS) as two, puna.load(file, **_SETTINGS) as one:
        workers = [each for each in psutil.Process().children(True) if each.name().startswith("ray::PipelineStage")]
        sizes = " and ".join(str(each.memory_full_info().uss >> 20) for each in workers)
        click.echo(f"{one.plan.weights >> 20} MiB of weights; the stages' processes hold {sizes} MiB")
        prompt = _prompt(64)
        click.echo(f"the same bits: {one.logits(prompt).tobytes() == two.logits(prompt).tobytes()}")
        for name, *work in [("a prompt of 512 tokens", 1, 512, 1), ("32 clients decoding", 32, 1, 12)]:
            plain, staged = _in_turns([one, two], runs, *work)
            click.echo(f"{name}: {median(plain / staged):.2f}x")


if __name__ == "__main__":
    clustering()
