import os
import signal
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import click

from puna.cli.launching.agents import AGENTS, find_program
from puna.cli.terminal import note


@click.command()
@click.argument("agent", metavar="AGENT", type=click.Choice(list(AGENTS), case_sensitive=False))
@click.argument("arguments", metavar="[-- ARGUMENTS]", nargs=-1)
@click.option("--model", "-m", required=True, metavar="MODEL", help="The model that the agent is to use.")
@click.option("--context", type=click.IntRange(min=1), help="Start a server with this context, even if one is running.")
def launch(agent: str, arguments: tuple[str, ...], model: str, context: int | None) -> None:
    """Run a coding agent with a local model. AGENT is claude, codex, opencode or aider, and gets the ARGUMENTS.

    It uses your running server, or else one that lasts as long as the agent. The agent's configuration is not changed.
    """
    from puna.cli.launching.servers import serving

    program = find_program(agent)
    with tempfile.TemporaryDirectory(prefix="puna-") as folder, serving(model, context, Path(folder)) as endpoint:
        if endpoint.context < (least := AGENTS[agent].least_context):
            note(f"Warning: the model has a context of {endpoint.context} tokens, and {agent} works best with {least}.")
        setup = AGENTS[agent].set_up(endpoint, Path(folder))
        environment = os.environ | _without_proxy(endpoint.url) | setup.environment
        status = _run([program, *setup.arguments, *arguments], environment)
    raise click.exceptions.Exit(status if status >= 0 else 128 - status)


def _without_proxy(url: str) -> dict[str, str]:
    """A proxy cannot reach this machine's loopback, and should not see the code."""
    listed = os.environ.get("NO_PROXY") or os.environ.get("no_proxy")
    return dict.fromkeys(["NO_PROXY", "no_proxy"], ",".join(filter(None, [listed, urlsplit(url).hostname])))


def _run(command: list[str], environment: dict[str, str]) -> int:
    """Ctrl-C reaches the agent from the terminal, and it decides what that means."""
    usual = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        with subprocess.Popen(command, env=environment) as agent:
            try:
                return agent.wait()
            finally:
                agent.terminate()
    finally:
        signal.signal(signal.SIGINT, usual)
