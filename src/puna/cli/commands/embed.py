from typing import Any

import click

from puna.cli.flags import WithFlags, load, setting_flags
from puna.cli.terminal import read_text, write_json

_OPTIONS = ("pooling", "normalize", "dimensions", "truncate", "prompt", "prompt_name")


@click.command(
    cls=WithFlags, flags=lambda: setting_flags(lambda name: name in ("threads", "context", "memory", "device"))
)
@click.argument("name", metavar="MODEL")
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@click.option("--pooling", type=click.Choice(["mean", "cls", "last", "none"]), help="By default, the model's own.")
@click.option("--normalize/--no-normalize", default=True, help="Scale each vector to length 1. [on]")
@click.option("--dimensions", type=int, help="Keep only so many first numbers of each vector.")
@click.option("--truncate", is_flag=True, help="Cut the end off a text that is too long, instead of refusing it.")
@click.option("--prompt", help="Put this before each text, in place of the model's default prompt.")
@click.option("--prompt-name", metavar="NAME", help="Use this one of the model's prompts, such as query.")
def embed(name: str, texts: tuple[str, ...], **values: Any) -> None:
    """Print a vector for each text, as a line of JSON.

    Without TEXT, each line of piped input that is not blank is a text.
    """
    options = {option: values.pop(option) for option in _OPTIONS}
    with load(name, values) as model:
        listed = list(texts) or [line for line in read_text().split("\n") if line.strip()]
        if not listed:
            raise click.ClickException("there is no text; give some as arguments or pipe them in, one a line")
        vectors = model.embed(listed, counts=True, **options)
    for index, (text, vector) in enumerate(zip(listed, vectors)):
        cut = {"dropped_tokens": vectors.truncated[index]} if index in vectors.truncated else {}
        write_json({"text": text, "embedding": vector.tolist()} | cut)
