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
    """A command with more flags, which are made only when it is used: their tables take time to import."""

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
    from puna.options.loading import LoadKeywords

    return _flags_of([LoadKeywords], wanted)


def fit_flags() -> list[click.Option]:
    from puna.options.loading import FitKeywords

    return _flags_of([FitKeywords], lambda name: True)


def _flags_of(tables: list[type], wanted: Callable[[str], bool]) -> list[click.Option]:
    from puna.cli.table_flags import flag_for
    from puna.options.table import rows

    options = {name: option for table in tables for name, option in rows(table).items()}
    return [flag_for(option, options, **_SYNTAX.get(name, {})) for name, option in options.items() if wanted(name)]


def scaled(text: str) -> dict[str, Any]:
    """The fields of a `puna.Adapter`. A path that exists is taken whole, whatever colons it has."""
    found = re.fullmatch(r"(.+?):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?::(\d{1,9})-(\d{1,9}))?", text, re.DOTALL)
    if not found or os.path.exists(text):
        return {"path": text}
    return {"path": found[1], "scale": float(found[2]), "layers": found[3] and (int(found[3]), int(found[4]))}


def measuring_flags() -> list[click.Option]:
    """The settings that matter where a model only prefills, and generates nothing."""
    unused = ("context", "speculate", "draft", "chat_template", "projector", "image_tokens")
    return setting_flags(lambda name: name not in unused)


def option_flags() -> list[click.Option]:
    """The options of a generation."""
    from puna.options.generation import ChatKeywords, GenerateKeywords

    return _flags_of([ChatKeywords, GenerateKeywords], lambda name: name not in _WITHOUT_FLAGS)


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


# `puna run` has --image instead of `images`, and the others have no use in one command.
_WITHOUT_FLAGS = ("images", "cache_salt", "strict", "middle", "files")
# The flags whose values have a syntax of their own. Each @FILE stands for that file's text.
_SYNTAX: dict[str, dict[str, Any]] = {
    **{name: {"type": parse_size, "metavar": "SIZE (6G, 500M)"} for name in ("memory", "gpu_memory")},
    **{name: {"type": _json, "metavar": "JSON|@FILE"} for name in ("tools", "template_variables")},
    **{name: {"type": click.IntRange(min=1)} for name in ("replicas", "stages")},
    "schema": {"type": parse_schema, "metavar": "JSON|@FILE"},
    "grammar": {"type": _text, "metavar": "GBNF|@FILE"},
    "suffix": {"type": _text, "metavar": "TEXT|@FILE"},
    "draft": {"metavar": "MODEL"},
    "chat_template": {"metavar": "NAME|FILE"},
    "projector": {"type": FILE},
    "cluster": {"metavar": "ADDRESS"},
    "adapters": {
        "names": ["adapters", "--adapter", "--lora", "--control-vector"],
        "type": scaled,
        "multiple": True,
        "metavar": "PATH[:SCALE[:FIRST-LAST]]",
    },
}
