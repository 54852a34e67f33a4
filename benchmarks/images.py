"""Times the first token after a photo in puna, llama.cpp and transformers, and prints a Markdown table."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
from comparison.engines import PUNA, LlamaCpp, OneShotWorker
from comparison.model_files import CACHE, checkpoint, vision_files
from PIL import Image

from puna.system import usable_cores

TEXT = "<|im_start|>User:<image>What is in this picture?<end_of_utterance>\nAssistant:"
TRANSFORMERS = OneShotWorker("transformers", "transformers_engine.py")
ROWS = (
    *(f"{engine}:{type}" for type in ("q8_0", "bf16") for engine in ("puna", "llama.cpp", "llama.cpp-flash")),
    *("transformers:bf16", "transformers:f32"),
)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def write_photo(path):
    """Twelve megapixels, with enough detail that the file is as large as a phone's."""
    noise = np.random.default_rng(0).integers(0, 256, (756, 1008, 3), np.uint8)
    Image.fromarray(noise).resize((4032, 3024)).save(path, quality=90)
    return path


@click.command(epilog=f"Rows: {', '.join(ROWS)}.")
@click.argument("rows", metavar="[ROW]...", nargs=-1, type=click.Choice(ROWS))
@click.option("--photo", type=_FILE, help="By default a JPEG file of 4032 by 3024 pixels is made.")
@click.option("--side", type=click.IntRange(512, 2048), default=2048, help="What the processor scales it to. [2048]")
@click.option("--runs", type=click.IntRange(min=1), default=3, show_default=True, help="The median counts.")
@click.option("--threads", type=click.IntRange(min=1), default=usable_cores, help="The default is every core.")
@click.option("--peer-python", type=_FILE, help="A Python that has llama-cpp-python. By default one is built.")
@click.option("--models", type=Path, default=CACHE / "models", help="Where the converted files are kept.")
def images(rows, photo, side, runs, threads, peer_python, models):
    """Each run is a new process with its model loaded. Its time includes decoding and resizing the photo."""
    with tempfile.TemporaryDirectory() as folder:
        shared = {"photo": photo or write_photo(Path(folder, "photo.jpg")), "threads": threads, "text": TEXT}

        def job(engine, type):
            if engine == "transformers":
                return partial(TRANSFORMERS.run, "see", folder=checkpoint("smolvlm"), type=type, side=side)
            weights = vision_files(models, type, side)
            if engine == "puna":
                return partial(PUNA.run, "see", **weights)
            return partial(LlamaCpp(peer_python).run, "see", flash=engine.endswith("flash"), **weights)

        jobs = {row: job(*row.split(":")) for row in rows or ROWS}
        rounds = [{row: run(**shared) for row, run in jobs.items()} for _ in range(runs)]
    click.echo("| Engine | Weights | Image tokens | Seconds |\n|---|---|---|---|")
    for row in jobs:
        seconds = statistics.median(results[row]["seconds"] for results in rounds)
        click.echo(f"| {row.replace(':', ' | ')} | {rounds[0][row]['image_tokens']} | {seconds:.2f} |")


if __name__ == "__main__":
    images()
