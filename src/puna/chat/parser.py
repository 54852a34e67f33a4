"""Splits a reply, as it arrives, into reasoning, text and tool calls."""

import json
import re
import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from puna.chat.arguments import SPACE, CallArgumentParser
from puna.chat.scanner import MismatchError, Scan, Scanner
from puna.chat.syntax import ARGUMENTS, ID, INDEX, NAME, SLOT, Calls, Syntax
from puna.chat.tools import Tool
from puna.tool_calls import ToolCall, ToolCallDelta, merged

_ID = re.compile(r"[A-Za-z0-9_-]*")
_NAME = re.compile(r"[\w.-]*")
_LINE_BREAKS = re.compile(r"[\r\n]*")


@dataclass
class Delta:
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return ToolCall.gather(self.calls)


def parse(syntax: Syntax, tools: Sequence[Tool], text: str) -> Delta:
    return Parser(syntax, tools).feed(text, ended=True)


class Parser:
    """A streaming parser.

    Its deltas add up to the same message however the reply is chunked. What does not parse is text.
    """

    def __init__(self, syntax: Syntax, tools: Sequence[Tool]) -> None:
        self._syntax = syntax
        self._frame = syntax.frame
        self._tools = {tool.name: tool for tool in tools}
        self._calls = syntax.calls if tools else ()
        self._scanner = Scanner()
        self._out: dict[str, list[str]] = {"text": [], "reasoning": []}
        self._deltas: list[ToolCallDelta] = []
        self._space: list[str] = []  # white space that is dropped if a delimiter follows it
        self._ids: set[str] = set()  # of all calls that were begun
        self.called = False  # whether a call is complete
        self._reading = self._reply()

    def feed(self, text: str, ended: bool = False) -> Delta:
        self._scanner.feed(text, ended)
        next(self._reading, None)
        delta = Delta("".join(self._out["text"]), "".join(self._out["reasoning"]), merged(self._deltas))
        self._out = {"text": [], "reasoning": []}
        self._deltas = []
        return delta

    def _emit(self, text: str, channel: str = "text") -> None:
        if body := text.rstrip():
            self._out[channel] += [*self._space, body]
            self._space.clear()
        self._space.append(text[len(body) :])

    def _reply(self) -> Scan[None]:
        scanner = self._scanner
        place = self._syntax.place
        if place == "reasoning":
            yield from self._reasoning()
        more = (yield from self._text()) if place == "text" else True
        may_reason = place == "start"
        while more:
            if (yield from self._opening(may_reason)):
                scanner.taken.clear()
            else:
                self._emit("".join(scanner.taken))
                more = yield from self._text()
            may_reason = False
        self._out["text"] += self._space

    def _opening(self, may_reason: bool) -> Scan[bool]:
        """Parse reasoning or calls and return True, or else skip the opening of a text.

        What is left in `taken` is text.
        """
        scanner = self._scanner
        frame = self._frame
        if not scanner.taken and not frame.text_open.strip():
            yield from scanner.choose([frame.text_open], exact=True)
            scanner.taken.clear()
        think = frame.think_open.strip() * may_reason
        opens = [text for text in (frame.text_open.lstrip(), frame.aside_open) if text]
        delimiters = [*opens, *([think] if think else []), *(calls.trigger for calls in self._calls)]
        if delimiters:
            yield from scanner.run(SPACE)
        index = yield from scanner.choose(delimiters, exact=True, take=False)
        if index is None:
            if self.called and not (yield from scanner.peek()):
                scanner.taken.clear()
            return False
        if index >= len(delimiters) - len(self._calls):
            return (yield from self._try_calls(self._calls[index - len(delimiters)]))
        scanner.take(len(delimiters[index]))
        scanner.taken.clear()
        if index == len(opens):
            yield from self._reasoning()
        return index == len(opens)

    def _reasoning(self) -> Scan[None]:
        scanner = self._scanner
        close = self._frame.think_close
        yield from scanner.run(SPACE)
        starts = {calls.start.lstrip(): calls for calls in self._syntax.calls_in_reasoning if self._calls}
        emit = partial(self._emit, channel="reasoning")
        while (delimiter := (yield from scanner.until((close.strip(), *starts), emit))) in starts:
            if (yield from self._final_calls(starts[delimiter])):
                break
            emit(scanner.take(len(delimiter)))
        scanner.take(len(close.strip()))
        yield from scanner.choose([close[len(close.rstrip()) :]])
        yield from scanner.run(_LINE_BREAKS)
        self._space.clear()
        scanner.taken.clear()

    def _final_calls(self, calls: Calls) -> Scan[bool]:
        """Calls inside reasoning count only if the reply ends with them. Others are part of the reasoning."""
        scanner = self._scanner
        close = self._frame.think_close.strip()
        trial = Parser(replace(self._syntax, place="answer", calls=(calls,)), list(self._tools.values()))
        held: list[str] = []
        deltas: list[ToolCallDelta] = []
        after = ""
        more = True
        while more and close.startswith(after.strip()):
            more = bool((yield from scanner.peek()))
            held.append(scanner.take_all())
            delta = trial.feed(held[-1], ended=not more)
            deltas += delta.calls
            after += delta.text
        text = "".join(held)
        if more or not trial.called or after.strip() != close * text.rstrip().endswith(close):
            scanner.unread(text)
            return False
        self._deltas += deltas
        self.called = True
        return True

    def _text(self) -> Scan[bool]:
        """Emit text up to where something else may begin. Returns False at the end of the reply."""
        scanner = self._scanner
        lead = self._syntax.lead * bool(self._calls)
        close = self._frame.turn_end.strip()
        triggers = [calls.trigger for calls in self._calls if not calls.anchored]
        delimiters = tuple(delimiter for delimiter in (*triggers, lead, close) if delimiter)
        # With nothing to wait for, white space need not be held.
        delimiter = yield from scanner.until(delimiters, self._emit if delimiters else self._emit_all)
        scanner.taken.clear()
        if delimiter is not None and delimiter not in triggers:
            scanner.take(len(delimiter))
            yield from scanner.run(SPACE)
            if delimiter == close and not (yield from scanner.peek()):
                self._space.clear()
                return False
        return delimiter is not None

    def _emit_all(self, text: str) -> None:
        self._out["text"] += [*self._space, text]
        self._space.clear()

    def _try_calls(self, calls: Calls) -> Scan[bool]:
        scanner = self._scanner
        try:
            yield from scanner.choose([calls.trigger], exact=True)
            yield from scanner.expect(calls.start.lstrip().removeprefix(calls.trigger))
            more = True
            while more:
                yield from self._call(calls)
                self._space.clear()
                scanner.taken.clear()
                onward = [] if calls.between is None or calls.restarts else [calls.between]
                more = (yield from scanner.choose([*calls.ends, *onward])) == len(calls.ends)
        except MismatchError:
            return False
        return True

    def _call(self, calls: Calls) -> Scan[None]:
        scanner = self._scanner
        tool = None
        id_ = ""
        arguments: list[str] = []
        streams = NAME in calls.call.partition(ARGUMENTS)[0] and ID not in calls.call.partition(ARGUMENTS)[2]

        def write(text: str) -> None:
            arguments.append(text)
            if streams and text:
                self._deltas.append(ToolCallDelta(len(self._ids) - 1, text))

        for part in SLOT.split(calls.call):
            if part == NAME:
                tool = yield from self._name()
            elif part in (ID, INDEX):
                found = yield from scanner.run(_ID)
                id_ = found if part == ID else id_
            elif part == ARGUMENTS:
                if streams and tool:
                    self._begin(tool, id_)
                yield from CallArgumentParser(scanner, tool, calls.pairs, write).read()
            else:
                yield from scanner.expect(part)
        try:
            json.loads("".join(arguments))
        except ValueError as error:
            raise MismatchError from error
        if not streams and tool:
            self._begin(tool, id_)
        self._deltas.append(ToolCallDelta(len(self._ids) - 1, "" if streams else "".join(arguments), done=True))
        self.called = True

    def _name(self) -> Scan[Tool]:
        names = list(self._tools)
        index = yield from self._scanner.choose(names, exact=True)
        if index is None or (yield from self._scanner.run(_NAME)):
            raise MismatchError
        return self._tools[names[index]]

    def _begin(self, tool: Tool, id_: str) -> None:
        if not id_ or id_ in self._ids:
            id_ = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))  # as Mistral requires
        self._deltas.append(ToolCallDelta(len(self._ids), id=id_, name=tool.name))
        self._ids.add(id_)
