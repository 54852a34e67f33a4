import click

import puna
from puna.cli.flags import scaled
from puna.cli.progress import progress_bar


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("adapters", metavar="ADAPTER[:SCALE]...", nargs=-1)
@click.option("--output", "-o", required=True, metavar="OUT.gguf", help="The file to write.")
def fuse(name: str, adapters: tuple[str, ...], output: str) -> None:
    """Merge LoRA adapters into a copy of a model's weights."""
    with progress_bar("Fusing") as progress:
        puna.fuse(name, list(map(scaled, adapters)), output, progress=progress)
