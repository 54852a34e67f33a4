"""The interactive chat."""

import re
import shlex
from dataclasses import replace
from typing import Any

import click

from puna.cli.asking import Asker, Turns
from puna.cli.attachments import named_file
from puna.cli.commands.list import list as list_models
from puna.cli.commands.show import described, write_sections
from puna.cli.editor import QUOTES, Editor, unquoted
from puna.cli.ollama_flags import LEVELS, thinking
from puna.cli.session import Session
from puna.cli.terminal import note, write
from puna.errors import PunaError, RequestError

_SETTINGS = (
    "system TEXT, parameter NAME VALUE, [no]think, format json, noformat, [no]wordwrap, [no]history, verbose or quiet"
)
_PARTS = ("info", "license", "modelfile", "parameters", "system", "template")
_HELP = (
    f"Enter sends. Alt-Enter starts a new line; so does Enter between {QUOTES} and {QUOTES}.",
    "An image's path in a message adds that image. So does /image PATH, to the next message.",
    f"/set takes {_SETTINGS}.",
    f"/show takes {', '.join(_PARTS)}.",
    "/save NAME stores this session as a model. /load NAME goes on with it, or with any model that /list shows.",
    "Ctrl-C stops a reply. /clear forgets the conversation. /bye or Ctrl-D leaves.",
)
_COMMAND = re.compile(r"\s*/(\w+|\?)(?:\s+(.*?))?\s*", re.DOTALL)


def converse(session: Session) -> None:
    editor = Editor()
    _replay(session.turns)
    note("Send a message, or /help.")
    for entry in editor:
        command = _COMMAND.fullmatch(entry)
        verb = command[1].lower() if command else ""
        if verb in ("bye", "exit", "quit"):
            return
        try:
            if not (command and _run_command(verb, command[2] or "", session, editor)):
                _send(unquoted(entry), session)
        except PunaError as error:
            outcome = {"set": "Not set", "load": "Not loaded", "save": "Could not save"}.get(verb, "Error")
            note(f"{outcome}: {error}.")
        except KeyboardInterrupt:
            note("Stopped.")


def _run_command(verb: str, argument: str, session: Session, editor: Editor) -> bool:
    """False if it is a message that only begins like a command."""
    match verb:
        case "clear":
            session.clear()
            note("The conversation is forgotten.")
        case "help" | "?":
            for line in _HELP:
                note(line)
        case "image":
            _add_image(argument, session)
        case "set":
            _set(argument, session, editor)
            note("Set.")
        case "show":
            _show(argument.lower(), session)
        case "list":
            click.get_current_context().invoke(list_models, prefix=argument)
        case "load" | "save" if not argument:
            note(f"Write /{verb} and a model's name.")
        case "load":
            session.load(argument)
            _replay(session.turns)
            note(f"Loaded {argument}.")
        case "save":
            session.save(argument)
        case _ if argument:
            return False
        case _:
            note(f"/{verb} is not a command; see /help.")
    return True


def _add_image(typed: str, session: Session) -> None:
    if not session.asker.model.sees:
        note("This model cannot take images; /load one that can.")
    elif path := named_file(typed):
        session.images.append(path)
        note("It goes with the next message.")
    else:
        note(f"There is no file {typed!r}; write /image and a path.")


def _set(setting: str, session: Session, editor: Editor) -> None:
    asker = session.asker
    match setting.lower().split():
        case ["system" | "think" | "nothink", *_] if asker.raw:
            raise RequestError("--raw uses no template, so it has neither a system prompt nor reasoning")
        case ["system", _, *_]:
            asker.system = unquoted(setting.split(None, 1)[1])
        case ["parameter", name, _, *_]:
            value = setting.split(None, 2)[2]
            session.set_parameter(name, _words(value) if name == "stop" else value)
        case ["think" | "nothink" as word]:
            asker.options["reasoning"] = word == "think"
        case ["think", level] if level in ("true", "false", *LEVELS):
            asker.options |= thinking(level, asker.options)
        case ["format", "json"]:
            asker.options["schema"] = "json"
        case ["noformat"]:
            asker.options.pop("schema", None)
        case ["verbose" | "quiet" as word]:
            asker.verbose = word == "verbose"
        case ["wordwrap" | "nowordwrap" as word]:
            asker.wraps = word == "wordwrap"
        case ["history" | "nohistory" as word]:
            editor.records = word == "history"
        case _:
            raise RequestError(f"/set takes {_SETTINGS}")


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise RequestError(f"{text!r} has a quotation that is not closed") from error


def _show(part: str, session: Session) -> None:
    """The model as this session has changed it."""
    if part not in _PARTS:
        note(f"/show takes {', '.join(_PARTS)}.")
        return
    model = session.stored
    shown = described(replace(model, system=session.system, parameters=model.parameters | session.parameters))
    if part == "info":
        write_sections(shown, {})
    elif part == "template" and session.chat_template:
        write(f"{session.chat_template}\n")
    elif text := getattr(shown, part):
        write(text.removesuffix("\n") + "\n")
    else:
        note(f"This model has no {'system prompt' if part == 'system' else part}.")


def _replay(turns: Turns) -> None:
    for turn in turns:
        write(f"{'>>> ' * (turn.get('role') == 'user')}{turn.get('content', '')}\n")


def _send(message: str, session: Session) -> None:
    if not message.strip():
        return
    images = session.images
    session.images = []
    try:
        session.turns = _next_turn(session.turns, session.asker.question(message, images), session.asker)
    except RequestError as error:
        note(f"Not sent: {error}.")


def _next_turn(earlier: Turns, question: dict[str, Any], asker: Asker) -> Turns:
    """The conversation after one more message. If nothing of a reply comes, it stays as it was."""
    printer = asker.printer()
    try:
        kept = asker.truncate([*earlier, question])
        pieces = asker.stream(kept)
        if lost := len(earlier) + 1 - len(kept):
            note(f"The conversation outgrew the context, so its first {lost} messages are forgotten.")
        printer.stream(pieces)
    except KeyboardInterrupt:
        note("Stopped.")
        if not printer.text:
            return earlier
    return [*kept, {"role": "assistant", "content": printer.text}]
