"""Parses a Go template into a syntax tree."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from puna.gotemplate.functions import FUNCTIONS

MAX_SOURCE = 1 << 20
MAX_DEPTH = 100

_SPACE = " \t\r\n"
_OPEN = re.compile(r"\{\{(-[ \t\r\n])?")
_COMMENT = re.compile(r"/\*.*?\*/(?:([ \t\r\n]-)?\}\})", re.DOTALL)
_TOKEN = re.compile(
    r"""(?P<trim>[ \t\r\n]-)?(?P<close>\}\})|(?P<space>[ \t\r\n])|"(?:[^"\\\n]|\\.)*+"|`[^`]*`"""
    r"|[-+]?\d{1,18}(?:\.\d+)?\b|:=|[=,|(]|\)(?:\.\w+)*+|(?:\$\w*|\.?\w+)(?:\.\w+)*+|\."
)
_CONSTANTS = {"true": True, "false": False, "nil": None}


class TemplateError(Exception):
    """A fault in a template. Its message completes a sentence that begins with "the template"."""


@dataclass(frozen=True)
class Literal:
    value: object


@dataclass(frozen=True)
class Lookup:
    """Fields of the dot, of a variable such as $x, or of a call's result."""

    start: "str | FunctionCall | Lookup | Literal"
    fields: list[str]


@dataclass(frozen=True)
class FunctionCall:
    function: str
    arguments: "list[Expression]"


Expression = Literal | Lookup | FunctionCall


@dataclass(frozen=True)
class Action:
    """Prints a value, or gives it to variables."""

    value: Expression
    variables: list[str] = field(default_factory=list)
    declares: bool = False


@dataclass(frozen=True)
class ControlBlock:
    keyword: str  # if, with or range
    action: Action
    body: "list[Node]"
    otherwise: "list[Node]"


@dataclass(frozen=True)
class Jump:
    keyword: str  # break or continue


Node = str | Action | ControlBlock | Jump


