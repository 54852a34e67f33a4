import click


@click.command()
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Remove models. Those in Ollama's or Hugging Face's folders are never touched."""
    from puna import store

    for name in names:
        store.delete(name)
        click.echo(f"deleted '{name}'")
