"""Reading and writing text. Results go to standard output, and everything else to standard error."""

import json
import logging
import re
import sys
from pathlib import Path

import click

# Control characters but tab, line feed and carriage return, and the marks that reorder what a terminal shows.
_UNSAFE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Replace characters that could control a terminal by escapes such as \\x1b."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(message: object) -> str:
    return harmless(" ".join(str(message).split()))


def spelled_out(text: str) -> str:
    """Escape text for a terminal. This includes carriage returns, which could hide earlier text."""
    return harmless(text.replace("\r", "\\r"))


def write(text: str) -> None:
    """Write a model's text to standard output. It is escaped for pipes too, since many end at a terminal."""
    text = spelled_out(text) if sys.stdout.isatty() else harmless(text)
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()


def write_reasoning(text: str) -> None:
    click.secho(spelled_out(text), err=True, dim=True, nl=False)


def write_json(value: object) -> None:
    click.echo(json.dumps(value))


def note(message: object) -> None:
    click.secho(one_line(message), err=True, dim=True)


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.capitalize()}: {record.getMessage()}")


def interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_text(path: str = "-") -> str:
    """A file, or standard input."""
    from puna.files import read_user_text

    if path != "-":
        return read_user_text(Path(path))
    return "" if sys.stdin is None else read_user_text(sys.stdin.fileno())
