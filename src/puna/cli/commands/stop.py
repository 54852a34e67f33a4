import click


@click.command()
@click.argument("name", metavar="MODEL")
def stop(name: str) -> None:
    """Have the server at OLLAMA_HOST unload a model."""
    from puna.cli import client

    client.unload(name)
