import click

from puna.errors import ModelNotFoundError, RequestError


@click.command()
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Remove models, or what a folder was converted to. Only puna's own store is ever changed."""
    from puna.cli import client

    delete = client.delete if client.is_named() else _delete_here
    for name in names:
        delete(name)
        click.echo(f"deleted '{name}'")


def _delete_here(name: str) -> None:
    """A stored model comes first, since its Modelfile is often kept in a folder of the same name."""
    from puna import store

    try:
        store.delete(name)
    except (ModelNotFoundError, RequestError):
        if not store.conversions.remove(name):
            raise
