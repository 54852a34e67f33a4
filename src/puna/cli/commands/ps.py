import click

from puna.cli.tables import amount, relative, write_table


@click.command()
@click.argument("prefix", default="")
def ps(prefix: str) -> None:
    """List the models that the server at OLLAMA_HOST has loaded."""
    from puna.cli import client
    from puna.store import names

    rows = [
        [m.name, m.digest[:12], amount(m.size), m.processor, str(m.context_length), relative(m.expires_at.astimezone())]
        for m in client.running()
        if names.begins_with(m.name, prefix)
    ]
    write_table([["NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL"], *rows])
