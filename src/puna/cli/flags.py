"""Flags for load settings and generation options."""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import click

import puna
from puna.cli.progress import progress_bar
from puna.cli.terminal import read_text

if TYPE_CHECKING:
    from puna.store import ModelSource

FILE = click.Path(exists=True, dir_okay=False)
insecure_flag = click.option("--insecure", is_flag=True, help="Speak plain HTTP to the registry in the name.")


class WithFlags(click.Command):
    """A command with more flags, which are made only when it is used: their structs are slow to import."""

    def __init__(self, *arguments: Any, flags: Callable[[], list[click.Option]], **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._make = flags

    @cached_property
    def _flags(self) -> list[click.Option]:
        return self._make()

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *self._flags]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Among so many flags, one that begins as the unknown one does is a better guess than click's."""
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            longer = [name for flag in self.get_params(ctx) for name in flag.opts if name.startswith(error.option_name)]
            raise click.NoSuchOption(error.option_name, None, longer or error.possibilities, ctx) from None


def setting_flags(wanted: Callable[[str], bool] = lambda name: True) -> list[click.Option]:
    """The keywords of `puna.load`."""
    from puna.cli.struct_flags import struct_flags
    from puna.engine.settings import Settings

    sizes = {
        "memory": click.Option(
            ["--memory"], type=parse_size, metavar="SIZE", help="The most to use, such as 6G or 500M."
        ),
        "gpu_memory": click.Option(["--gpu-memory"], type=parse_size, metavar="SIZE", help="The same for each GPU."),
    }
    flags = [
        *(sizes.get(flag.name or "", flag) for flag in struct_flags(Settings)),
        click.Option(["--draft"], metavar="MODEL", help="A small model of the same vocabulary, to guess ahead."),
        click.Option(
            ["adapters", "--adapter", "--lora", "--control-vector"],
            type=scaled,
            multiple=True,
            metavar="PATH[:SCALE[:FIRST-LAST]]",
            help="A LoRA adapter, or a control vector and its layers. Repeatable.",
        ),
        click.Option(["--chat-template"], metavar="NAME|FILE", help="A template to use instead of the model's."),
        click.Option(["--projector"], type=FILE, help="The mmproj file for images, if it is not beside the model."),
        click.Option(["--cluster"], metavar="ADDRESS", help="Run on Ray: the head's HOST:PORT, auto, or local."),
        click.Option(
            ["--replicas"], type=click.IntRange(min=1), help="Copies of the model. [one a node, or 1 with --stages]"
        ),
        click.Option(
            ["--stages"], type=click.IntRange(min=1), help="Split each copy by layers over so many nodes. [1]"
        ),
    ]
    return [flag for flag in flags if wanted(str(flag.name))]


def scaled(text: str) -> dict[str, Any]:
    """The fields of a `puna.Adapter`. A path that exists is taken whole, whatever colons it has."""
    found = re.fullmatch(r"(.+?):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?::(\d{1,9})-(\d{1,9}))?", text, re.DOTALL)
    if not found or os.path.exists(text):
        return {"path": text}
    return {"path": found[1], "scale": float(found[2]), "layers": found[3] and (int(found[3]), int(found[4]))}


def measuring_flags() -> list[click.Option]:
    """The settings that matter where a model only reads."""
    unused = ("context", "speculate", "draft", "chat_template", "projector", "image_tokens")
    return setting_flags(lambda name: name not in unused)


def option_flags() -> list[click.Option]:
    """The options of a generation."""
    from puna.cli.struct_flags import struct_flags
    from puna.engine.options import Options

    return struct_flags(Options)


def structure_flags() -> list[click.Option]:
    """The options of docs/structured.md. Each @FILE stands for that file's text."""

    def flag(names: str, help: str, **more: Any) -> click.Option:
        return click.Option([names], default=None, help=help, **more)

    return [
        flag(
            "--schema",
            'A JSON schema for the answer, or "json" for any object.',
            type=parse_schema,
            metavar="JSON|@FILE",
        ),
        flag("--regex", "A regular expression for the whole answer."),
        flag("--grammar", "A GBNF grammar for the answer.", type=_text, metavar="GBNF|@FILE"),
        flag("--suffix", "With --raw, fill in the text between the prompt and this.", type=_text, metavar="TEXT|@FILE"),
        flag(
            "--tools", "A list of tools in OpenAI's form. Calls are shown, not run.", type=_json, metavar="JSON|@FILE"
        ),
        flag("--tool-choice", "auto, none, required or a tool's name. [auto]"),
        flag("--parallel-tool-calls/--no-parallel-tool-calls", "Allow several calls in a reply. [on]"),
        flag("--reasoning/--no-reasoning", "Whether the model reasons first. [if it can]"),
        flag("--reasoning-budget", "The most tokens of reasoning.", type=int),
        flag("--reasoning-message", "Ends reasoning that has spent its budget."),
        flag("--template-variables", "An object of values for the chat template.", type=_json, metavar="JSON|@FILE"),
    ]


def _text(value: str) -> str:
    return read_text(str(FILE.convert(value[1:], None, None))) if value.startswith("@") else value


def _json(value: str) -> Any:
    text = _text(value)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{value[1:] if value.startswith('@') else 'it'} is not JSON: {error}") from error


def parse_schema(value: str) -> Any:
    if value.lower() == "json":
        return "json"
    schema = _json(value)
    return True if schema == {} else schema  # the empty one would look like a flag that was not given


def given(values: Mapping[str, Any], flags: list[click.Option] | None = None) -> dict[str, Any]:
    """The values that were set, of all flags or of some. The rest are left to the model and to puna."""
    names = values if flags is None else [str(flag.name) for flag in flags]
    return {name: values[name] for name in names if values.get(name) not in (None, (), {})}


def load(name: "str | ModelSource", values: Mapping[str, Any]) -> "puna.Model":
    settings = given(values, setting_flags())
    with progress_bar("Preparing") as progress:
        return puna.load(name, progress=progress, **settings)


def parse_size(text: str) -> int:
    if not (parts := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.upper())):
        raise ValueError(f"{text!r} is not a size such as 6G or 500M")
    return int(float(parts[1]) * 1024 ** " KMGT".index(parts[2] or " "))
