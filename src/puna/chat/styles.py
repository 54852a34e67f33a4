"""Writes a chat template from a description of its format. In a form, {} stands for what it wraps."""

import json
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ToolStyle:
    """`definition`, `call` and `result` are Jinja expressions of `tool`, `call` and `message`.

    `arguments` are the text that `pair`, an expression of `key` and `value`, gives for each, with `comma` between.
    """

    listing: str
    listed_first: bool = False  # before the system prompt's own text
    gap: str = "\n\n"  # between the two
    definition: str = r"tool | tojson + '\n'"
    lead: str = ""  # between a text and its calls
    calls: str = "{}"
    call: str
    between: str = ""
    pair: str = "''"
    comma: str = ""
    results: str = "{}"
    result: str
    within_turn: bool = False  # results are a part of the assistant's turn, which calls do not end
    reopens: bool = True  # whether the assistant's turn is opened again after results
    thinking: str = ""  # if it is not, this follows them when reasoning is on
    macros: str = ""


@dataclass(frozen=True, kw_only=True)
class Style:
    user: str
    assistant: str
    system: str | None
    text: str = "{}"  # within the assistant's turn
    begin: str = ""
    trims: bool = False  # white space around a message
    always_system: bool = False
    switch: str = ""  # begins the system prompt when reasoning is on
    thinks: bool = True  # unless told otherwise
    thinking: str = ""  # begins a reply when reasoning is on
    not_thinking: str = ""
    thought: str = ""  # the form of earlier reasoning
    no_thought: str = ""
    keeps_thoughts: bool = False  # also from before the user's last message
    empty_thoughts: bool = False  # a reply whose reasoning would be kept has that form even without any
    tools: ToolStyle | None = None

    def template(self) -> str:
        content = _value(self._content("message"))
        turns = {"user": _wrap(self.user, content), "assistant": self._reply()}
        if self.system:
            turns["system"] = _wrap(self.system, content)
        if self.tools:
            turns["tool"] = self._result(self.tools)
        each = "".join(_if(f"message.role == '{role}'", turn) for role, turn in turns.items())
        return self._beginning() + _for("message in messages", each) + _if("add_generation_prompt", self._opening())

    def _content(self, message: str) -> str:
        return f"{message}.content" + " | trim" * self.trims

    def _beginning(self) -> str:
        """A first system prompt that has more than its own text is written here, and taken out of the messages."""
        beginning = _say(self.begin)
        if self.switch or self.thinking != self.not_thinking:
            beginning += _set("thinks", f"enable_thinking if enable_thinking is defined else {self.thinks}")
        if not (self.system and (self.always_system or self.switch or self.tools)):
            return beginning
        beginning += _set("system", f"{self._content('messages[0]')} if messages[0].role == 'system' else ''")
        beginning += _set("messages", "messages[1:] if messages[0].role == 'system' else messages")
        text, wanted = _value("system"), f"system or {self.always_system}"
        if tools := self.tools:
            listing = _if("tools", _wrap(tools.listing, _for("tool in tools", _value(tools.definition))))
            parts = (listing, text) if tools.listed_first else (text, listing)
            text, wanted = _if("tools and system", _say(tools.gap)).join(parts), f"{wanted} or tools"
            beginning += tools.macros
        if self.switch:
            text, wanted = _if("thinks", _say(self.switch)) + text, f"{wanted} or thinks"
        return beginning + _if(wanted, _wrap(self.system, text))

    def _opening(self) -> str:
        """A space that would end the prompt is left for the model, whose tokens begin with theirs."""
        header = _say(self.assistant.partition("{}")[0].rstrip(" "))
        opening = header + _if("thinks", _say(self.thinking), _say(self.not_thinking))
        if not self.tools or self.tools.reopens:
            return opening
        return _if("messages and messages[-1].role == 'tool'", _if("thinks", _say(self.tools.thinking)), opening)

    def _reply(self) -> str:
        before, _, after = self.assistant.partition("{}")
        reply, opening, end = _set("said", self._content("message")), _say(before), _say(after)
        thought = _say(self.no_thought)
        if self.thought:
            reply, thought = reply + self._reasoning(), self._thought()
        if self.tools:
            end = _if("message.tool_calls", _calls(self.tools) + end * (not self.tools.within_turn), end)
        if self.tools and not self.tools.reopens:
            kept = thought if self.tools.thinking else ""
            opening, thought = _if("loop.first or loop.previtem.role != 'tool'", opening + thought, kept), ""
        return reply + opening + thought + _if("said", _wrap(self.text, _value("said"))) + end

    def _reasoning(self) -> str:
        """Many clients send it back as the beginning of the text."""
        opening, close = (_literal(part.strip()) for part in self.thought.split("{}"))
        apart = _set("reasoning", f"reasoning or said.rpartition({close})[0].rpartition({opening})[2] | trim")
        apart += _set("said", f"said.rpartition({close})[2].lstrip()")
        return _set("reasoning", "message.reasoning_content") + _if(f"said and {close} in said", apart)

    def _thought(self) -> str:
        recent = self.keeps_thoughts or "'user' not in messages[loop.index:] | map(attribute='role')"
        written = _wrap(self.thought, _value("reasoning or ''"))
        return _if(f"(reasoning or {self.empty_thoughts}) and {recent}", written, _say(self.no_thought))

    def _result(self, tools: ToolStyle) -> str:
        before, _, after = tools.results.partition("{}")
        turn_end = _say(self.assistant.partition("{}")[2]) * tools.within_turn
        return (
            _if("loop.first or loop.previtem.role != 'tool'", _say(before))
            + _value(tools.result)
            + _if("loop.last or loop.nextitem.role != 'tool'", _say(after))
            + _if("not loop.last and loop.nextitem.role not in ('tool', 'assistant')", turn_end)
        )


def _calls(tools: ToolStyle) -> str:
    pairs = _for("key, value in call.arguments.items()", _if("not loop.first", _say(tools.comma)) + _value(tools.pair))
    arguments = f"{{% set arguments %}}{pairs}{{% endset %}}"
    call = _if("not loop.first", _say(tools.between)) + arguments + _value(tools.call)
    calls = _for("call in message.tool_calls | map(attribute='function')", call)
    return _if("said", _say(tools.lead)) + _wrap(tools.calls, calls)


def _wrap(form: str, inside: str) -> str:
    before, _, after = form.partition("{}")
    return _say(before) + inside + _say(after)


def _say(text: str) -> str:
    return _value(_literal(text)) if text else ""


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _value(expression: str) -> str:
    return f"{{{{ {expression} }}}}"


def _set(name: str, expression: str) -> str:
    return f"{{% set {name} = {expression} %}}"


def _if(condition: str, then: str, otherwise: str = "") -> str:
    if then == otherwise:
        return then
    return f"{{% if {condition} %}}{then}{'{% else %}' * bool(otherwise)}{otherwise}{{% endif %}}"


def _for(items: str, body: str) -> str:
    return f"{{% for {items} %}}{body}{{% endfor %}}"
