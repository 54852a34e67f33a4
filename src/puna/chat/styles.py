"""Writes a chat template from a description of its format. In a form, {} stands for what it wraps."""

import json
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolStyle:
    """`definition`, `call` and `result` are Jinja expressions of `tool`, `call` and `message`.

    `arguments` are the text that `pair`, an expression of `key` and `value`, gives for each, with `comma` between.
    """

    listing: str
    definition: str = r"tool | tojson + '\n'"
    lead: str = ""  # between a text and its calls
    calls: str = "{}"
    call: str
    between: str = ""
    pair: str = "''"
    comma: str = ""
    results: str = "{}"
    result: str
    turn_end: str | None = None  # after calls, if it is not the usual one
    reopens: bool = True  # whether the assistant's turn is opened again after results
    macros: str = ""


@dataclass(frozen=True, kw_only=True)
class Style:
    user: str
    assistant: str
    system: str
    text: str = "{}"  # within the assistant's turn
    begin: str = ""
    always_system: bool = False
    switch: str = ""  # begins the system prompt when reasoning is on
    thinks: bool = True  # unless told otherwise
    thinking: str = ""  # begins a reply when reasoning is on
    not_thinking: str = ""
    thought: str = ""  # the form of earlier reasoning
    no_thought: str = ""
    keeps_thoughts: bool = False  # also from before the user's last message
    tools: ToolStyle | None = None

    def template(self) -> str:
        reasons = self.switch or self.thinking != self.not_thinking
        thinks = f"enable_thinking if enable_thinking is defined else {self.thinks}" if reasons else "true"
        opening = _say(self.assistant.partition("{}")[0]) + _if("thinks", _say(self.thinking), _say(self.not_thinking))
        reopens = "true" if not self.tools or self.tools.reopens else "{0} is undefined or {0}.role != 'tool'"
        turns = {
            "user": _wrap(self.user, "{{ message.content }}"),
            "system": _wrap(self.system, "{{ message.content }}"),
            "assistant": self._reply(reopens.format("loop.previtem")),
        } | ({"tool": _result(self.tools)} if self.tools else {})
        pieces = [
            self.tools.macros if self.tools else "",
            f"{{% set thinks = {thinks} %}}{_say(self.begin)}",
            "{% set system = messages[0].content if messages[0].role == 'system' else '' %}",
            "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}",
            self._system(),
            _for("message in turns", "".join(_if(f"message.role == '{role}'", turn) for role, turn in turns.items())),
            _if(f"add_generation_prompt and ({reopens.format('turns[-1]')})", opening),
        ]
        return "".join(pieces)

    def _system(self) -> str:
        text, wanted = "{{ system }}", f"system or {self.always_system}"
        if self.switch:
            text, wanted = _if("thinks", _say(self.switch)) + text, f"{wanted} or thinks"
        if self.tools:
            listing = _wrap(self.tools.listing, _for("tool in tools", _value(self.tools.definition)))
            text, wanted = text + _if("tools", _if("system", _say("\n\n")) + listing), f"{wanted} or tools"
        return _if(wanted, _wrap(self.system, text))

    def _reply(self, opens: str) -> str:
        before, _, after = self.assistant.partition("{}")
        thought, end = _say(self.no_thought), _say(after)
        if self.thought:
            recent = self.keeps_thoughts or "'user' not in turns[loop.index:] | map(attribute='role')"
            written = _wrap(self.thought, "{{ message.reasoning_content }}")
            thought = _if(f"message.reasoning_content and {recent}", written, thought)
        if self.tools:
            last = after if self.tools.turn_end is None else self.tools.turn_end
            end = _if("message.tool_calls", _calls(self.tools) + _say(last), end)
        text = _if("message.content", _wrap(self.text, "{{ message.content }}"))
        return _if(opens, _say(before) + thought) + text + end


def _calls(tools: ToolStyle) -> str:
    pairs = _for("key, value in call.arguments.items()", _if("not loop.first", _say(tools.comma)) + _value(tools.pair))
    arguments = f"{{% set arguments %}}{pairs}{{% endset %}}"
    call = _if("not loop.first", _say(tools.between)) + arguments + _value(tools.call)
    calls = _for("call in message.tool_calls | map(attribute='function')", call)
    return _if("message.content", _say(tools.lead)) + _wrap(tools.calls, calls)


def _result(tools: ToolStyle) -> str:
    before, _, after = tools.results.partition("{}")
    return (
        _if("loop.first or loop.previtem.role != 'tool'", _say(before))
        + _value(tools.result)
        + _if("loop.last or loop.nextitem.role != 'tool'", _say(after))
    )


def _wrap(form: str, inside: str) -> str:
    before, _, after = form.partition("{}")
    return _say(before) + inside + _say(after)


def _say(text: str) -> str:
    return _value(json.dumps(text, ensure_ascii=False)) if text else ""


def _value(expression: str) -> str:
    return f"{{{{ {expression} }}}}"


def _if(condition: str, then: str, otherwise: str = "") -> str:
    return f"{{% if {condition} %}}{then}{{% else %}}{otherwise}{{% endif %}}"


def _for(items: str, body: str) -> str:
    return f"{{% for {items} %}}{body}{{% endfor %}}"
