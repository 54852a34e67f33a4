"""How `puna run` asks its model, and the chat's /set, which changes that."""

import shlex
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from puna.cli.replies import Printer
from puna.errors import RequestError

if TYPE_CHECKING:
    from puna import Model, Piece, Reply

Turns = list[dict[str, Any]]

SETTINGS = "system TEXT, parameter NAME VALUE, think, nothink, format json, noformat, verbose or quiet"


@dataclass(kw_only=True)
class Asker:
    model: "Model"
    system: str | None
    raw: bool
    options: dict[str, Any]
    verbose: bool
    shows_reasoning: bool

    def printer(self) -> Printer:
        return Printer(self.model, self.verbose, self.shows_reasoning)

    def stream(self, turns: Turns) -> Generator["Piece", None, None]:
        if self.raw:
            return self.model.stream(turns[-1]["content"], images=turns[-1]["images"], **self.options)
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return self.model.chat([*opening, *turns], stream=True, **self.options)

    def reply(self, turns: Turns) -> "Reply":
        from puna.api.replies import gather

        return gather(self.stream(turns))

    def set(self, setting: str) -> None:
        """What follows /set, as Ollama's chat takes it."""
        match setting.lower().split():
            case ["system" | "think" | "nothink", *_] if self.raw:
                raise RequestError("--raw uses no template, so it has neither a system prompt nor reasoning")
            case ["system", _, *_]:
                self.system = setting.split(None, 1)[1].removeprefix('"""').removesuffix('"""')
            case ["parameter", name, _, *_]:
                self._set_parameter(name, setting.split(None, 2)[2])
            case ["think" | "nothink" as word]:
                self.options["reasoning"] = word == "think"
            case ["format", "json"]:
                self.options["schema"] = "json"
            case ["noformat"]:
                self.options.pop("schema", None)
            case ["verbose" | "quiet" as word]:
                self.verbose = word == "verbose"
            case _:
                raise RequestError(f"/set takes {SETTINGS}")

    def _set_parameter(self, name: str, text: str) -> None:
        from puna.store import parameters

        value = parameters.typed(name, _words(text) if name == "stop" else text)
        if (option := "max_tokens" if name == "num_predict" else name) not in self.model.defaults:
            raise RequestError(f"{name} cannot change once the model is loaded; see `puna run --help` for its flags")
        # -1 states no option, and None then asks for the default.
        self.options[option] = parameters.options(parameters.checked_parameters({name: value})).get(option)


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise RequestError(f"{text!r} has a quotation that is not closed") from error
