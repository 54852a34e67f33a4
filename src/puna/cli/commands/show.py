from typing import TYPE_CHECKING

import click

from puna.cli.jobs import write_table
from puna.cli.terminal import write

if TYPE_CHECKING:
    from puna.store import Description

_PREVIEW_LINES, _WIDEST_VALUE = 2, 80


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--license", is_flag=True, help="Show only the licence.")
@click.option("--modelfile", is_flag=True, help="Show a Modelfile that makes this model.")
@click.option("--parameters", is_flag=True, help="Show only the parameters.")
@click.option("--system", is_flag=True, help="Show only the system prompt.")
@click.option("--template", is_flag=True, help="Show only the template.")
@click.option("--verbose", "-v", is_flag=True, help="Also show the metadata and the tensors.")
def show(name: str, verbose: bool, **wanted: bool) -> None:
    """Describe a model."""
    from puna import store

    if sum(wanted.values()) > 1:
        raise click.UsageError("give only one of --license, --modelfile, --parameters, --system and --template")
    shown = store.show(name)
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
    tensors = [[tensor["name"], tensor["type"], str(tensor["shape"])] for tensor in shown.tensors]
    return {
        "Model": [[name, str(value)] for name, value in facts.items() if value],
        "Capabilities": [[capability] for capability in shown.capabilities],
        "Parameters": [line.split(None, 1) for line in shown.parameters.split("\n") if line],
        "Metadata": [[key, str(value)[:_WIDEST_VALUE]] for key, value in sorted(info.items()) if verbose],
        "Tensors": tensors if verbose else [],
        "System": _preview(model.system),
        "License": _preview("\n".join(model.licenses)),
    }


def _preview(text: str) -> list[list[str]]:
    lines = [[line] for line in text.splitlines() if line.strip()]
    return lines if len(lines) <= _PREVIEW_LINES else [*lines[:_PREVIEW_LINES], ["..."]]
