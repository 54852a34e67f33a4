"""The grammar of a whole reply: reasoning, then text or a constrained answer, and tool calls."""

from collections.abc import Sequence

from puna.chat.syntax import ARGUMENTS, ID, INDEX, NAME, SLOT, Calls, Syntax
from puna.chat.tools import Tool
from puna.chat.values import Values
from puna.text.grammar.constraint import Constraint
from puna.text.grammar.lark import ANY_TEXT, NOTHING, Lark, quoted

_SLOTS = {ID: "/[A-Za-z0-9_-]{1,40}/", INDEX: "/[0-9]{1,4}/"}
_GAP = '(" " | "\\n"){0,4}'
_LEADING_SPACE = r"/\s{0,32}/"


def reply_grammar(
    syntax: Syntax, tools: Sequence[Tool], required: bool, parallel: bool, constraint: Constraint | None
) -> str:
    """With a schema and tools that are not `required`, the answer is either JSON or calls."""
    lark, frame = constraint.lark if constraint else Lark(), syntax.frame
    free = lark.name()
    rests = {calls: _after_trigger(lark, calls, tools, parallel, free) for calls in syntax.calls if tools}
    lark.define(free, _text_or_calls(lark, syntax, rests))
    answers = [f"{_GAP} {lark.spelled(calls.trigger)} {rest}" for calls, rest in rests.items()]
    if constraint and not required:
        opening = lark.spelled(frame.text_open.lstrip()) * (syntax.place != "text")
        closing = f"({lark.spelled(frame.turn_end.strip())})?" * bool(frame.text_open.strip())
        answers.append(f"{opening} {constraint.rule} {closing}")
    answer = lark.rule(*answers) if constraint or required else free
    if not frame.think_close or syntax.place in ("answer", "text"):
        return lark.source(answer)

    close, open_ = frame.think_close, frame.think_open.strip()
    gap = f"({lark.spelled(close[len(close.rstrip()) :])})?" * (answer != free)
    reasoning = f"{lark.shortest(f'{ANY_TEXT} {quoted(close.strip())}')} {gap}"
    if syntax.place == "reasoning":
        return lark.source(f"{reasoning} {answer}")
    # A terminal that could swallow the opening must lose to it.
    fixed = required or (constraint and constraint.is_json)
    opening = f"{_GAP} {lark.spelled(open_)}" if fixed else lark.shortest(f"{_LEADING_SPACE} {quoted(open_)}")
    return lark.source(f"({opening} {reasoning})? {answer}")


def _text_or_calls(lark: Lark, syntax: Syntax, rests: dict[Calls, str]) -> str:
    """Any text, up to the first trigger."""
    answers, opening = [ANY_TEXT], ""
    if syntax.place != "text" and any(not calls.trigger for calls in rests):
        opening = lark.spelled(syntax.frame.text_open)  # calls have no mark, so text has
    for calls, rest in rests.items():
        before = ANY_TEXT
        if calls.anchored:
            before = _LEADING_SPACE
            if syntax.lead:
                led = syntax.lead + calls.start[: calls.start.index(calls.trigger)] + calls.trigger
                answers.append(f"{lark.shortest(f'{ANY_TEXT} {quoted(led)}')} {rest}")
        if calls.trigger:
            answers.append(f"{lark.shortest(f'{before} {quoted(calls.trigger)}')} {rest}")
    return " | ".join(
        [f"{opening} {lark.rule(*answers)}", *(rest for calls, rest in rests.items() if not calls.trigger)]
    )


def _after_trigger(lark: Lark, calls: Calls, tools: Sequence[Tool], parallel: bool, free: str) -> str:
    def one(tool: Tool) -> str:
        slots = _SLOTS | {NAME: lark.spelled(tool.name), ARGUMENTS: Values(lark, tool, calls).arguments()}
        return " ".join(slots.get(part) or lark.spelled(part) for part in SLOT.split(calls.call) if part)

    call, start = lark.rule(*map(one, tools)), lark.spelled(calls.start.lstrip().removeprefix(calls.trigger))
    if calls.text_follows and calls.restarts and parallel:
        return lark.rule(f"{start} {call} {lark.spelled(calls.end)} {free}")
    more = f"({lark.spelled(calls.between)} {call})*" if parallel and calls.between is not None else NOTHING
    return lark.rule(f"{start} {call} {more} {lark.rule(*map(lark.spelled, calls.ends))}")
