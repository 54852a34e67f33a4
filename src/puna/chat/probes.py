"""Detects a template's format and abilities, by rendering made-up conversations and comparing the results."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

from puna.chat import overrides
from puna.chat.messages import REASONING_KEYS, Json
from puna.chat.syntax import KEY, TAG, Frame
from puna.errors import RequestError
from puna.tool_calls import call_entry

USER = "Zuser"
TEXT = "Ztext"
THOUGHT = "Zthought"
SYSTEM = "Zsystem"
LATER = "Zlater"
FIRST, SECOND = "zfirst", "zsecond"  # tools
KEYS = ("zka", "zkb")
THINKING_ON = {"enable_thinking": True, "thinking": True}

_PIECE = re.compile(rf"{TAG.pattern}|\w+|[^{KEY}]|{KEY}")
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A value."} for key in KEYS},
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in (FIRST, SECOND)
]

Render = Callable[[list[Json], list[Json] | None, bool, Json], str]


def shared_start(a: str, b: str) -> str:
    """The longest common beginning that cuts no tag or word."""
    return "".join(_shared(_PIECE.findall(a), _PIECE.findall(b)))


def shared_end(a: str, b: str) -> str:
    return "".join(reversed(_shared(_PIECE.findall(a)[::-1], _PIECE.findall(b)[::-1])))


def _shared(a: list[str], b: list[str]) -> list[str]:
    return [piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b))]


def after(text: str, start: str) -> str | None:
    """What follows `start`, if the text begins with it but for white space."""
    at = 0
    for word in start.split():
        at = len(text) - len(text[at:].lstrip())
        if not text.startswith(word, at):
            return None
        at += len(word)
    return text[at:].removeprefix(start[len(start.rstrip()) :])


def without(text: str, *starts: str) -> str:
    """The text, less each of those beginnings that it has."""
    for start in starts:
        text = text if (rest := after(text, start)) is None else rest
    return text


def turn(role: str, content: str | None, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def thought() -> Json:
    return dict.fromkeys(REASONING_KEYS, THOUGHT)


class Probe:
    """Each property renders only when it is first wanted. `ends` are the texts of the tokens that end a reply."""

    def __init__(self, render: Render, source: str, ends: Iterable[str]) -> None:
        self._render = render
        self.source = source
        self._ends = [end for end in ends if end.strip()]

    def text(self, messages: list[Json], tools: list[Json] | None = None, opens: bool = False) -> str:
        """Render the messages. The result is empty if the template refuses them."""
        return self._unless_refused(messages, tools, opens, THINKING_ON)

    def prompt(self, variables: Json) -> str:
        """The prompt for one message under those variables, or nothing if the template refuses them."""
        return self._unless_refused([turn("user", USER)], self.no_tools, True, variables)

    def _unless_refused(self, messages: list[Json], tools: list[Json] | None, opens: bool, variables: Json) -> str:
        with suppress(RequestError):
            return self._render(messages, tools, opens, variables)
        return ""

    def tail(self, *messages: Json, tools: list[Json] | None = None) -> str:
        """What is rendered after a user's message: these messages or, with none, the generation prompt."""
        return self.text([turn("user", USER), *messages], tools or self.no_tools, not messages).rpartition(USER)[2]

    def before_end(self, text: str) -> str:
        return text[: min((text.find(end) for end in self._ends if end in text), default=None)]

    @cached_property
    def no_tools(self) -> list[Json] | None:
        """The value of `tools` that means none. Some templates need an empty list."""
        return None if self.text([turn("user", USER)], None, True) else []

    @cached_property
    def reads_system(self) -> bool:
        return self._shows(turn("system", SYSTEM), turn("user", USER))

    @cached_property
    def reads_later_system(self) -> bool:
        reply = turn("assistant", TEXT)
        return self._shows(turn("system", LATER), turn("user", USER), reply, turn("system", SYSTEM), turn("user", USER))

    @cached_property
    def reads_developer(self) -> bool:
        named = re.search(r"""["']developer["']""", self.source)
        return bool(named) and self._shows(turn("developer", SYSTEM), turn("user", USER))

    @cached_property
    def lists_tools(self) -> bool:
        return SECOND in self.text([turn("user", USER)], TOOLS, True)

    def _shows(self, *messages: Json) -> bool:
        text = self.text(list(messages), self.no_tools, True)
        return all(message["content"] in text for message in messages)

    @property
    def header(self) -> str:
        """The text between a user's message and the reply."""
        return self._reply[0]

    @property
    def frame(self) -> Frame:
        return self._reply[1]

    @cached_property
    def _reply(self) -> tuple[str, Frame]:
        opening = self.tail()
        plain, found, ending = self.tail(turn("assistant", TEXT)).partition(TEXT)
        header, think_open, think_close = self._reasoning(opening, plain)
        text_open = after(plain, header) if found else None
        text_open = without(text_open or "", think_open, think_close)
        if text_open.strip():
            think_close = think_close.removesuffix(text_open)
        next_turn = self.tail(turn("assistant", TEXT), turn("user", LATER)).partition(TEXT)[2].partition(LATER)[0]
        aside = next((text for mark, text in overrides.OTHER_TEXT_OPENS.items() if mark in self.source), "")
        return header, Frame(think_open, think_close, text_open, ending, next_turn, aside)

    def _reasoning(self, opening: str, plain: str) -> tuple[str, str, str]:
        """The header of a reply, and what opens and closes its reasoning."""
        mentions = re.search(r"reasoning|thinking|\.Thinking", self.source)
        before, found, rest = (self.tail(turn("assistant", TEXT, **thought())) if mentions else "").partition(THOUGHT)
        close = rest.partition(TEXT)[0]
        if mentions and not found:  # some keep only the reasoning that led to a call
            calling = turn("assistant", "", tool_calls=[call_entry("abcdefghi", FIRST, {})], **thought())
            before, found, rest = self.tail(calling, tools=TOOLS).partition(THOUGHT)
            close = rest[: tag.end()] if (tag := TAG.search(rest)) else ""
        if found and close.strip() and TEXT not in before:
            written = after(before, opening) or ""
            prompted = after(opening, before) or ""
            if written.strip():
                return opening, written, close
            if prompted.strip() and after(prompted, close) is None:
                return before, prompted, close
            if tags := list(TAG.finditer(before)):
                return before[: tags[-1].start()], before[tags[-1].start() :], close
        for open_, close in overrides.THINKING_TAGS:
            if close in self.source or open_ in opening:
                return opening.partition(open_)[0], open_, close
        return opening if after(plain, opening) is not None else plain, "", ""
