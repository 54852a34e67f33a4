"""The grammar of a whole reply: reasoning, then text or a constrained answer, and tool calls."""

from collections import defaultdict
from collections.abc import Sequence

from puna.chat.argument_grammar import ArgumentGrammar
from puna.chat.custom_tools import custom_arguments
from puna.chat.syntax import ARGUMENTS, ID, INDEX, NAME, SLOT, TAG, Calls, Syntax
from puna.chat.tools import Tool
from puna.text.grammar.constraint import Constraint
from puna.text.grammar.lark import ANY_TEXT, NOTHING, REASONING_CLOSE, Lark, quoted

_PLACEHOLDER_RULES = {ID: "/[A-Za-z0-9_-]{1,40}/", INDEX: "/[0-9]{1,4}/"}
_GAP = '(" " | "\\n"){0,4}'
_LEADING_SPACE = r"/\s{0,32}/"
_PUNCTUATION = r"""/[.,;:!?)*`'"]/"""
_COMMITTING = 4  # how many characters after a trigger distinguish a call from a mere mention of the trigger


def reply_grammar(
    syntax: Syntax, tools: Sequence[Tool], required: bool, parallel: bool, constraint: Constraint | None
) -> str:
    """With a schema and tools that are not `required`, the answer is either JSON or calls."""
    lark = constraint.lark if constraint else Lark()
    frame = syntax.frame
    calling = _CallRules(lark, syntax, tools, parallel)
    answers = calling.alone()
    if constraint and not required:
        opening = lark.spelled(frame.text_open.lstrip()) * (syntax.place != "text")
        closing = f"({lark.spelled(frame.turn_end.strip())})?" * bool(frame.text_open.strip())
        answers.append(f"{opening} {constraint.rule} {closing}")
    answer = lark.rule(*answers) if constraint or required else calling.free
    if not frame.think_close or syntax.place in ("answer", "text"):
        return lark.source(answer)

    close = frame.think_close
    gap = f"({lark.spelled(close[len(close.rstrip()) :])})?" * (answer != calling.free)
    reasoning = calling.reasoning(f"{gap} {answer}")
    if syntax.place == "reasoning":
        return lark.source(reasoning)
    # The tag that opens reasoning must win over any terminal that could swallow it.
    open_ = frame.think_open.strip()
    fixed = required or (constraint and constraint.is_json) or calling.begin_like_text
    opening = f"{_GAP} {lark.spelled(open_)}" if fixed else lark.shortest(f"{_LEADING_SPACE} {quoted(open_)}")
    return lark.source(f"{opening} {reasoning} | {answer}")


