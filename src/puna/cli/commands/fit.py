from dataclasses import asdict
from typing import Any

import click

import puna
from puna.cli.flags import WithFlags, fit_flags, given
from puna.cli.progress import progress_bar
from puna.cli.tables import size, write_fields
from puna.cli.terminal import write_json


@click.command(cls=WithFlags, flags=fit_flags)
@click.argument("name", metavar="MODEL")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON, with sizes in bytes.")
def fit(name: str, as_json: bool, **values: Any) -> None:
    """Show the memory that a model needs, without loading it."""
    with progress_bar("Converting") as progress:
        plan = puna.fit(name, progress=progress, **given(values))
    if as_json:
        write_json(asdict(plan))
        return
    shrunk = f", cut from {plan.wanted_context} to fit" if plan.context < plan.wanted_context else ""
    write_fields(
        {
            "Available": size(plan.available),
            "Weights": size(plan.weights)
            + (", too much to hold: partly read from disk, slowly" if plan.mapped else ""),
            "Scratch": size(plan.scratch),
            "Cache": f"{size(plan.cache)} for a full context; it grows with use, to at most {size(plan.cache_budget)}",
            "Context": f"{plan.context} tokens{shrunk}",
        }
    )
    for gpu in plan.gpus:
        experts = f", the experts of {gpu.expert_layers}" if gpu.expert_layers else ""
        sizes = f"{size(gpu.weights)} of weights, {size(gpu.scratch)} of scratch and {size(gpu.cache)} of cache"
        write_fields({"GPU": f"{gpu.name}: {gpu.layers} layers{experts}; {sizes}, in {size(gpu.available)}"})
