import os
from typing import TYPE_CHECKING, Any

import click

import puna
from puna.cli.tables import amount, write_table
from puna.cli.terminal import write, write_json

if TYPE_CHECKING:
    from puna.cli.client import Shown
    from puna.store import StoredModel

Tables = dict[str, list[list[str]]]

_PREVIEW_LINES = 2
_PREVIEW_ITEMS = 8
_WIDEST_VALUE = 80
_TEMPLATE = "tokenizer.chat_template"


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--license", is_flag=True, help="Show only the licence.")
@click.option("--modelfile", is_flag=True, help="Show a Modelfile that makes this model.")
@click.option("--parameters", is_flag=True, help="Show only the parameters.")
@click.option("--system", is_flag=True, help="Show only the system prompt.")
@click.option("--template", is_flag=True, help="Show only the template.")
@click.option("--metadata", is_flag=True, help="Show only the metadata, with long values cut short.")
@click.option("--tensors", is_flag=True, help="Show only the tensors: type, shape with the row width first, and size.")
@click.option("--json", is_flag=True, help="Print all the metadata and the tensors as JSON.")
@click.option("--verbose", "-v", is_flag=True, help="Also show the metadata and the tensors.")
def show(name: str, verbose: bool, **wanted: bool) -> None:
    """Describe a stored model or a GGUF file."""
    from puna import store
    from puna.cli import client

    if len(parts := [part for part in wanted if wanted[part]]) > 1:
        raise click.UsageError(f"give only one of {', '.join(f'--{part}' for part in parts)}")
    part = next(iter(parts), None)
    is_file = os.path.isfile(name)
    if client.is_named() and not is_file:
        shown = client.show(name, verbose=part == "json")
        metadata = shown.model_info
        tensors = [[t["name"], t["type"], str(t["shape"])] for t in shown.tensors]
    else:
        model = store.as_stored(name) if is_file else store.find(name)
        shown = described(model, verbose=part == "json")
        file = puna.show(model.path)
        metadata = dict(file.metadata)
        tensors = [[key, t.type, str(list(t.shape[::-1])), amount(t.size)] for key, t in file.tensors.items()]
    tables = {"Metadata": [[key, _short(value)] for key, value in sorted(metadata.items())], "Tensors": tensors}

    if part == "json":
        template = {_TEMPLATE: metadata[_TEMPLATE]} if _TEMPLATE in metadata else {}
        write_json({"metadata": shown.model_info | template, "tensors": shown.tensors})
    elif part in ("metadata", "tensors"):
        write_table(tables[part.title()])
    elif part:
        text = getattr(shown, part)
        write(text and text.removesuffix("\n") + "\n")
    else:
        write_sections(shown, tables if verbose else {})


def described(model: "StoredModel", verbose: bool = False) -> "Shown":
    """A model of this machine, as a server would describe it."""
    import msgspec

    from puna import store
    from puna.cli import client

    return msgspec.convert(store.show(model, verbose=verbose).plain(), client.Shown, from_attributes=True)


def write_sections(shown: "Shown", tables: Tables) -> None:
    for title, rows in _sections(shown, tables).items():
        if rows:
            click.echo(f"  {title}")
            write_table(rows, "    ")
            click.echo()


def _sections(shown: "Shown", tables: Tables) -> Tables:
    info = shown.model_info
    architecture = info.get("general.architecture")
    facts = {
        "architecture": architecture,
        "parameters": shown.details.parameter_size,
        "context length": info.get(f"{architecture}.context_length"),
        "embedding length": info.get(f"{architecture}.embedding_length"),
        "quantization": shown.details.quantization_level,
        "requires": shown.requires,
    }
    return {
        "Model": [[name, str(value)] for name, value in facts.items() if value],
        "Capabilities": [[capability] for capability in shown.capabilities],
        "Parameters": [line.split(None, 1) for line in shown.parameters.split("\n") if line],
        **tables,
        "System": _preview(shown.system),
        "License": _preview(shown.license),
    }


def _short(value: Any) -> str:
    import numpy as np

    if isinstance(value, list | np.ndarray):
        more = f", ... of {len(value)}" if len(value) > _PREVIEW_ITEMS else ""
        return f"[{', '.join(map(_short, value[:_PREVIEW_ITEMS]))[:_WIDEST_VALUE]}{more}]"
    text = f"{value:.7g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _WIDEST_VALUE else text[:_WIDEST_VALUE] + "..."


def _preview(text: str) -> list[list[str]]:
    lines = [[line] for line in text.splitlines() if line.strip()]
    return lines if len(lines) <= _PREVIEW_LINES else [*lines[:_PREVIEW_LINES], ["..."]]
