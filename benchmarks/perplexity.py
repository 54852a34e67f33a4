"""Times `puna.perplexity` beside llama.cpp's forward passes: `python benchmarks/perplexity.py MODEL.gguf TEXT`."""

import tempfile
import time
from functools import partial
from pathlib import Path

import click
from comparison.engines import LlamaCpp

import puna

CONTEXT = 512


@click.command()
@click.argument("path", type=click.Path(exists=True))
@click.argument("text", type=click.File(encoding="utf-8-sig"))
@click.option("--chunks", default=8)
@click.option("--threads", default=2)
@click.option("--peer", type=click.Path(exists=True, path_type=Path), help="A Python that has llama-cpp-python.")
def main(path, text, chunks, threads, peer):
    with puna.load(path, threads=threads, speculate=False) as model, tempfile.TemporaryDirectory() as folder:
        ids = model.tokenize(text.read())[: chunks * CONTEXT]
        saved = Path(folder) / "logits"
        rows = [ids[start : start + CONTEXT] for start in range(0, len(ids) - CONTEXT + 1, CONTEXT)]
        measure = partial(puna.perplexity, model, ids)
        measure(save=saved)
        jobs = {
            "puna, the model alone": lambda: [len(model.predict(row[:-1], start=CONTEXT // 2)) for row in rows],
            "puna, perplexity": measure,
            "puna, KL against saved logits": partial(measure, base=saved),
        }
        seconds = {name: min(timed(job) for _ in range(2)) for name, job in jobs.items()}
    runs = (LlamaCpp(peer).run("chunks", path=path, threads=threads, flash=flash, rows=rows) for flash in (True, False))
    seconds["llama.cpp, the model alone"] = min(run["seconds"] for run in runs)
    for name, taken in seconds.items():
        click.echo(f"{name:<32}{1000 * taken / len(rows):6.0f} ms a chunk")


def timed(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
