"""Reads and writes Ollama's Modelfiles."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from puna.errors import RequestError
from puna.store import parameters
from puna.store.manifest import MAX_TEXT
from puna.store.model import Directives, StoredModel

ROLES = ("system", "user", "assistant")

_TEXTS = ("template", "system", "renderer", "parser", "requires")
_COMMANDS = ("from", "parameter", *_TEXTS, "adapter", "message", "license", "draft")


@dataclass(frozen=True, kw_only=True)
class Modelfile(Directives):
    """`sources`, `adapters` and `draft` are paths or models' names, as they were written."""

    sources: list[str] = field(default_factory=list)
    adapters: list[str] = field(default_factory=list)
    draft: str = ""


def parse(text: str) -> Modelfile:
    """The text has plain line feeds. Of a command that takes one value, the last counts."""
    if len(text) > MAX_TEXT:
        raise RequestError(f"the Modelfile has more than {MAX_TEXT} characters; shorten it")
    fields: dict[str, Any] = {"sources": [], "adapters": [], "licenses": [], "messages": [], "parameters": {}}
    lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        if line.strip() and not line.lstrip().startswith("#"):
            try:
                _read_command(line.lstrip(), (following for _, following in lines), fields)
            except RequestError as error:
                raise RequestError(f"line {number} of the Modelfile: {error}") from error
    if not fields["sources"]:
        raise RequestError("the Modelfile has no FROM line; add one that names a model or a file")
    return Modelfile(**fields)


def _read_command(line: str, following: Iterator[str], fields: dict[str, Any]) -> None:
    command, rest = _split(line)
    if command not in _COMMANDS:
        raise RequestError(f"{command[:40]!r} is not one of {', '.join(_COMMANDS).upper()}")
    key, rest = _split(rest) if command in ("parameter", "message") else ("", rest)
    if not rest.strip():
        raise RequestError(f"{command.upper()} has no value on its line")
    value = _value(rest, following)
    if command == "parameter":
        typed = parameters.typed(key, value)
        if isinstance(typed, list):
            fields["parameters"].setdefault(key, []).extend(typed)
        else:
            fields["parameters"][key] = typed
    elif command == "message":
        if key not in ROLES:
            raise RequestError(f"a MESSAGE's role is one of {', '.join(ROLES)}, not {key[:40]!r}")
        fields["messages"].append({"role": key, "content": value})
    elif several := {"from": "sources", "adapter": "adapters", "license": "licenses"}.get(command):
        fields[several].append(value)
    else:
        fields[command] = value


def _split(text: str) -> tuple[str, str]:
    word, rest = [*text.split(None, 1), "", ""][:2]
    return word.lower(), rest


def _value(start: str, following: Iterator[str]) -> str:
    """A quoted value runs to the first line that ends in its quotes. There are no escapes."""
    if not start.startswith('"'):
        return start.strip()
    quotes = '"""' if start.startswith('"""') else '"'
    lines = [start.removeprefix(quotes)]
    while not lines[-1].rstrip().endswith(quotes):
        if (line := next(following, None)) is None:
            raise RequestError(f"no line ends with the {quotes} that would close this value")
        lines.append(line)
    return "\n".join(lines).rstrip().removesuffix(quotes)


def write(model: StoredModel) -> str:
    files = [("FROM", model.path), *(("FROM", path) for path in model.projectors)]
    files += [("ADAPTER", path) for path in model.adapters] + ([("DRAFT", model.draft)] if model.draft else [])
    commands = [(command, str(path.absolute())) for command, path in files]
    commands += [(name.upper(), getattr(model, name)) for name in _TEXTS if getattr(model, name)]
    for name, value in parameters.listed(model.parameters):
        commands.append((f"PARAMETER {name}", value if isinstance(value, str) else parameters.spelled(value)))
    commands += [("LICENSE", text) for text in model.licenses]
    commands += [(f"MESSAGE {message.get('role')}", str(message.get("content", ""))) for message in model.messages]
    lines = [f"# To build on this model, use: FROM {model.name}", ""]
    return "\n".join([*lines, *(f"{command} {_quoted(value)}" for command, value in commands), ""])


def _quoted(value: str) -> str:
    if value and value == value.strip() and "\n" not in value and not value.startswith('"'):
        return value
    if '"' not in value:
        return f'"{value}"'
    # Only a line that ends in three quotes cannot be written. A zero-width space keeps it from closing the value.
    return '"""' + re.sub(r'"""(?=[^\S\n]*\n)', '"""\u200b', value) + '"""'
