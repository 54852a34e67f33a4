"""Builds and compiles grammars.

llguidance's lexer takes the longest terminal and never backtracks, so two terminals with a common prefix can hide each
other. One-character terminals cannot, but they are slow where much of the vocabulary matches. So fixed text is
`spelled` character by character, and free text is one terminal.
"""

import json
import re
from functools import cache
from typing import TYPE_CHECKING

from puna.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_SOURCE = 1 << 20  # characters of a schema, a regular expression or a GBNF grammar
# llguidance's own limits miss the quadratic cost of a run of parts that may be empty.
MAX_OPERATORS = 4096
_OPERATOR = re.compile(r"\\[^pP]|([?*{(]|\\[pP])")
TOO_COMPLEX = f"has more than {MAX_OPERATORS} groups, repetitions and Unicode classes"
ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
IMPOSSIBLE = r"/[^\s\S]/"
REASONING_CLOSE = "reasoning_close"  # a capture that tells the closing tag from the same text within a call


class Lark:
    """Builds a Lark grammar. It names each definition, and writes equal ones once."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0

    def name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, *alternatives: str) -> str:
        return self._named("r", "", " | ".join(alternatives))

    def spelled(self, text: str) -> str:
        # Each character is a rule, since every literal would count against llguidance's 65,000 symbols.
        return self.rule(" ".join(self.rule(quoted(character)) for character in text) or NOTHING)

    def terminal(self, body: str) -> str:
        return self._named("T", "", body)

    def shortest(self, body: str) -> str:
        """A terminal that ends as soon as it can, and then wins over all others."""
        return self._named("r", "[lazy]", self.terminal(body))

    def captured(self, capture: str, body: str) -> str:
        return self._named("r", f"[capture={quoted(capture)}]", body)

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _named(self, prefix: str, options: str, body: str) -> str:
        key = prefix, options, body
        if key not in self._names:
            self._names[key] = self.name(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern.encode(errors='replace').decode(), 'dw')}/" if pattern else NOTHING


def compiled(source: str, tokenizer: "LLTokenizer") -> "LLMatcher":
    """Compile a grammar to a matcher, which may be in an error state."""
    from llguidance import LLMatcher, LLParserLimits

    # The default limit on a step is too low for a GBNF rule that has to be read a character at a time.
    limits = LLParserLimits(step_max_items=5_000_000, verbose_errors=False)
    return LLMatcher(tokenizer, source.encode(errors="replace").decode(), log_level=0, limits=limits)


def failure(matcher: "LLMatcher") -> str:
    """The error in one line, without the excerpt of a grammar that the caller never wrote."""
    error = re.split("<backtrace>|<non-verbose/>", matcher.get_error())[0]
    lines = [line.strip() for line in error.replace("NoExtensionBias", "no token can continue it").splitlines()]
    said = " ".join(line for line in lines if line.strip("^ ") and not line.partition("|")[0].strip().isdigit())
    return said.partition("): ")[2][:300] if said.startswith("at ") else said[:300]


def fault(source: str) -> str:
    """The grammar's error, or "". Like `regex` and `compiled`, this must run in a worker."""
    return failure(compiled(source, _bytes_tokenizer()))


def check_size(text: str, what: str) -> None:
    if len(text) > MAX_SOURCE:
        raise RequestError(f"{what} has more than {MAX_SOURCE} characters; shorten it")


def is_too_complex(pattern: str) -> bool:
    return len(pattern) > MAX_OPERATORS and sum(map(bool, _OPERATOR.findall(pattern))) > MAX_OPERATORS


@cache
def _bytes_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
