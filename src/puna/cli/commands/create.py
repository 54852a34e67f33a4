from dataclasses import replace
from pathlib import Path

import click

from puna.cli.progress import progress_steps
from puna.cli.terminal import read_text


@click.command()
@click.argument("name", metavar="MODEL")
@click.option(
    "--file", "-f", type=click.Path(exists=True, dir_okay=False, allow_dash=True), help="The file to read. [Modelfile]"
)
@click.option("--quantize", "-q", default="", metavar="TYPE", help="A mix such as Q4_K_M, for weights of floats.")
@click.option("--draft-quantize", default="", metavar="TYPE", help="The same for the DRAFT.")
@click.option("--experimental", is_flag=True, hidden=True, expose_value=False)  # Ollama needs it for safetensors
def create(name: str, file: str | None, quantize: str, draft_quantize: str) -> None:
    """Make a model from a Modelfile or, if there is none, from the weights in this folder."""
    from puna import store
    from puna.cli import client

    path = Path(file or "Modelfile")
    text = read_text(str(path)) if file or path.exists() else "FROM ."
    with progress_steps() as progress:
        if client.is_named():
            recipe = store.recipe_of_modelfile(text, path.parent, client.upload, progress)
            client.create(name, replace(recipe, quantize=quantize, draft_quantize=draft_quantize), progress)
        else:
            store.create_from_modelfile(
                name, text, path.parent, quantize=quantize, draft_quantize=draft_quantize, progress=progress
            )
