import json
from typing import Any

import click

import puna
from puna.cli.progress import progress_bar


@click.command()
@click.argument("name", metavar="MODEL")
@click.argument("out", metavar="OUT.gguf")
@click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="A key to set. Repeatable.")
@click.option("--remove", multiple=True, metavar="KEY", help="A key to remove. Repeatable.")
@click.option("--chat-template", metavar="NAME|FILE", help="The chat template to store.")
def edit(name: str, out: str, pairs: tuple[str, ...], remove: tuple[str, ...], chat_template: str | None) -> None:
    """Copy a model with other metadata.

    A key that the model has keeps its type. A new key's value is read as JSON, or else as text.
    """
    texts = {key: text for key, sign, text in (pair.partition("=") for pair in pairs) if sign}
    if len(texts) < len(pairs):
        raise click.BadParameter("write it as KEY=VALUE, and give each key once", param_hint="--set")
    with progress_bar("Writing") as progress:
        present = puna.show(name, progress=progress).metadata
        values = {key: text if key in present else _value(text) for key, text in texts.items()}
        puna.edit(name, out, set=values, remove=remove, chat_template=chat_template, progress=progress)


def _value(text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return text if value is None or isinstance(value, dict) else value
