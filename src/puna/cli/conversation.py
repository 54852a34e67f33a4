"""The interactive chat."""

import re
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from puna.cli.replies import Printer
from puna.cli.terminal import note
from puna.errors import ContextError
from puna.files import home

if TYPE_CHECKING:
    from puna import Piece

Turns = list[dict[str, str]]
Ask = Callable[[Turns], Generator["Piece", None, None]]

_QUOTES = '"""'
_HELP = (
    f"Enter sends. Alt-Enter starts a new line; so does Enter between {_QUOTES} and {_QUOTES}.",
    "Ctrl-C stops a reply. /clear forgets the conversation. /bye or Ctrl-D leaves.",
)


def converse(ask: Ask, printer: Callable[[], Printer]) -> None:
    turns: Turns = []
    note("Send a message, or /help.")
    for message in _messages():
        match message.lower().strip():
            case "/bye" | "/exit" | "/quit":
                return
            case "/clear":
                turns = []
                note("The conversation is forgotten.")
            case "/help" | "/?":
                for line in _HELP:
                    note(line)
            case word if re.fullmatch(r"/\w+", word):
                note(f"{word} is not a command; see /help.")
            case _:
                turns = _exchange(turns, message, ask, printer())


def _exchange(earlier: Turns, message: str, ask: Ask, printer: Printer) -> Turns:
    """The conversation after one more message. If nothing of a reply comes, it stays as it was."""
    kept, question = earlier, {"role": "user", "content": message}
    try:
        while True:
            try:
                pieces = ask([*kept, question])
                break
            except ContextError:
                if not kept:
                    raise
                # Half goes at once, which leaves room for replies and keeps the cache of use for the next turns.
                kept = kept[len(kept) - len(kept) // 4 * 2 :]
        if lost := len(earlier) - len(kept):
            note(f"The conversation outgrew the context, so its first {lost} messages are forgotten.")
        printer.stream(pieces)
    except ContextError as error:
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


def _history() -> History:
    path = home() / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError as error:
        note(f"Your messages will not be kept in {path}: {error.strerror}.")
        return InMemoryHistory()
    return FileHistory(path)
