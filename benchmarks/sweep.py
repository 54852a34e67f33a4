"""The cost of a token as a step gains rows, and as a sequence gains depth: `sweep.py MODEL`. It shows any cliff."""

import time
from statistics import median

import click

from puna.engine.loading import load_scheduler
from puna.engine.prepared_model import prepare
from puna.engine.runs import Run
from puna.models.model_file import read_model
from puna.options.loading import Settings
from puna.store import locate


def step_seconds(runner, rows, depth):
    """One step, with logits for every row. The earlier keys are zeros, which take as long as any."""
    sequence = runner.kv_cache.empty()
    assert runner.kv_cache.reserve(sequence, depth + rows), "the depth does not fit in memory"
    for pool, pages in zip(runner.kv_cache.page_pools, sequence.pages):
        for page in pages:
            pool.memory[page] = 0
    run = Run(sequence, [i % 997 for i in range(depth + rows)], depth, depth + rows, range(depth, depth + rows))
    start = time.perf_counter()
    runner.run([run])
    seconds = time.perf_counter() - start
    runner.kv_cache.release(sequence)
    return seconds


@click.command()
@click.argument("model")
@click.option("--rows", default=64, show_default=True, help="The most rows in a step.")
@click.option("--depth", default=32768, show_default=True, help="The greatest depth, if the model has it.")
@click.option("--rounds", default=5, show_default=True, help="Each has every size once; the median counts.")
def sweep(model, rows, depth, rounds):
    runner = load_scheduler(prepare(read_model(locate(model)), None, Settings(speculate=False))).runner
    click.echo("rows\tdepth\tms a step\tms a token\tover the first")
    depths = [1 << power for power in range(8, 25) if 1 << power <= min(depth, runner.context)]
    sizes = [(n, 0) for n in range(1, rows + 1)] + [(1, length - 1) for length in depths]
    samples = [[1000 * step_seconds(runner, *size) for size in sizes] for _ in range(rounds)]
    medians = list(map(median, zip(*samples)))
    for (count, before), each in zip(sizes, medians):
        click.echo(f"{count}\t{before}\t{each:.2f}\t{each / count:.3f}\t{each / medians[0]:.2f}")


if __name__ == "__main__":
    sweep()
