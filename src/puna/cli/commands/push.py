import click

from puna.cli.flags import insecure_flag
from puna.cli.progress import progress_steps


@click.command()
@click.argument("name", metavar="MODEL")
@insecure_flag
def push(name: str, insecure: bool) -> None:
    """Upload a model to the Ollama registry in its name."""
    from puna import store
    from puna.cli import client

    with progress_steps() as progress:
        if client.is_named():
            client.push(name, progress, insecure)
        else:
            store.push(name, progress=progress, insecure=insecure, any_host=True)
