"""The flags of `ollama run`, in terms of puna's own."""

import os
from collections.abc import Mapping
from typing import Any

import click

from puna.cli.flags import WithFlags, parse_schema
from puna.cli.progress import progress_steps
from puna.cli.terminal import note
from puna.errors import ModelNotFoundError

LEVELS = ("low", "medium", "high", "max")


class WithOllamaFlags(WithFlags):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """--think and --truncate take a value only after "=", so that they never swallow a word of the prompt."""
        end = args.index("--") if "--" in args else len(args)
        flags = [f"{word}=true" if word in ("--think", "--truncate") else word for word in args[:end]]
        return super().parse_args(ctx, flags + args[end:])


def ollama_flags() -> list[click.Option]:
    think = click.Choice(["true", "false", *LEVELS], case_sensitive=False)
    return [
        click.Option(["--format"], type=parse_schema, metavar="json|SCHEMA", help="The same as --schema."),
        click.Option(["--think"], type=think, help="Whether to reason, or how hard: --think or --think=VALUE."),
        click.Option(["--hidethinking"], is_flag=True, help="Do not show the reasoning."),
        click.Option(["--insecure"], is_flag=True, help="Pull an absent model over plain HTTP."),
        click.Option(["--truncate"], type=bool, help="--truncate=false refuses to cut a text that is to be embedded."),
        click.Option(["--dimensions"], type=int, help="Keep only so many first numbers of an embedding."),
        click.Option(["--keepalive"], metavar="DURATION", callback=_keep_alive, expose_value=False, hidden=True),
        click.Option(["--nowordwrap"], is_flag=True, help="Do not wrap a reply at words on a terminal."),
    ]


def translated(options: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with those that --format and --think stand for."""
    format = values["format"]
    think = values["think"]
    more = dict[str, Any]()
    if (format is not None and "schema" in options) or (think and "reasoning" in options):
        raise click.UsageError("--format is --schema and --think is --reasoning; give only one of a pair")
    if format is not None:
        more["schema"] = format
    if think:
        more |= thinking(think, options)
    return options | more


def thinking(level: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that "true", "false" or one of the levels stands for."""
    more: dict[str, Any] = {"reasoning": level != "false"}
    variables = options.get("template_variables", {})
    if level in LEVELS and isinstance(variables, dict):  # anything else is for the API to refuse
        more["template_variables"] = variables | {"reasoning_effort": level.replace("max", "high")}
    return more


def pull_insecurely(name: str) -> None:
    from puna import store

    try:
        if not os.path.exists(name):
            store.find(name)
    except ModelNotFoundError:
        with progress_steps() as progress:
            store.pull(name, progress=progress, insecure=True, any_host=True)


def _keep_alive(ctx: click.Context, flag: click.Parameter, text: str | None) -> None:
    from puna.server.durations import seconds

    if text is not None and seconds(text):
        note("--keepalive: the model stays loaded until this command ends, and no longer; `puna serve` can keep it.")
