import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import puna
from puna.cli.jobs import amount, write_table
from puna.cli.terminal import write, write_json

if TYPE_CHECKING:
    from puna.store import Description

_PREVIEW_LINES, _PREVIEW_ITEMS, _WIDEST_VALUE = 2, 8, 80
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
    from puna.store.cache import model_of

    if sum(wanted.values()) > 1:
        raise click.UsageError(f"give only one of {', '.join(f'--{part}' for part in wanted if wanted[part])}")
    model = model_of(name, [Path(name).absolute()], []) if os.path.isfile(name) else store.find(name)
    shown = store.show(model, verbose=wanted["json"])
    if wanted["json"]:
        template = puna.show(model.path).metadata.get(_TEMPLATE)
        write_json(
            {"metadata": shown.model_info | ({_TEMPLATE: template} if template else {}), "tensors": shown.tensors}
        )
        return
    if wanted["metadata"] or wanted["tensors"]:
        write_table(_tables(model.path)["Metadata" if wanted["metadata"] else "Tensors"])
        return
    texts = {
        "license": "\n".join(shown.model.licenses),
        "modelfile": shown.modelfile,
        "parameters": shown.parameters,
        "system": shown.model.system,
        "template": shown.template,
    }
    if chosen := [text for part, text in texts.items() if wanted[part]]:
        write(chosen[0].removesuffix("\n") + "\n" if chosen[0] else "")
        return
    for title, rows in _sections(shown, verbose).items():
        if rows:
            click.echo(f"  {title}")
            write_table(rows, "    ")
            click.echo()


def _sections(shown: "Description", verbose: bool) -> dict[str, list[list[str]]]:
    model, info = shown.model, shown.model_info
    architecture = info["general.architecture"]
    facts = {
        "architecture": architecture,
        "parameters": model.details.parameter_size,
        "context length": info.get(f"{architecture}.context_length"),
        "embedding length": info.get(f"{architecture}.embedding_length"),
        "quantization": model.details.quantization_level,
        "requires": model.requires,
    }
    return {
        "Model": [[name, str(value)] for name, value in facts.items() if value],
        "Capabilities": [[capability] for capability in shown.capabilities],
        "Parameters": [line.split(None, 1) for line in shown.parameters.split("\n") if line],
        **(_tables(model.path) if verbose else {}),
        "System": _preview(model.system),
        "License": _preview("\n".join(model.licenses)),
    }


def _tables(path: Path) -> dict[str, list[list[str]]]:
    file = puna.show(path)
    return {
        "Metadata": [[key, _short(value)] for key, value in sorted(file.metadata.items())],
        "Tensors": [[name, t.type, str(list(t.shape[::-1])), amount(t.size)] for name, t in file.tensors.items()],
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