class ParseTree:
    """`nodes` are the template, and `words` the names of the fields that it reads, in lower case."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._at = 0
        self._loops = 0
        self._scopes = [{"$"}]
        self._pieces = self._split()
        self._tokens: list[str] = []  # the remaining tokens of the current action, last first
        self.words: set[str] = set()
        self.nodes, ending = self._list()
        if ending:
            raise self._error(f"there is nothing for this {ending} to end")

    def _error(self, message: str) -> TemplateError:
        return TemplateError(f"has an error on line {self._source.count(chr(10), 0, self._at) + 1}: {message}")

    def _split(self) -> Iterator[str | list[str]]:
        """Texts, and the tokens of actions."""
        source = self._source
        trim = False
        while True:
            opening = _OPEN.search(source, self._at)
            text = source[self._at : opening.start() if opening else None]
            text = text.lstrip(_SPACE) if trim else text
            yield text.rstrip(_SPACE) if opening and opening[1] else text
            if not opening:
                return
            self._at = opening.end()
            if comment := _COMMENT.match(source, self._at):
                self._at = comment.end()
                trim = bool(comment[1])
                continue
            tokens = []
            while (token := _TOKEN.match(source, self._at)) and not token["close"]:
                self._at = token.end()
                if not token["space"]:
                    tokens.append(token[0])
            if not token:
                rest = source[self._at : self._at + 20]
                raise self._error(f"{rest!r} cannot be read" if rest else "an action is not closed")
            self._at = token.end()
            trim = bool(token["trim"])
            yield tokens

    def _list(self) -> tuple[list[Node], str]:
        """The nodes up to an end, an else or the end of the source, and which of those it was."""
        nodes: list[Node] = []
        for piece in self._pieces:
            if isinstance(piece, str):
                nodes += [piece] if piece else []
                continue
            self._tokens = piece[::-1]
            if ending := self._take("else", "end"):
                return nodes, ending
            if keyword := self._take("if", "with", "range"):
                nodes.append(self._block(keyword))
            elif keyword := self._take("break", "continue"):
                if not self._loops:
                    raise self._error(f"{keyword} is outside a range")
                nodes.append(Jump(keyword))
            else:
                nodes.append(self._action(1))
            self._finish()
        return nodes, ""

    def _block(self, keyword: str) -> ControlBlock:
        self._scopes.append(set())
        if len(self._scopes) > MAX_DEPTH:
            raise self._error(f"blocks are nested more than {MAX_DEPTH} deep")
        action = self._action(2 if keyword == "range" else 1)
        self._loops += keyword == "range"
        body, ending = self._list()
        self._loops -= keyword == "range"
        otherwise: list[Node] = []
        if ending == "else" and keyword != "range" and self._take(keyword):
            otherwise = [self._block(keyword)]
            ending = "end"
        elif ending == "else":
            self._finish()
            otherwise, ending = self._list()
        if ending != "end":
            raise self._error(f"this {keyword} has no end")
        self._scopes.pop()
        return ControlBlock(keyword, action, body, otherwise)

    def _action(self, most: int) -> Action:
        """Parse an action, which may begin by assigning up to `most` variables."""
        ahead = self._tokens[: -2 * most - 1 : -1]
        count = 1 if ahead[1:2] != [","] else 2
        variables = ahead[: 2 * count : 2]
        sign = ahead[2 * count - 1 : 2 * count]
        if sign not in ([":="], ["="]) or not all(re.fullmatch(r"\$\w*", name) for name in variables):
            variables = []
            sign = []
        del self._tokens[len(self._tokens) - 2 * len(variables) :]
        value = self._pipeline(0)
        self._finish()
        if sign == [":="]:
            self._scopes[-1].update(variables)
        return Action(value, [self._variable(name) for name in variables], sign == [":="])

    def _pipeline(self, depth: int) -> Expression:
        value = self._command([], depth)
        while self._take("|"):
            depth += 1
            value = self._command([value], depth)
        return value

    def _command(self, piped: list[Expression], depth: int) -> Expression:
        if depth > MAX_DEPTH:
            raise self._error(f"calls are nested more than {MAX_DEPTH} deep")
        function = self._take(*FUNCTIONS)
        operands = []
        while self._tokens and self._tokens[-1][0] not in "|)":
            operands.append(self._operand(self._tokens.pop(), depth))
        if function:
            return FunctionCall(function, operands + piped)
        if len(operands) != 1 or piped:
            raise self._error("only a function takes arguments" if operands else "a value is missing")
        return operands[0]

    def _operand(self, token: str, depth: int) -> Expression:
        if token == "(":
            value = self._pipeline(depth + 1)
            if not self._tokens:
                raise self._error("a bracket is not closed")
            return Lookup(value, self._fields(self._tokens.pop()))
        if token[0] in ".$":
            return Lookup(self._variable(token.partition(".")[0]) if token[0] == "$" else ".", self._fields(token))
        if token in FUNCTIONS:
            return FunctionCall(token, [])
        if token in _CONSTANTS:
            return Literal(_CONSTANTS[token])
        if token[0] == "`":
            return Literal(token[1:-1].replace("\r", ""))
        if token[0] in '"+-0123456789':
            return Literal(self._constant(token))
        raise self._error(f"{token[:40]!r} is not a function or keyword that puna knows")

    def _constant(self, token: str) -> object:
        """Go's escapes are among Python's."""
        try:
            if not set(re.findall(r"\\(.)", token)) <= set('abfnrtv\\"xuU0123'):
                raise ValueError
            return ast.literal_eval(token)
        except (ValueError, SyntaxError) as error:
            raise self._error(f"{token[:40]} cannot be read") from error

    def _fields(self, token: str) -> list[str]:
        fields = [name for name in token.split(".")[1:] if name]
        self.words.update(map(str.lower, fields))
        return fields

    def _variable(self, name: str) -> str:
        if not any(name in scope for scope in self._scopes):
            raise self._error(f"the variable {name[:40]} is not defined")
        return name

    def _take(self, *wanted: str) -> str:
        return self._tokens.pop() if self._tokens and self._tokens[-1] in wanted else ""

    def _finish(self) -> None:
        if self._tokens:
            raise self._error(f"{self._tokens[-1][:40]!r} is not expected")


def parse(source: str) -> ParseTree:
    if len(source) > MAX_SOURCE:
        raise TemplateError(f"has more than {MAX_SOURCE} characters")
    return ParseTree(source)
