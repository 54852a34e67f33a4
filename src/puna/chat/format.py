"""From a conversation and its options to a prompt, the guidance of its reply, and the means to read that."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from itertools import dropwhile, takewhile
from typing import Any

from puna.chat import history
from puna.chat.call_probes import ToolFormat, tool_format
from puna.chat.checked_grammar import checked_grammar
from puna.chat.messages import INSTRUCTING, REASONING_KEYS, Json
from puna.chat.named import CONTINUATION
from puna.chat.parser import Parser
from puna.chat.probes import Probe
from puna.chat.switches import ReasoningSwitches, place_after
from puna.chat.syntax import Calls, Frame, Place, Syntax
from puna.chat.template import ChatTemplate, Prompt
from puna.chat.tools import Tool, chosen, read_tools
from puna.errors import ContextError, ModelFileError, RequestError
from puna.options.generation import TemplateKeywords
from puna.options.table import struct_of
from puna.text.grammar.constraint import Constraint
from puna.text.guide import Guidance, ReasoningBudget
from puna.text.specials import SpecialFinder


class ChatOptions(struct_of(TemplateKeywords), frozen=True):  # type: ignore[misc, call-arg]
    """`images` are at first as the caller gave them, and by the time of rendering they are `Shown`."""


@dataclass(frozen=True)
class PreparedChat:
    """A prompt, and what is known of its reply."""

    prompt: Prompt
    guidance: Guidance
    syntax: Syntax
    tools: list[Tool]
    unused: tuple[str, ...] = ()  # the parts of tools' schemas that are not enforced, as tools.NAME.PLACE

    def parser(self) -> Parser:
        return Parser(self.syntax, self.tools)


class ChatFormat:
    """A template, and what has been learnt from it. Threads can share one."""

    def __init__(self, template: ChatTemplate, opening: Sequence[Json] = ()) -> None:
        self._opening = opening
        self.template = template
        tokenizer = template.tokenizer
        vocabulary = tokenizer.vocabulary
        self._ends = tokenizer.end_tokens
        self._controls = SpecialFinder(vocabulary.controls)
        self.probe = Probe(self.template.text, self.template.source, [vocabulary.tokens[end] for end in self._ends])
        self._switches = ReasoningSwitches(self.probe)

    @cached_property
    def tools(self) -> ToolFormat:
        return tool_format(self.probe)

    @cached_property
    def frame(self) -> Frame:
        """As a reply shows it: a token that ends it is never seen, and `next_turn` is kept only if it has none."""
        frame = self.probe.frame
        ends_itself = self.probe.before_end(frame.next_turn) != frame.next_turn
        stop = "" if ends_itself else frame.next_turn.rstrip()
        return replace(frame, turn_end=self.probe.before_end(frame.turn_end), next_turn=stop)

    def exchange(
        self, messages: object, options: ChatOptions, constraint: Constraint | None = None, *, checkpoints: bool = False
    ) -> PreparedChat:
        offered = read_tools(options.tools)
        tools, required = chosen(offered, options.tool_choice)
        if required and constraint and not constraint.is_json:
            raise RequestError("a regex or a grammar describes the whole answer, so it cannot go with a required call")
        prompt, place = self._opened(self._checked(messages), offered, options, checkpoints)
        syntax = Syntax(self.frame, place, *((self.tools.calls, self.tools.lead) if tools else ()))
        guided = [] if constraint and not constraint.is_json else tools
        for tool in tools:
            _ = tool.schema  # the parser needs it, and must not wait for a worker
        grammar = None
        unused: list[str] = []
        if tools or constraint:
            grammar, unused = checked_grammar(syntax, guided, required, options.parallel_tool_calls, constraint)
        optional = not (required or constraint or any(tool.strict for tool in tools))
        guidance = Guidance(grammar, self._budget(place, options), self._shown(astuple(syntax)), optional)
        return PreparedChat(prompt, guidance, syntax, tools, tuple(unused))

    def prompt(self, messages: object, options: ChatOptions, *, checkpoints: bool = False) -> Prompt:
        """The conversation alone, with no reply opened."""
        conversation = self._checked(messages)
        tools = read_tools(options.tools)
        variables = self._switches.variables(options.reasoning, options.template_variables)
        return self._render(conversation, tools, variables, False, checkpoints=checkpoints, images=options.images)

    def opened(self, messages: object, options: ChatOptions) -> Prompt:
        """The prompt that `exchange` would give."""
        return self._opened(self._checked(messages), read_tools(options.tools), options, False)[0]

    def _checked(self, messages: object) -> list[Json]:
        """With the model's opening messages, whose system prompt gives way to the conversation's own."""
        given = self._turns([{"role": "user", "content": messages}] if isinstance(messages, str) else messages)
        opening = self._turns(self._opening) if self._opening else []
        own = list(takewhile(lambda message: message["role"] in INSTRUCTING, given))
        if own:
            opening = list(dropwhile(lambda message: message["role"] == "system", opening))
        return [*own, *opening, *given[len(own) :]]

    def _turns(self, messages: object) -> list[Json]:
        return [history.with_reasoning(message, self.template.source) for message in self.template.checked(messages)]

    def _opened(
        self, messages: list[Json], tools: list[Tool], options: ChatOptions, checkpoints: bool
    ) -> tuple[Prompt, Place]:
        last = messages[-1]
        variables = self._switches.variables(options.reasoning, options.template_variables)
        how = {"checkpoints": checkpoints, "images": options.images}
        if last["role"] == "assistant" and not last.get("tool_calls"):
            text = history.text_of(last)
            mark = secrets.token_hex(16)
            if text or last.get("thinking"):
                marked = {"content": text + mark} if text else dict.fromkeys(REASONING_KEYS, last["thinking"] + mark)
                messages = [*messages[:-1], *self._turns([last | {"content": ""} | marked])]
                prompt = self._render(messages, tools, variables, False, cut_at=mark, **how)
                return prompt, "text" if text and not self._inside_reasoning(text) else "reasoning"
            messages = messages[:-1] or messages
        prompt = self._render(messages, tools, variables, True, **how)
        return prompt, "text" if self.template.source == CONTINUATION else place_after(prompt.text, self.frame)

    def _inside_reasoning(self, text: str) -> bool:
        open_ = self.frame.think_open.strip()
        close = self.frame.think_close.strip()
        return bool(open_) and text.lstrip().startswith(open_) and close not in text

    def _render(self, messages: list[Json], tools: list[Tool], variables: Json, opens: bool, **how: Any) -> Prompt:
        def render(turns: list[Json], definitions: list[Json] | None) -> Prompt:
            turns = history.with_roles(turns, self.probe)
            return self.template.render(turns, definitions or self.probe.no_tools, opens, variables, **how)

        if not tools and not any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
            return render(messages, None)
        tools = [tool for tool in tools if tool.listed] or tools  # only a list of them explains how to call
        seal = how["seal"] = secrets.token_hex(16)
        calls = self._sealed(self.tools.calls[0], seal)
        messages = history.with_calls(messages, replace(self.tools, calls=(calls,)))
        if not tools:
            return render(messages, None)
        # The generic syntax has to be explained, also by a template that could list the tools.
        if self.probe.lists_tools and self.tools != ToolFormat():
            try:
                return render(messages, [tool.definition for tool in tools])
            except ContextError:
                raise
            except (RequestError, ModelFileError):
                pass  # Some templates fail on schemas that they do not expect. Any other fault is met again below.
        return render(history.with_tools_described(messages, tools, calls, seal), None)

    def _sealed(self, calls: Calls, seal: str) -> Calls:
        """For calls that puna writes into a message. No text can guess the seal, so only their own tokens count."""
        sealed = partial(self.template.shield.sealed, seal=seal)
        start, call, end = map(sealed, (calls.start, calls.call, calls.end))
        return replace(
            calls, start=2 * seal + start, call=call, end=end, between=calls.between and sealed(calls.between)
        )

    def _budget(self, place: Place, options: ChatOptions) -> ReasoningBudget | None:
        tokens = 0 if options.reasoning is False else options.reasoning_budget
        close = self.frame.think_close
        if tokens is None or not close or place not in ("start", "reasoning"):
            return None
        if close.strip() in options.reasoning_message:
            raise RequestError(f"reasoning_message cannot hold {close.strip()}, which is written after it")
        message = "" if options.reasoning is False else options.reasoning_message
        return ReasoningBudget(
            tokens, self.frame.think_open.strip() * (place == "start"), close.strip(), message + close
        )

    def _shown(self, texts: Iterable[Any]) -> frozenset[int]:
        """The control tokens in some nested texts, other than those that end a reply."""
        found: set[int] = set()
        for text in texts:
            if isinstance(text, str):
                found.update(part for part in self._controls.split(text) if isinstance(part, int))
            elif isinstance(text, list | tuple):
                found |= self._shown(text)
        return frozenset(found - self._ends)
