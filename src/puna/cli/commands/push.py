import click

from puna.cli.jobs import insecure_flag, showing_progress


@click.command()
@click.argument("name", metavar="MODEL")
@insecure_flag
def push(name: str, insecure: bool) -> None:
    """Upload a model to the Ollama registry in its name."""
    from puna import store

    with showing_progress() as progress:
        store.push(name, progress=progress, insecure=insecure, any_host=True)
