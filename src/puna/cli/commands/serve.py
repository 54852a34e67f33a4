import os
from typing import Any

import click

from puna.cli.flags import WithFlags, given, setting_flags


@click.command(cls=WithFlags, flags=setting_flags)
@click.argument("names", metavar="[MODEL]...", nargs=-1)
@click.option("--alias", metavar="NAME", help="Offer the first MODEL under this name.")
@click.option("--host", help="The address to listen on. [OLLAMA_HOST's, or 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), help="0 takes any that is free. [OLLAMA_HOST's, or 11434]")
@click.option(
    "--api-key",
    "api_keys",
    multiple=True,
    metavar="KEY",
    help="Requests must carry this key. Repeat it for several, each with a cache of its own. [PUNA_API_KEY's]",
)
@click.option("--admin-key", envvar="PUNA_ADMIN_KEY", show_envvar=True, help="The key that may also manage models.")
@click.option("--allow-host", "hosts", multiple=True, metavar="PATTERN", help="Another name of this server.")
@click.option("--allow-origin", "origins", multiple=True, metavar="PATTERN", help="A web site that may call it.")
@click.option(
    "--keep-alive", envvar="OLLAMA_KEEP_ALIVE", default="5m", help="How long an idle model stays; -1 is for ever. [5m]"
)
@click.option(
    "--max-requests",
    envvar="OLLAMA_MAX_QUEUE",
    type=click.IntRange(min=1),
    default=512,
    help="The most that run or wait. [512]",
)
@click.option("--drain", type=click.IntRange(min=1), default=60, help="Seconds to finish requests after SIGTERM. [60]")
def serve(
    names: tuple[str, ...],
    alias: str | None,
    host: str | None,
    port: int | None,
    api_keys: tuple[str, ...],
    admin_key: str | None,
    hosts: tuple[str, ...],
    origins: tuple[str, ...],
    keep_alive: str,
    max_requests: int,
    drain: int,
    **values: Any,
) -> None:
    """Serve the APIs of OpenAI, Anthropic, Ollama and llama-server, and a chat page.

    Each MODEL is offered under the name given, beside those in the store. A model is loaded when it is first asked for.
    """
    from puna.cli.client import server_address
    from puna.server import durations, http_server
    from puna.server.guards import Guards, listed_keys

    _, usual_host, usual_port = server_address()
    listed = [origin.strip() for origin in os.environ.get("OLLAMA_ORIGINS", "").split(",") if origin.strip()]
    keys = list(filter(None, api_keys)) if api_keys else listed_keys(os.environ.get("PUNA_API_KEY", ""))
    http_server.serve(
        names,
        alias=alias,
        host=host or usual_host,
        port=usual_port if port is None else port,
        guards=Guards(api_keys=keys, admin_key=admin_key, hosts=hosts, origins=[*origins, *listed]),
        settings=given(values),
        keep_alive=durations.seconds(keep_alive),
        max_requests=max_requests,
        drain=drain,
    )
