import click

from puna.cli.flags import insecure_flag
from puna.cli.progress import progress_steps


@click.command()
@click.argument("name", metavar="MODEL")
@insecure_flag
def pull(name: str, insecure: bool) -> None:
    """Download a model from Hugging Face or an Ollama registry, or bring it up to date."""
    from puna import store
    from puna.cli import client

    with progress_steps() as progress:
        if client.is_named():
            client.pull(name, progress, insecure)
        else:
            store.pull(name, progress=progress, insecure=insecure, any_host=True)
