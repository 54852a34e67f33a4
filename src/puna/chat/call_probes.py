"""Detects a template's tool call format, by rendering probe conversations."""

import json
import re
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from puna.chat import overrides
from puna.chat.messages import Json
from puna.chat.parser import parse
from puna.chat.probes import (
    FIRST,
    KEYS,
    SECOND,
    TEXT,
    TOOLS,
    Probe,
    shared_end,
    shared_start,
    thought,
    turn,
    without,
)
from puna.chat.syntax import ARGUMENTS, GENERIC_CALLS, ID, INDEX, KEY, NAME, SLOT, TAG, Calls, Pairs, Syntax, Wrapping
from puna.chat.tools import Tool
from puna.tool_calls import call_entry

_IDS = ("zidzidzia", "zidzidzib")
_LONG_ID = "call_" + "z" * 24
_A, _B = KEYS
_V = "zva"
_W = "zvb"
_NUMBER = 73519
_RESULT = "Zresult"
_AWKWARD = "\"\n<'"
_OBJECT = re.compile(rf'\{{\s*"{_A}":\s*"{_V}"\s*\}}')


@dataclass(frozen=True)
class ToolFormat:
    """A model's tool call formats, and what its template needs in order to render earlier calls and their results."""

    calls: tuple[Calls, ...] = (GENERIC_CALLS,)
    lead: str = ""
    writes_calls: bool = False
    writes_results: bool = False
    text_arguments: bool = False
    no_content: str | None = ""
    ids: str = "any"  # or "short" (nine letters and digits), or "named" (the id holds the tool's name)
    refuses_all_three: bool = False  # whether it rejects reasoning, text and a call in one message


def tool_format(probe: Probe) -> ToolFormat:
    """The template's own format if a rendered call parses back correctly, and otherwise a fallback."""
    for no_content, text_arguments, ids in product(("", None), (False, True), ("any", "named")):
        candidate = ToolFormat(writes_calls=True, text_arguments=text_arguments, no_content=no_content, ids=ids)
        if found := _CallProbe(probe, candidate).learn():
            return found
    known = [calls for marker, ways in overrides.UNWRITTEN_CALLS.items() if marker in probe.source for calls in ways]
    return ToolFormat(tuple(known), writes_results=True) if known else ToolFormat()


def _cut(text: str, *markers: str) -> list[str]:
    """Split a text at each marker in turn. Raises ValueError if one is missing."""
    parts = []
    for marker in markers:
        part, text = text.split(marker, 1)
        parts.append(part)
    return [*parts, text]


def _trigger(start: str) -> str:
    """The prefix of `start` that commits the model to a call: up to the first tag, or the first key of bare JSON."""
    start = start.strip()
    if not (tags := list(TAG.finditer(start))):
        return start.partition(":")[0] if start[:1] in "{[" else start
    # A tag followed by white space and a word may merely close the previous message.
    closes = len(tags) > 1 and re.match(r"\s+\w", start[tags[0].end() :])
    return start[: tags[bool(closes)].end()]


def _with_commas(calls: Calls) -> Calls:
    """Restore the commas in a JSON list of calls. Some of Ollama's templates omit them, but their models write them."""
    if not calls.between or "," in calls.between or not re.search(r"\[\s*\{[^{]*\Z", calls.start):
        return calls
    return replace(calls, between=re.sub(r"\}(\s*)", lambda gap: "}," + (gap[1] or " "), calls.between, count=1))


