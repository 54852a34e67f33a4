"""How `puna run` asks its model."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from puna.cli.attachments import attach
from puna.cli.replies import Printer

if TYPE_CHECKING:
    from puna import Model, Piece, Reply

Turns = list[dict[str, Any]]

_FILL_AFTER_TRUNCATION = 0.5  # so that the next turns drop nothing, and find their prefix in the cache


@dataclass(kw_only=True)
class Asker:
    model: "Model"
    system: str | None
    raw: bool
    options: dict[str, Any]
    verbose: bool
    shows_reasoning: bool
    wraps: bool

    def printer(self) -> Printer:
        structured = self.options.keys() & {"schema", "regex", "grammar"}  # a line break would spoil a copy of it
        return Printer(self.model, self.verbose, self.shows_reasoning, self.wraps and not structured)

    def question(self, typed: str, images: Sequence[Path]) -> dict[str, Any]:
        """The user's message, with the images that it names. A raw text is continued exactly as it is."""
        text, named = (typed, []) if self.raw else attach(typed, self.model.sees)
        return {"role": "user", "content": text, "images": [*images, *named]}

    def stream(self, turns: Turns) -> Generator["Piece", None, None]:
        if self.raw:
            return self.model.stream(turns[-1]["content"], images=turns[-1]["images"], **self.options)
        return self.model.chat([*self._system_messages(), *turns], stream=True, **self.options)

    def truncate(self, turns: Turns) -> Turns:
        """The turns without the oldest, if they have outgrown the context."""
        from puna.api.history_truncation import truncate_history

        if self.raw:
            return turns
        system = self._system_messages()
        return truncate_history(self.model, [*system, *turns], self.options, _FILL_AFTER_TRUNCATION)[len(system) :]

    def _system_messages(self) -> Turns:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def reply(self, turns: Turns) -> "Reply":
        from puna.api.replies import gather

        return gather(self.stream(turns))
