from pathlib import Path
from typing import Any

import click

import puna
from puna.cli.flags import WithFlags, given, measuring_flags
from puna.cli.progress import progress_bar
from puna.cli.terminal import note, read_text
from puna.files import check_output


@click.command(cls=WithFlags, flags=measuring_flags)
@click.argument("name", metavar="MODEL")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--output", "-o", required=True, metavar="OUT.gguf", help="The file to write.")
@click.option("--context", type=int, help="Tokens in a chunk. [512]")
@click.option("--chunks", type=int, help="Stop after so many.")
@click.option("--with-head", is_flag=True, help="Measure the output matrix too.")
@click.option("--parse-special", is_flag=True, help="The text may spell control tokens.")
def imatrix(name: str, file: str, output: str, **values: Any) -> None:
    """Measure an importance matrix on a text, for `puna quantize`."""
    check_output(Path(output), [] if file == "-" else [Path(file)])
    with progress_bar("Measuring") as progress:
        made = puna.imatrix(name, read_text(file), output, dataset=Path(file).name, progress=progress, **given(values))
    if unused := sum(int((entry.counts == 0).sum()) for entry in made.entries.values()):
        note(f"{unused} experts' matrices were never used; a longer or more varied text would reach more of them")
