"""The interactive chat."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from puna.cli.asking import SETTINGS, Asker, Turns
from puna.cli.terminal import note
from puna.errors import ContextError, RequestError
from puna.files import home

_QUOTES = '"""'
_HELP = (
    f"Enter sends. Alt-Enter starts a new line; so does Enter between {_QUOTES} and {_QUOTES}.",
    "/image PATH adds an image to the next message.",
    f"/set takes {SETTINGS}.",
    "Ctrl-C stops a reply. /clear forgets the conversation. /bye or Ctrl-D leaves.",
)


def converse(asker: Asker, first_images: Sequence[Path] = ()) -> None:
    turns: Turns = []
    images = list(first_images)
    note("Send a message, or /help.")
    for message in _messages():
        match message.lower().strip():
            case "/bye" | "/exit" | "/quit":
                return
            case "/clear":
                turns, images = [], []
                note("The conversation is forgotten.")
            case "/help" | "/?":
                for line in _HELP:
                    note(line)
            case word if word.split()[0] == "/image":
                images += _image(message.strip()[len("/image") :].strip())
            case word if word.split()[0] == "/set":
                _set(asker, message.strip()[len("/set") :])
            case word if re.fullmatch(r"/\w+|/(show|load|save) .*", word):  # those three are Ollama's
                note(f"{word.split()[0]} is not a command; see /help.")
            case _:
                question, images = {"role": "user", "content": message, "images": images}, []
                turns = _exchange(turns, question, asker)


def _set(asker: Asker, setting: str) -> None:
    try:
        asker.set(setting)
    except RequestError as error:
        note(f"Not set: {error}.")
    else:
        note("Set.")


def _image(name: str) -> list[Path]:
    """Terminals quote or escape the name of a file that is dropped on them."""
    names = [name]
    with suppress(ValueError):
        names.append(" ".join(shlex.split(name)))
    found = [Path(path) for path in map(os.path.expanduser, names) if os.path.isfile(path)][:1]
    note("It goes with the next message." if found else f"There is no file {name!r}; write /image and a path.")
    return found


def _exchange(earlier: Turns, question: dict[str, Any], asker: Asker) -> Turns:
    """The conversation after one more message. If nothing of a reply comes, it stays as it was."""
    kept, printer = earlier, asker.printer()
    try:
        while True:
            try:
                pieces = asker.stream([*kept, question])
                break
            except ContextError:
                if not kept:
                    raise
                # Half goes at once, which leaves room for replies and keeps the cache of use for the next turns.
                kept = kept[len(kept) - len(kept) // 4 * 2 :]
        if lost := len(earlier) - len(kept):
            note(f"The conversation outgrew the context, so its first {lost} messages are forgotten.")
        printer.stream(pieces)
    except RequestError as error:
        note(f"Not sent: {error}.")
        return earlier
    except KeyboardInterrupt:
        note("Stopped.")
        if not printer.text:
            return earlier
    return [*kept, question, {"role": "assistant", "content": printer.text}]


def _messages() -> Iterator[str]:
    session = PromptSession[str](
        ">>> ", multiline=True, prompt_continuation="... ", key_bindings=_keys(), history=_history()
    )
    while True:
        try:
            text = session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if text.startswith(_QUOTES) and text.rstrip().endswith(_QUOTES):
            text = text.rstrip()[len(_QUOTES) : -len(_QUOTES)].strip("\n")
        if text.strip():
            yield text


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.startswith(_QUOTES) and buffer.text.count(_QUOTES) % 2:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class _Kept(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError):  # a full disk must not end the conversation
            super().store_string(string)


def _history() -> History:
    if os.environ.get("OLLAMA_NOHISTORY", "").lower() not in ("", "0", "f", "false"):
        return InMemoryHistory()
    path = home() / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError as error:
        note(f"Your messages will not be kept in {path}: {error.strerror}.")
        return InMemoryHistory()
    return _Kept(path)
