import click


@click.command()
@click.argument("source")
@click.argument("destination")
def cp(source: str, destination: str) -> None:
    """Give a model a second name."""
    from puna import store
    from puna.cli import client

    copy = client.copy if client.is_named() else store.copy
    copy(source, destination)
    click.echo(f"copied '{source}' to '{destination}'")
