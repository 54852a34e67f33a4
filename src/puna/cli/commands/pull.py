import click

from puna.cli.jobs import insecure_flag, showing_progress


@click.command()
@click.argument("name", metavar="MODEL")
@insecure_flag
def pull(name: str, insecure: bool) -> None:
    """Download a model from Hugging Face or an Ollama registry, or bring it up to date."""
    from puna import store
    from puna.cli import client

    with showing_progress() as progress:
        if client.is_named():
            client.pull(name, progress, insecure)
        else:
            store.pull(name, progress=progress, insecure=insecure, any_host=True)
