from datetime import datetime

import click
import msgspec

from puna.cli.client import ask
from puna.cli.jobs import amount, relative, write_table


class _Running(msgspec.Struct):
    name: str
    digest: str
    size: int
    expires_at: datetime
    size_vram: int = 0
    context_length: int = 0

    @property
    def processor(self) -> str:
        share = round(100 * self.size_vram / max(1, self.size))
        return {0: "100% CPU", 100: "100% GPU"}.get(share, f"{100 - share}%/{share}% CPU/GPU")


class _Answer(msgspec.Struct):
    models: list[_Running]


@click.command()
@click.argument("prefix", default="")
def ps(prefix: str) -> None:
    """List the models that the server at OLLAMA_HOST has loaded."""
    rows = [
        [m.name, m.digest[:12], amount(m.size), m.processor, str(m.context_length), relative(m.expires_at.astimezone())]
        for m in ask("/api/ps", _Answer).models
        if m.name.lower().startswith(prefix.lower())
    ]
    write_table([["NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL"], *rows])
