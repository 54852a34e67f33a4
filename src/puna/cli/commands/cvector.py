from pathlib import Path
from typing import Any

import click

import puna
from puna.cli.flags import FILE, WithFlags, given, measuring_flags
from puna.cli.progress import progress_bar
from puna.cli.terminal import read_text
from puna.files import check_output


@click.command(cls=WithFlags, flags=measuring_flags)
@click.argument("name", metavar="MODEL")
@click.argument("positive", type=FILE)
@click.argument("negative", type=FILE)
@click.option("--output", "-o", required=True, metavar="OUT.gguf", help="The file to write.")
@click.option("--method", type=click.Choice(["pca", "mean"]), help="How differences become one direction. [pca]")
def cvector(name: str, positive: str, negative: str, output: str, **values: Any) -> None:
    """Make a control vector from two files of prompts that pair up.

    Each line is a prompt, in which \\n stands for a line break.
    """
    check_output(Path(output), [Path(positive), Path(negative)])
    with progress_bar("Measuring") as progress:
        puna.control_vector(name, _prompts(positive), _prompts(negative), output, progress=progress, **given(values))


def _prompts(path: str) -> list[str]:
    return [line.replace("\\n", "\n") for line in read_text(path).split("\n") if line.strip()]
