import click


@click.command()
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Remove models. Those in Ollama's or Hugging Face's folders are never touched."""
    from puna import store
    from puna.cli import client

    delete = client.delete if client.is_named() else store.delete
    for name in names:
        delete(name)
        click.echo(f"deleted '{name}'")
