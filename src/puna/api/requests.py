"""From a prompt and its options to a request for the engine, and from the engine's pieces to the caller's."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from puna.api.images import listed
from puna.api.prompts import Input, Messages, Prompts
from puna.engine.messages import Generate
from puna.engine.sampler import Tables
from puna.errors import RequestError
from puna.options.generation import (
    ChatKeywords,
    ConstraintKeywords,
    GenerateKeywords,
    InfillKeywords,
    TemplateKeywords,
    parse_options,
    refuse_inapplicable,
)
from puna.options.table import rows
from puna.results import Piece
from puna.text.guide import Guidance
from puna.validation import checked, refuse_unknown

if TYPE_CHECKING:
    from puna.chat import Prompt
    from puna.chat.format import ChatOptions
    from puna.chat.parser import Parser
    from puna.text.grammar.constraint import Constraint


class GenerationCall:
    """One generation. Its pieces are read in the caller's thread, so that the engine's is not slowed."""

    def __init__(
        self,
        request: Generate,
        constraint: "Constraint | None",
        parser: "Callable[[], Parser] | None" = None,
        unenforced: tuple[str, ...] = (),
    ) -> None:
        self._unenforced = unenforced + tuple(
            f"schema.{place}" for place in (constraint.loosened if constraint else ())
        )
        self.request = request
        self._constraint = constraint
        self._parsers = defaultdict[int, "Parser"](parser)
        self._texts = defaultdict[int, list[str]](list)
        self._written = Counter[int]()  # each choice's tokens so far
        self._reasoned = Counter[int]()  # and those up to its latest reasoning

    def read(self, piece: Piece) -> Piece:
        if piece.prompt and self._unenforced:
            piece = replace(piece, unenforced=self._unenforced)
        if self._parsers.default_factory:
            piece = self._count_reasoning(self._split(piece))
        if self._constraint:
            self._texts[piece.choice].append(piece.text)
            if piece.finish_reason == "stop":
                piece = replace(piece, parsed=self._constraint.parse("".join(self._texts[piece.choice])))
        return piece

    def _split(self, piece: Piece) -> Piece:
        """Move the reasoning and the tool calls out of a piece's text."""
        parser = self._parsers[piece.choice]
        delta = parser.feed(piece.text, ended=piece.finish_reason is not None)
        reason = "tool_calls" if piece.finish_reason == "stop" and parser.called else piece.finish_reason
        return replace(piece, text=delta.text, reasoning=delta.reasoning, tool_calls=delta.calls, finish_reason=reason)

    def _count_reasoning(self, piece: Piece) -> Piece:
        self._written[piece.choice] += len(piece.tokens)
        if piece.reasoning:
            self._reasoned[piece.choice] = self._written[piece.choice]
        if piece.usage:
            piece = replace(piece, usage=replace(piece.usage, reasoning_tokens=self._reasoned[piece.choice]))
        return piece


def completion(
    prompts: Prompts, prompt: Input, given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> GenerationCall:
    refuse_unknown(given, rows(GenerateKeywords), "option")
    rest = dict(given)
    tokenizer = prompts.tokenizer
    constraint = _constraint(prompts, rest)
    around = _take(rest, InfillKeywords)
    suffix = around.pop("suffix", None)
    if around and suffix is None:
        raise RequestError(f"the option {min(around)} goes with a suffix; give one, or leave it out")
    if listed(images := rest.pop("images", None)) and suffix is not None:
        raise RequestError("images cannot go with a suffix; leave out one or the other")
    salt = checked_salt(rest.pop("cache_salt", None))
    options = parse_options(rest, defaults, tokenizer.size)
    refuse_inapplicable(given, options, diffusion=bool(prompts.diffusion))
    text = prompts.completion(prompt, images) if suffix is None else prompts.infill(prompt, suffix, **around)
    # A constraint describes a leading space too.
    continues = bool(constraint or suffix is not None or (not text.source and tokenizer.detokenize(text.tokens[-2:])))
    guidance = Guidance(constraint.lark.source(constraint.rule) if constraint else None)
    request = Generate(text, options, continues, guidance, tables=Tables.of(options, tokenizer), cache_salt=salt)
    return GenerationCall(request, constraint)


def answer(
    prompts: Prompts, messages: Messages, given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> GenerationCall:
    refuse_unknown(given, rows(ChatKeywords), "option")
    rest = dict(given)
    prompts.format()  # This comes first, so that the template's process starts meanwhile.
    constraint = _constraint(prompts, rest)
    chat = chat_options(rest)
    salt = checked_salt(rest.pop("cache_salt", None))
    options = parse_options(rest, defaults, prompts.tokenizer.size)
    refuse_inapplicable(given, options, diffusion=bool(prompts.diffusion))
    exchange, text = prompts.exchange(messages, chat, constraint)
    if next_turn := exchange.syntax.frame.next_turn:  # no token ends this template's turns
        options = msgspec.structs.replace(options, stop=[*options.stop, next_turn])
    continues = bool(constraint) or (exchange.syntax.place == "text" and not text.source)
    tables = Tables.of(options, prompts.tokenizer)
    request = Generate(text, options, continues, exchange.guidance, tables=tables, cache_salt=salt)
    return GenerationCall(request, constraint, exchange.parser, exchange.unused)


def checked_salt(salt: object) -> str:
    return "" if salt is None else checked(salt, str, "cache_salt")


def rendered(prompts: Prompts, messages: Messages, given: Mapping[str, Any]) -> "Prompt":
    rest = dict(given)
    options = chat_options(rest)
    if rest:
        raise RequestError(f"the option {next(iter(rest))} has no bearing on a prompt; leave it out")
    return prompts.opened(messages, options)


def chat_options(given: dict[str, Any]) -> "ChatOptions":
    """Takes its options out of `given`."""
    from puna.chat.format import ChatOptions

    taken = _take(given, TemplateKeywords)
    objects = {name: taken.pop(name) for name in list(taken) if rows(TemplateKeywords)[name].opaque}
    return msgspec.structs.replace(checked(taken, ChatOptions, "option"), **objects)


def _constraint(prompts: Prompts, given: dict[str, Any]) -> "Constraint | None":
    """Takes its options out of `given`."""
    taken = _take(given, ConstraintKeywords)
    strict = taken.pop("strict", rows(ConstraintKeywords)["strict"].default)
    if not taken:
        return None
    from puna.text.grammar.constraint import Constraint

    return Constraint(prompts.tokenizer, **taken, strict=checked(strict, bool, "strict"))


def _take(given: dict[str, Any], table: type) -> dict[str, Any]:
    """Take a table's options out of `given`, and return those that are not None."""
    return {name: value for name in rows(table) if (value := given.pop(name, None)) is not None}
