"""Finds the images whose paths a user has typed, or dropped on the terminal, in a message."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from puna.cli.terminal import note
from puna.errors import RequestError

_LONGEST_PATH = 1024  # characters
_MOST_STARTS = 32  # start positions tried for one path, which bounds the work for a long paste
_QUOTES = {"'": "'", '"': '"', "‘": "’", "“": "”"}

_CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)
# HEIC cannot be read, but saying so is better than an answer about a photo that the model never saw.
_END = re.compile(r"""\.(?:png|jpe?g|webp|gif|bmp|tiff?|avif|heic)(?![\w/\\-]|\.\w)(['"’”]?)""", re.ASCII | re.I)
# A path begins with a word or a quotation mark. One that was dropped may also follow other text without a space.
_START = re.compile(r"""(?<![^\s(\[<,'"‘“])\S|['"‘“]|(?<![\w/\\.~-])(?!//)(?:[~.]{0,2}[/\\]|[A-Z]:\\)""", re.ASCII)
_ROOTED = re.compile(r"""['"]?(?:[~.]{0,2}[/\\]|[A-Za-z]:\\|file://)""")


def attach(message: str, sees: bool) -> tuple[str, list[Path]]:
    """The message without the paths of images, and those images. What is between backticks stays text."""
    images: list[Path] = []
    texts: list[str] = []
    done = 0
    for start, end, path in _mentions(message):
        texts.append(message[done:start].rstrip(" \t") if message[end : end + 1] in " \n" else message[done:start])
        images.append(path)
        done = end
    if not images:
        return message, []
    if not sees:
        raise RequestError(
            f"this model cannot take images such as {images[0]}; use one that can, "
            "or put the path between backticks to send it as text"
        )
    for path in (images := list(dict.fromkeys(images))):
        note(f"Added the image {path}.")
    return "".join([*texts, message[done:]]).strip(), images


def spellings(typed: str) -> Iterator[str]:
    """The paths that a typed text may mean. Terminals quote or escape the name of a dropped file, or give its URL."""
    plain = typed[1:-1] if _QUOTES.get(typed[:1]) == typed[-1:] else typed
    yield os.path.expanduser(plain)
    with suppress(ValueError):
        (word,) = shlex.split(typed)
        yield os.path.expanduser(word)
    if plain.startswith(("file:///", "file://localhost/")):
        from urllib.request import url2pathname

        yield url2pathname(urlsplit(plain).path)


def named_file(typed: str) -> Path | None:
    return next((Path(name) for name in spellings(typed) if os.path.isfile(name)), None)


def _mentions(message: str) -> Iterator[tuple[int, int, Path]]:
    """Where each path begins and ends. A name may hold spaces, so the longest that exists is taken."""
    text = _CODE.sub(lambda code: "\n" * len(code[0]), message)
    done = 0
    for end in _END.finditer(text):
        earliest = max(done, end.start() - _LONGEST_PATH)
        earliest = max(earliest, text.rfind("\n", earliest, end.start()) + 1)
        starts = [found.start() for found in _START.finditer(text, earliest, end.start())][-_MOST_STARTS:]
        spans = dict.fromkeys((start, stop) for start in starts for stop in (end.end(), end.start(1)))
        for start, stop in spans:
            if path := named_file(text[start:stop]):
                yield start, stop, path
                done = stop
                break
        else:
            if missing := [start for start in starts if _ROOTED.match(text, start)]:
                note(f"There is no file {text[missing[-1] : end.start(1)]}, so its name goes as text.")
            done = end.end()
