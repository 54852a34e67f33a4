from typing import Any

import click

from puna.cli.flags import WithFlags, load, setting_flags
from puna.cli.terminal import read_text, write_json


@click.command(
    cls=WithFlags, flags=lambda: setting_flags(lambda name: name in ("threads", "context", "memory", "device"))
)
@click.argument("name", metavar="MODEL")
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@click.option("--pooling", type=click.Choice(["mean", "cls", "last", "none"]), help="By default, the model's own.")
@click.option("--normalize/--no-normalize", default=True, help="Scale each vector to length 1. [on]")
@click.option("--dimensions", type=int, help="Keep only so many first numbers of each vector.")
def embed(
    name: str, texts: tuple[str, ...], pooling: Any, normalize: bool, dimensions: int | None, **values: Any
) -> None:
    """Print a vector for each text, as a line of JSON.

    Without TEXT, each line of piped input that is not blank is a text.
    """
    with load(name, values) as model:
        listed = list(texts) or [line for line in read_text().split("\n") if line.strip()]
        if not listed:
            raise click.ClickException("there is no text; give some as arguments or pipe them in, one a line")
        for text, vector in zip(
            listed, model.embed(listed, pooling=pooling, normalize=normalize, dimensions=dimensions)
        ):
            write_json({"text": text, "embedding": vector.tolist()})
