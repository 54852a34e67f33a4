import click

from puna.cli.jobs import insecure_flag, showing_progress


@click.command()
@click.argument("name", metavar="MODEL")
@insecure_flag
def push(name: str, insecure: bool) -> None:
    """Upload a model to the Ollama registry in its name."""
    from puna import store
    from puna.cli import client

    with showing_progress() as progress:
        if client.is_named():
            client.push(name, progress, insecure)
        else:
            store.push(name, progress=progress, insecure=insecure, any_host=True)
