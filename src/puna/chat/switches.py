"""The template variables that turn reasoning on and off, and set its level of effort."""

from functools import cached_property

from puna.chat.messages import Json
from puna.chat.probes import THINKING_ON, Probe
from puna.chat.syntax import TAG, Frame, Place, squeezed
from puna.errors import RequestError

_THINKING_OFF = dict.fromkeys(THINKING_ON, False)
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


def place_after(prompt: str, frame: Frame) -> Place:
    """Whether a prompt ends by opening the reasoning, by closing it, or with neither."""
    open_ = squeezed(frame.think_open)
    close = squeezed(frame.think_close)
    end = squeezed(prompt[-512:])
    if open_ and end.endswith(open_):
        return "reasoning"
    # Where reasoning is a message of its own, its close looks like the opening of any reply.
    return "answer" if close and end.endswith(close if TAG.fullmatch(close) else open_ + close) else "start"


class ReasoningSwitches:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def variables(self, reasoning: bool | None, given: object) -> Json:
        """The reasoning switches, overridden by the caller's variables.

        Reasoning is on unless the caller turns it off.
        """
        given = {} if given is None else given
        if not isinstance(given, dict):
            raise RequestError("template_variables must be a dict from names to values")
        effort = given.get("reasoning_effort")
        if effort in _EFFORTS:
            given = given | {"reasoning_effort": self._nearest_effort(effort)}
        if reasoning:
            return self._on | THINKING_ON | given
        off = reasoning is False or effort == "none" or not all(given.get(name, True) for name in THINKING_ON)
        return (_THINKING_OFF if off else self._on) | given

    @cached_property
    def _on(self) -> Json:
        """The fewest variables that let the model reason. Some templates mean other things by the later ones."""
        frame = self._probe.frame
        if not frame.think_close:
            return {}
        choices: list[Json] = [{"enable_thinking": True}, THINKING_ON, THINKING_ON | {"reasoning_effort": "high"}]
        return next((each for each in choices if place_after(self._probe.prompt(each), frame) != "answer"), choices[0])

    def _nearest_effort(self, effort: str) -> str:
        """The nearest level that the template accepts; a tie goes to the higher.

        Qwen 3.8, for one, has "xhigh" and no "high".
        """
        wanted = _EFFORTS.index(effort) + 0.1
        return min(self._efforts, key=lambda level: abs(_EFFORTS.index(level) - wanted), default=effort)

    @cached_property
    def _efforts(self) -> list[str]:
        """The levels that the template does not refuse."""
        if "reasoning_effort" not in self._probe.source:
            return []
        return [level for level in _EFFORTS if self._probe.prompt(THINKING_ON | {"reasoning_effort": level})]
