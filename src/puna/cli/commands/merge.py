import click

import puna
from puna.cli.progress import progress_bar


@click.command()
@click.argument("name", metavar="SHARD.gguf")
@click.argument("out", metavar="OUT.gguf")
def merge(name: str, out: str) -> None:
    """Join a model's shards into one file, given any of them."""
    with progress_bar("Merging") as progress:
        puna.merge(name, out, progress=progress)
