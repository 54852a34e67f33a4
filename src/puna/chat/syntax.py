"""How a model writes reasoning, text and tool calls. The parser and the grammar are both made from these values."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from puna.chat.messages import Json

# Placeholders for the variable parts of a call's pattern.
NAME = "\x01"
ID = "\x02"
INDEX = "\x03"
ARGUMENTS = "\x04"
KEY = "\x05"
SLOT = re.compile("([\x01-\x04])")
TAG = re.compile(r"<[^<>\s\x01-\x04]+>|\[/?[A-Z_ ]{2,}\]")


def squeezed(text: str) -> str:
    return "".join(text.split())


@dataclass(frozen=True)
class Wrapping:
    """The text between a key and its value, and the text after the value."""

    before: str
    after: str


@dataclass(frozen=True)
class Pairs:
    """Arguments written one by one, as tags or as in Python: `open`, pairs with a `separator` between, and `close`.

    A string is written as it is, in one of the wrappings of `strings`; if there is none, it is quoted as in JSON.
    Inside objects and arrays, the `nesting` is that of JSON, of Python, of bare keys with strings in the same quotes
    as at the top, or of pairs again with the key `item` for each element.
    """

    open: str
    separator: str
    close: str
    empty: str  # replaces all of those when there are no arguments
    strings: tuple[Wrapping, ...]
    others: Wrapping
    nesting: Literal["json", "python", "bare", "pairs"] = "json"
    item: str = ""

    @property
    def quote(self) -> str:
        return self.strings[0].after if self.nesting == "bare" else ""


@dataclass(frozen=True)
class Calls:
    """A format of tool calls: `start`, calls separated by `between`, and `end`.

    `call` is a pattern that begins and ends with a placeholder.
    """

    start: str
    trigger: str  # as much of `start` as commits the model to a call
    call: str
    end: str
    between: str | None = None  # None if a reply holds only one call
    pairs: Pairs | None = None  # None if the arguments are a JSON object
    indented: bool = False
    anchored: bool = False  # whether a call looks so much like text that it counts only where a text could begin
    text_follows: bool = False
    plural_end: str | None = None  # the end after several calls, if it differs
    abridged: bool = False  # whether this is a mistake that models make, which is parsed but never forced

    @property
    def ends(self) -> list[str]:
        return [self.end] if self.plural_end is None else [self.end, self.plural_end]

    @property
    def restarts(self) -> bool:
        """Whether each call is written as if it were the only one."""
        return self.between is not None and squeezed(self.between) == squeezed(self.end + self.start)

    def write(self, calls: list[Json]) -> str:
        """Render calls in this format, for templates that do not render them."""

        def one(index: int, call: Json) -> str:
            function = call["function"]
            values = {NAME: function["name"], ID: call["id"], INDEX: str(index)}
            values[ARGUMENTS] = self._arguments(function["arguments"])
            return SLOT.sub(lambda slot: values[slot[0]], self.call)

        between = self.end + self.start if self.between is None else self.between
        return self.start + between.join(one(*numbered) for numbered in enumerate(calls)) + self.end

    def _arguments(self, arguments: Json) -> str:
        if not (pairs := self.pairs):
            return _json(arguments)

        def pair(key: str, value: Any) -> str:
            raw = isinstance(value, str) and pairs.strings
            wrapping = pairs.strings[0] if raw else pairs.others
            return key + wrapping.before + (value if raw else _json(value)) + wrapping.after.replace(KEY, key)

        written = pairs.separator.join(pair(*item) for item in arguments.items())
        return pairs.open + written + pairs.close if arguments else pairs.empty


@dataclass(frozen=True)
class Frame:
    """What surrounds the reasoning and the text of a reply. Any of them may be empty.

    `turn_end` follows the text of a reply, and `next_turn` is everything between that text and the user's next message.
    """

    think_open: str = ""
    think_close: str = ""
    text_open: str = ""
    turn_end: str = ""
    next_turn: str = ""
    aside_open: str = ""  # begins a text that leads up to a call


Place = Literal["start", "reasoning", "answer", "text"]


@dataclass(frozen=True)
class Syntax:
    """All that is needed to parse one reply. `place` is the part of the reply in which generation starts."""

    frame: Frame
    place: Place = "start"
    calls: tuple[Calls, ...] = ()
    lead: str = ""  # what comes between text and calls, before the calls' own start

    @property
    def calls_in_reasoning(self) -> list[Calls]:
        """The call formats that a model may start without closing its reasoning."""
        if not TAG.fullmatch(self.frame.think_close.strip()):
            return []
        return [calls for calls in self.calls if TAG.fullmatch(calls.trigger) and not calls.abridged]


GENERIC_CALLS = Calls(
    '<tool_call>\n{"name": "',
    "<tool_call>",
    f'{NAME}", "arguments": {ARGUMENTS}',
    "}\n</tool_call>",
    '}\n</tool_call>\n<tool_call>\n{"name": "',
)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
