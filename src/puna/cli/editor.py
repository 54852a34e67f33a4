"""The chat's line editor, and its history."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from puna.cli.terminal import note
from puna.files import home

QUOTES = '"""'

_OPENING = re.compile(rf"\s*(?:/set\s+system\s+)?{QUOTES}", re.IGNORECASE)


class Editor:
    """Gives each entry that is not blank, until the input ends. `records` says whether entries are kept on disk."""

    def __init__(self) -> None:
        self.records = os.environ.get("OLLAMA_NOHISTORY", "").lower() in ("", "0", "f", "false")

    def __iter__(self) -> Iterator[str]:
        prompt = PromptSession[str](
            ">>> ", multiline=True, prompt_continuation="... ", key_bindings=_keys(), history=_History(self)
        )
        while True:
            try:
                text = prompt.prompt()
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
            if text.strip():
                yield text


def unquoted(text: str) -> str:
    """What is between triple quotes, if they surround it."""
    inner = text.strip()
    if len(inner) >= 2 * len(QUOTES) and inner.startswith(QUOTES) and inner.endswith(QUOTES):
        return inner[len(QUOTES) : -len(QUOTES)].strip("\n")
    return text


def is_open(text: str) -> bool:
    """Whether triple quotes are still to be closed. Pairs of them inside, such as a docstring's, close nothing."""
    if not (opening := _OPENING.match(text)):
        return False
    rest = text[opening.end() :].rstrip(" \t")
    if rest.endswith(f"\n{QUOTES}"):
        return False
    return rest.count(QUOTES) % 2 == 0 or ("\n" in rest and not rest.rstrip().endswith(QUOTES))


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if is_open(buffer.text):
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class _History(FileHistory):
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._path = home() / "history"
        super().__init__(self._path)

    def load_history_strings(self) -> list[str]:
        with suppress(OSError):
            if self._editor.records:
                return list(super().load_history_strings())
        return []

    def store_string(self, string: str) -> None:
        """A full disk or a read-only home must not end the conversation."""
        if not self._editor.records:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
            super().store_string(string)
        except OSError as error:
            self._editor.records = False
            note(f"Your messages will not be kept in {self._path}: {error.strerror}.")