class _CallProbe:
    def __init__(self, probe: Probe, candidate: ToolFormat) -> None:
        self._probe = probe
        self._candidate = candidate
        self._counter = "(?!)"  # finds a call's number, if calls turn out to have them
        # Some templates explain their tools after the user's words, and before the reply opens.
        plain = probe.tail()
        offered = probe.tail(tools=TOOLS)
        self._reminder = offered.removesuffix(plain) if plain and offered.endswith(plain) else ""

    def learn(self) -> ToolFormat | None:
        try:
            calls = self._calls()
        except ValueError:
            return None
        probe = self._probe
        one = [{_A: _V}]
        before, said, rest = self._reply(one, content=TEXT).partition(TEXT)
        lead = rest[: max(0, rest.find(calls.start.strip() or FIRST))].strip()
        if not lead and probe.frame.text_open.strip() and len(TAG.findall(probe.frame.think_close)) > 1:
            lead = probe.frame.think_close.strip()  # each part of a reply is a message of its own
        anchored = not TAG.search(calls.trigger) and (bool(lead) or calls.trigger[:1] in "{[")
        calls = replace(calls, anchored=anchored, text_follows=bool(said) and FIRST in before)
        if not self._round_trips(calls):
            return None
        others = [other for marker, other in overrides.OTHER_CALLS.items() if marker in probe.source]
        message = self._message(one)
        result = turn("tool", _RESULT, name=FIRST, tool_call_id=_IDS[0])
        long_id = message | {"tool_calls": [message["tool_calls"][0] | {"id": _LONG_ID}]}
        return replace(
            self._candidate,
            calls=(_with_commas(calls), *others, *overrides.abridged(calls)),
            lead=lead,
            writes_results=_RESULT in probe.tail(message, result, tools=TOOLS),
            ids=self._candidate.ids if probe.tail(long_id, tools=TOOLS) else "short",
            refuses_all_three=not self._reply(one, content=TEXT, **thought()),
        )

    def _message(self, arguments: list[Json], **more: Any) -> Json:
        candidate = self._candidate
        calls = []
        for index, (name, each) in enumerate(zip((FIRST, SECOND), arguments)):
            id_ = f"functions.{name}:{index}" if candidate.ids == "named" else _IDS[index]
            calls.append(call_entry(id_, name, json.dumps(each) if candidate.text_arguments else each))
        return turn("assistant", candidate.no_content, tool_calls=calls) | more

    def _reply(self, arguments: list[Json], **more: Any) -> str:
        """What the model would write for a call with each of those arguments."""
        probe = self._probe
        frame = self._probe.frame
        text = probe.tail(self._message(arguments, **more), tools=TOOLS)
        text = text.removeprefix(self._reminder)
        if text.startswith(probe.header.rstrip()):
            text = without(text, probe.header)
        else:
            text = text.removeprefix(shared_start(text, probe.header))
        text = without(text, frame.think_open, frame.think_close, frame.text_open)
        last = max(text.rfind(marker) for marker in (FIRST, SECOND, _V, _W, str(_NUMBER), *_IDS))
        return text[:last] + self._within_turn(text[last:]) if last >= 0 else ""

    def _within_turn(self, ending: str) -> str:
        """The end of a call, without the text that also ends a plain reply."""
        frame = self._probe.frame
        if TAG.search(shared := shared_end(ending, frame.turn_end)):
            ending = ending.removesuffix(shared)
        for marker in filter(None, (frame.turn_end.strip(), *TAG.findall(frame.next_turn)[:1])):
            ending = ending.partition(marker)[0]
        return self._probe.before_end(ending).rstrip()

    def _pattern(self, *arguments: Json) -> str:
        text = re.sub(f"{FIRST}|{SECOND}", NAME, self._reply(list(arguments)))
        return re.sub(self._counter, INDEX, re.sub("|".join(_IDS), ID, text))

    def _calls(self) -> Calls:
        one = self._pattern({_A: _V})
        two = self._pattern({_A: _V}, {_A: _V})
        if new := set(re.findall(r"\d+", two)) - set(re.findall(r"\d+", one)):  # the calls are numbered
            second = min(map(int, new))
            self._counter = rf"(?<![^\W_])({second - 1}|{second})\b"
            one = self._pattern({_A: _V})
            two = self._pattern({_A: _V}, {_A: _V})
        parallel = two.count(_V) == 2
        pairs = None
        if found := _OBJECT.search(one):
            one = _OBJECT.sub(ARGUMENTS, one)
            two = _OBJECT.sub(ARGUMENTS, two)
        else:
            pairs, written = self._pairs(one, two if parallel else None)
            one = one.replace(written, ARGUMENTS)
            two = two.replace(written, ARGUMENTS)
        start, *slots, end = SLOT.split(one)
        pattern = "".join(slots)
        if NAME not in pattern or pattern.count(ARGUMENTS) != 1:
            raise ValueError
        calls = Calls(start, _trigger(start), pattern, end, None, pairs, indented=bool(found and "\n" in found[0]))
        if not parallel:
            return calls
        _, between, plural_end = _cut(two, pattern, pattern)
        return replace(calls, between=between, plural_end=None if plural_end == end else plural_end)

    def _pairs(self, one: str, two: str | None) -> tuple[Pairs, str]:
        """The syntax of arguments that are not JSON, and their text in the probe `one`."""

        def around(value: Any, *markers: str) -> list[str]:
            return [part.replace(_A, KEY) for part in _cut(self._pattern({_A: value}), _A, *markers)[1:]]

        head, before, ending = _cut(one, _A, _V)
        *_, open_ = SLOT.split(head)
        ending = ending.replace(_A, KEY)
        middle = _cut(self._pattern({_A: _V, _B: _W}), _V, _B)[1].replace(_A, KEY)
        after = shared_start(middle.removesuffix(shared_end(open_, middle)), ending).rstrip()
        rest = ending.removeprefix(after)
        close = rest
        if two:
            onward = re.split(f"[{NAME}{ID}{INDEX}]", _cut(two, _V)[1].replace(_A, KEY).removeprefix(after))[0]
            close = rest[: max(len(shared_start(rest, onward).rstrip()), rest.rfind(NAME) + 1)]
        end = rest.removeprefix(close)
        empty = self._pattern({})[len(head) - len(open_) :].removesuffix(end)

        other_before, other_ending = around(_NUMBER, str(_NUMBER))
        others = Wrapping(other_before, other_ending.removesuffix(rest))
        awkward_before, written, awkward_ending = around(_V + _AWKWARD + _W, _V, _W)
        wrappings = [Wrapping(before, after), Wrapping(awkward_before, awkward_ending.removesuffix(rest))]
        escapes = "\\n" in written
        strings = () if escapes else tuple(dict.fromkeys(wrappings))
        pairs = Pairs(open_, middle.removeprefix(after), close, empty, strings, others)

        nested = self._pattern({_A: {_B: [_V]}})
        if f"{_B}{before}" in nested and (item := re.search(rf"(\w+){re.escape(before)}{_V}", nested)):
            pairs = replace(pairs, nesting="pairs", item=item[1])
        elif f"'{_B}'" in nested or after == "'":
            pairs = replace(pairs, nesting="python")
        elif f'"{_B}"' not in nested and strings:
            pairs = replace(pairs, nesting="bare")
        return pairs, open_ + _A + before + _V + (after + close).replace(KEY, _A)

    def _round_trips(self, calls: Calls) -> bool:
        given: list[Json] = [{_A: f"{_V} é", _B: {_A: [_NUMBER, _W]}}, {}][: 1 + (calls.between is not None)]
        schema = {"properties": {_A: {"type": "string"}, _B: {"type": "object"}}}
        tools = [Tool({"function": {"name": name, "parameters": schema}}) for name in (FIRST, SECOND)]
        message = parse(Syntax(self._probe.frame, "answer", (calls,)), tools, self._reply(given))
        return not message.text and [found.arguments for found in message.tool_calls] == given
