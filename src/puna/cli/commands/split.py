import click

import puna
from puna.cli.flags import parse_size
from puna.cli.progress import progress_bar
from puna.cli.terminal import write


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("out")
@click.option("--max-size", type=parse_size, metavar="SIZE", help="The most bytes in a file, such as 4G or 500M.")
@click.option("--max-tensors", type=int, help="The most tensors in a file. [128 without --max-size]")
def split(name: str, out: str, max_size: int | None, max_tensors: int | None) -> None:
    """Write a model as shards, OUT-00001-of-0000N.gguf and so on."""
    with progress_bar("Splitting") as progress:
        paths = puna.split(name, out, max_size=max_size, max_tensors=max_tensors, progress=progress)
    write("".join(f"{path}\n" for path in paths))
