import click

from puna.cli.jobs import amount, relative, write_table


@click.command()
@click.argument("prefix", default="")
def list(prefix: str) -> None:
    """List the models on this machine, or those whose names begin with PREFIX."""
    from puna import store

    rows = [
        [model.name, model.digest[:12], amount(model.size), relative(model.modified), model.origin]
        for model in store.models()
        if model.name.lower().startswith(prefix.lower())
    ]
    write_table([["NAME", "ID", "SIZE", "MODIFIED", "FOLDER"], *rows])