class _CallRules:
    """The rules for each position in a reply where calls may appear.

    `free` is the rule for any text with calls in it.
    """

    def __init__(self, lark: Lark, syntax: Syntax, tools: Sequence[Tool], parallel: bool) -> None:
        self._lark = lark
        self._syntax = syntax
        self._tools = tools
        self._parallel = parallel
        self._one_call: dict[object, str] = {}
        self.free = lark.name()
        self._rests = {calls: self._after_trigger(calls) for calls in syntax.calls if tools}
        # Where every part of a reply opens with its recipient, as in " to=user", a call's trigger commits to nothing.
        text_open = syntax.frame.text_open.lstrip() * (syntax.place != "text")
        self.begin_like_text = any(calls.trigger and text_open.startswith(calls.trigger) for calls in self._rests)
        if self.begin_like_text:
            lark.define(self.free, " | ".join([f"{_GAP} {lark.spelled(text_open)} {ANY_TEXT}", *self.alone()]))
        else:
            lark.define(self.free, self._text_or_calls())

    def alone(self) -> list[str]:
        """The answers that begin with a call."""
        rests = {calls: rest for calls, rest in self._rests.items() if not calls.abridged}
        return [f"{_GAP} {self._lark.spelled(calls.trigger)} {rest}" for calls, rest in rests.items()]

    def reasoning(self, answer: str) -> str:
        """The rule for reasoning, its closing tag and the answer.

        The reply may also end with calls inside the reasoning.
        """
        lark = self._lark
        close = self._syntax.frame.think_close.strip()
        name = lark.name()
        ways = [f"{lark.captured(REASONING_CLOSE, self._up_to(close))} {answer}"]
        for calls in self._syntax.calls_in_reasoning if self._tools else ():
            start = calls.start.lstrip()
            onward = _none_of({start[0], close[0], " ", "\n"})
            closed = lark.captured(REASONING_CLOSE, lark.spelled(close))
            ending = lark.rule(NOTHING, f"{closed} ({_GAP} | {answer})", f"{onward} {name}")
            mentions = [f"{departure} {name}" for departure in self._departures(calls, "")]
            ways.append(f"{self._up_to(start)} {lark.rule(f'{self._series(calls)} {_GAP} {ending}', *mentions)}")
        lark.define(name, " | ".join(ways))
        return name

    def _text_or_calls(self) -> str:
        """Any text, up to the first trigger."""
        lark = self._lark
        syntax = self._syntax
        answers = [ANY_TEXT]
        opening = ""
        if syntax.place != "text" and any(not calls.trigger for calls in self._rests):
            opening = lark.spelled(syntax.frame.text_open)  # calls have no trigger, so text must have an opening
        for calls, rest in self._rests.items():
            if calls.anchored and syntax.lead:
                led = syntax.lead + calls.start[: calls.start.index(calls.trigger)] + calls.trigger
                answers.append(f"{self._up_to(led)} {rest}")
            if calls.trigger:
                mark = self._up_to(calls.trigger, _LEADING_SPACE if calls.anchored else ANY_TEXT)
                mentions = [f"{mention} {self.free}" for mention in self._mentions(calls)]
                answers.append(f"{mark} {lark.rule(rest, *mentions)}")
        unmarked = [rest for calls, rest in self._rests.items() if not calls.trigger]
        return " | ".join([f"{opening} {lark.rule(*answers)}", *unmarked])

    def _mentions(self, calls: Calls) -> list[str]:
        """The texts that, after a trigger, show that it was only mentioned and starts no call."""
        departures = self._departures(calls, _rest_of_start(calls).lstrip())
        if calls.abridged:
            return departures
        if not TAG.fullmatch(calls.trigger):
            return []
        return [_PUNCTUATION, *(f"{self._lark.spelled(' ')} {departure}" for departure in departures)]

    def _departures(self, calls: Calls, start: str) -> list[str]:
        """A rule, if there is one, for the shortest texts that diverge from `start` followed by a call."""
        names = [tool.name for tool in self._tools] if calls.call.startswith(NAME) else [""]
        following: dict[str, set[str]] = defaultdict(set)
        texts = {(start + name)[:_COMMITTING] for name in names}
        for text in texts:
            for length, character in enumerate(text):
                following[text[:length]].add(character)
        ways = [f"{self._lark.spelled(text)} {_none_of(following[text])}" for text in sorted(following.keys() - texts)]
        return [self._lark.rule(*ways)] if ways else []

    def _up_to(self, mark: str, before: str = ANY_TEXT) -> str:
        return self._lark.shortest(f"{before} {quoted(mark)}")

    def _after_trigger(self, calls: Calls) -> str:
        lark = self._lark
        start = lark.spelled(_rest_of_start(calls))
        if calls.text_follows and calls.restarts and self._parallel:
            return lark.rule(f"{start} {self._call(calls)} {lark.spelled(calls.end)} {self.free}")
        return lark.rule(f"{start} {self._series(calls)}")

    def _series(self, calls: Calls) -> str:
        """All that follows the start of the first call."""
        lark = self._lark
        call = self._call(calls)
        more = f"({lark.spelled(calls.between)} {call})*" if self._parallel and calls.between is not None else NOTHING
        return f"{call} {more} {lark.rule(*map(lark.spelled, calls.ends))}"

    def _call(self, calls: Calls) -> str:
        """The rule for one call.

        It is the largest part of the grammar, so formats that differ only in their start share it.
        """
        key = calls.call, calls.pairs, calls.indented
        if key not in self._one_call:
            self._one_call[key] = self._lark.rule(*(self._call_of(tool, calls) for tool in self._tools))
        return self._one_call[key]

    def _call_of(self, tool: Tool, calls: Calls) -> str:
        lark = self._lark
        arguments = custom_arguments(lark, tool, calls) or ArgumentGrammar(lark, tool, calls).arguments()
        rules = _PLACEHOLDER_RULES | {NAME: lark.spelled(tool.name), ARGUMENTS: arguments}
        return " ".join(rules.get(part) or lark.spelled(part) for part in SLOT.split(calls.call) if part)


def _rest_of_start(calls: Calls) -> str:
    return calls.start.lstrip().removeprefix(calls.trigger)


def _none_of(characters: set[str]) -> str:
    return "/[^" + "".join(f"\\x{{{ord(character):x}}}" for character in sorted(characters)) + "]/"
