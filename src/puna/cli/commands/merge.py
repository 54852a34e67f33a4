import click

import puna
from puna.cli.terminal import converting


@click.command()
@click.argument("name", metavar="SHARD.gguf")
@click.argument("out", metavar="OUT.gguf")
def merge(name: str, out: str) -> None:
    """Join a model's shards into one file, given any of them."""
    with converting("Merging") as progress:
        puna.merge(name, out, progress=progress)
