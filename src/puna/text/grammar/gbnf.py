"""Reads llama.cpp's grammar notation, GBNF."""

import re
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

from puna.errors import RequestError
from puna.text.grammar.lark import check_size

MAX_NESTING = 64
_MAX_REPEATS = 100_000
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", "\\": "\\", '"': '"', "[": "[", "]": "]", "-": "-"}
_CHARACTER = re.compile(r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[-trn\\"\[\]])|[^\\]""")
_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*")
_SPACE_OR_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*")
_NAME = re.compile(r"[A-Za-z0-9-]+")
_REPEAT = re.compile(r"[*+?]|\{\s*(\d{1,9})\s*(,?)\s*(\d{0,9})\s*\}")
_TOKEN = re.compile(r"(!?)(<\[(\d{1,9})\]>|<[^>]*>)")


@dataclass(eq=False)
class Characters:
    ranges: list[tuple[int, int]]
    negated: bool = False


@dataclass(eq=False)
class TokenId:
    id: int
    negated: bool


@dataclass(eq=False)
class Reference:
    name: str


@dataclass(eq=False)
class Series:
    parts: list["Node"] = field(default_factory=list)


@dataclass(eq=False)
class Alternatives:
    parts: list["Node"]


@dataclass(eq=False)
class Repeat:
    part: "Node"
    least: int
    most: int | None


Node = Characters | TokenId | Reference | Series | Alternatives | Repeat


class TokenLookup(Protocol):
    """What is needed to read the tokens that a grammar names."""

    size: int

    def tokenize(self, text: str, *, parse_special: bool = False) -> list[int]: ...


def read_gbnf(source: str, tokenizer: TokenLookup | None = None) -> dict[str, Node]:
    """The rules by name. There is one called root, and one for every reference. Tokens need the tokenizer."""
    check_size(source, "the grammar")
    return _Reader(source.removeprefix("\ufeff"), tokenizer).rules()


class _Reader:
    def __init__(self, source: str, tokenizer: TokenLookup | None) -> None:
        self._source = source
        self._at = 0
        self._tokenizer = tokenizer
        self._used = {"root": 0}

    def rules(self) -> dict[str, Node]:
        rules = {}
        self._match(_SPACE_OR_LINES)
        while self._at < len(self._source):
            name = self._match(_NAME) or self._fail("expected the name of a rule")
            self._match(_SPACE)
            self._expect("::=")
            rules[name[0]] = self._choice(0)
            if self._source[self._at : self._at + 1] not in "\r\n":
                self._fail("expected the end of the line")
            self._match(_SPACE_OR_LINES)
        for used, place in self._used.items():
            if used not in rules:
                self._at = place
                self._fail(f"the rule {used[:100]} is not defined")
        return rules

    def _choice(self, depth: int) -> Node:
        if depth > MAX_NESTING:
            self._fail(f"there are more than {MAX_NESTING} levels of brackets")
        parts = [self._series(depth)]
        while self._take("|"):
            parts.append(self._series(depth))
        return Alternatives(parts) if len(parts) > 1 else parts[0]

    def _series(self, depth: int) -> Node:
        space = _SPACE_OR_LINES if depth else _SPACE
        parts = []
        self._match(_SPACE_OR_LINES)
        while item := self._item(depth):
            while self._match(space) and (repeat := self._match(_REPEAT)):
                item = Repeat(item, *self._bounds(repeat))
            parts.append(item)
        return parts[0] if len(parts) == 1 else Series(parts)

    def _item(self, depth: int) -> Node | None:
        if self._take('"'):
            text = Series()
            while not self._take('"'):
                text.parts.append(Characters([(self._character(),) * 2]))
            return text.parts[0] if len(text.parts) == 1 else text
        if self._take("["):
            return self._class()
        if self._take("."):
            return Characters([], negated=True)
        if self._take("("):
            group = self._choice(depth + 1)
            self._expect(")")
            return group
        if self._tokenizer and (token := self._match(_TOKEN)):
            ids = [int(token[3])] if token[3] else self._tokenizer.tokenize(token[2], parse_special=True)
            if len(ids) != 1 or ids[0] >= self._tokenizer.size:
                self._fail(f"{token[2][:100]!r} is not one of the model's tokens")
            return TokenId(ids[0], bool(token[1]))
        if name := self._match(_NAME):
            self._used.setdefault(name[0], name.start())
            return Reference(name[0])
        return None

    def _class(self) -> Characters:
        found = Characters([], self._take("^"))
        while not self._take("]"):
            low = self._character()
            is_range = not self._source.startswith("-]", self._at) and self._take("-")
            found.ranges.append((low, self._character() if is_range else low))
            if found.ranges[-1][1] < low:
                self._fail("a range runs backwards")
        return found if found.ranges else self._fail("a class of characters is empty")

    def _character(self) -> int:
        text = (self._match(_CHARACTER) or self._fail("there is an unknown escape or an unclosed quote or class"))[0]
        code = int(text[2:], 16) if len(text) > 2 else ord(_ESCAPES[text[1]] if len(text) == 2 else text)
        return code if code <= 0x10FFFF else self._fail(f"{text} is not a character")

    def _bounds(self, repeat: re.Match[str]) -> tuple[int, int | None]:
        if repeat[1] is None:
            return int(repeat[0] == "+"), 1 if repeat[0] == "?" else None
        least = int(repeat[1])
        most = (int(repeat[3]) if repeat[3] else None) if repeat[2] else least
        if not least <= (least if most is None else most) <= _MAX_REPEATS or (repeat[3] and not repeat[2]):
            self._fail(f"a repetition needs the form {{least,most}}, with at most {_MAX_REPEATS}")
        return least, most

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._source, self._at):
            self._at = found.end()
        return found

    def _take(self, text: str) -> bool:
        found = self._source.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _expect(self, text: str) -> None:
        if not self._take(text):
            self._fail(f"expected {text}")

    def _fail(self, cause: str) -> NoReturn:
        line = self._source.count("\n", 0, self._at) + 1
        raise RequestError(f"the grammar has an error on line {line}: {cause}")
