import click

from puna.cli.client import ask


@click.command()
@click.argument("name", metavar="MODEL")
def stop(name: str) -> None:
    """Have the server at OLLAMA_HOST unload a model."""
    ask("/api/generate", dict, {"model": name, "keep_alive": 0, "stream": False})
