from collections.abc import Sequence

import click

from puna.cli.tables import amount, relative, write_table


@click.command()
@click.argument("prefix", default="")
def list(prefix: str) -> None:
    """List the stored models and converted folders, or those whose names begin with PREFIX."""
    from puna import store
    from puna.cli import client

    models: Sequence[client.Listed | store.StoredModel | store.conversions.Conversion]
    models = client.models() if client.is_named() else [*store.models(), *store.conversions.listed()]
    rows = [
        [model.name, model.digest[:12], amount(model.size), relative(model.modified), model.origin]
        for model in models
        if store.names.begins_with(model.name, prefix)
    ]
    write_table([["NAME", "ID", "SIZE", "MODIFIED", "FOLDER"], *rows])
