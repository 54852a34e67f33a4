"""Translates a grammar in Lark's notation, as OpenAI's custom tools have them, into GBNF."""

import json
import re

from puna.errors import RequestError
from puna.text.grammar.from_regex import regex_to_gbnf

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_TOKEN = re.compile(
    rf"""(?P<space>[ \t\r]+|(?://|\#)[^\n]*|->[ \t]*\w+)
    |(?P<onward>\n\s*+\|)
    |(?P<end>\n\s*)
    |(?P<range>{_STRING}[ \t]*\.\.[ \t]*{_STRING})
    |(?P<string>{_STRING}i?)
    |(?P<regex>/(?:\\.|[^/\\\n])++/[ims]*)
    |(?P<head>[?!]?[A-Za-z_][\w-]*+(?:\.-?\d+)?[ \t]*:)
    |(?P<ignore>%ignore\b)
    |(?P<imports>%import[ \t]+common\b[^\n#/]*)
    |(?P<name>[A-Za-z_]\w*+(?:-\w+)*+)
    |(?P<times>~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{{[\d, ]+\}})
    |(?P<operator>[()\[\]|?*+])
    |(?P<unknown>.)""",
    re.VERBOSE | re.ASCII,
)
_OPERATORS = {"[": "(", "]": ")?"}
_IGNORED = "0-ignored"  # no name in Lark begins with a digit

_DECIMAL = r"(\d+\.\d*|\.\d+)"
_FLOAT = rf"(\d+[eE][+-]?\d+|{_DECIMAL}([eE][+-]?\d+)?)"
# The terminals that `%import common` offers.
_COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": r"[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[+-]?({_FLOAT}|\d+)",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": r"[_a-zA-Z]\w*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
}

Tokens = list[tuple[str, str]]  # the kind of each, and its text


def lark_to_gbnf(source: str) -> str:
    """GBNF has no lexer, so the result also allows texts that Lark's lexer would split into the wrong terminals."""
    statements = _statements(source.removeprefix("\ufeff"))
    ignored = [_expression(rest, "") for (kind, _), *rest in statements if kind == "ignore"]
    gap = _IGNORED if ignored else ""
    lines = [f"root ::= {gap} {_name('start')}"]
    if ignored:
        lines.append(f"{_IGNORED} ::= ({' | '.join(ignored)})*")
    for (kind, text), *rest in statements:
        if kind == "head":
            name = re.split(r"[.:\s]", text.lstrip("?!"))[0]
            lines.append(f"{_name(name)} ::= {_expression(rest, '' if name.isupper() else gap)}")
        elif kind == "imports":
            lines += _imported(text)
        elif kind != "ignore":
            raise _unreadable(text)
    return "\n".join(lines)


def _statements(source: str) -> list[Tokens]:
    statements: list[Tokens] = [[]]
    for token in _TOKEN.finditer(source):
        kind = token.lastgroup or ""
        if kind == "end":
            statements.append([])
        elif kind == "onward":
            statements = statements if statements[-1] or len(statements) == 1 else statements[:-1]
            statements[-1].append(("operator", "|"))
        elif kind == "unknown":
            raise _unreadable(source[token.start() :].partition("\n")[0])
        elif kind != "space":
            statements[-1].append((kind, token[0]))
    return [statement for statement in statements if statement]


def _expression(tokens: Tokens, gap: str) -> str:
    """`gap` is what may follow each terminal."""
    parts = []
    for kind, text in tokens:
        if kind == "operator":
            parts.append(_OPERATORS.get(text, text))
        elif kind == "times":
            bounds = text.strip("~{} \t").replace("..", ",")
            parts.append(f"{{{'0' * bounds.startswith(',')}{bounds}}}")
        elif kind == "name" and not text.isupper():
            parts.append(_name(text))
        else:
            parts.append(f"({_terminal(kind, text)} {gap})")
    return f"({' '.join(parts)})"


def _terminal(kind: str, text: str) -> str:
    match kind:
        case "name":
            return _name(text)
        case "regex":
            pattern, _, flags = text[1:].rpartition("/")
            return regex_to_gbnf(pattern, flags)
        case "string":
            return regex_to_gbnf(_escaped(text.removesuffix("i")), "i" * text.endswith("i"))
        case "range":
            low, high = map(_escaped, re.findall(_STRING, text))
            return regex_to_gbnf(f"[{low}-{high}]")
    raise _unreadable(text)


def _escaped(string: str) -> str:
    """A quoted string as a regular expression."""
    try:
        return re.escape(json.loads(string, strict=False))
    except ValueError as error:
        raise _unreadable(string) from error


def _imported(statement: str) -> list[str]:
    names = re.findall(r"\w+", statement.partition("common")[2])
    aliases = {names[-1]: names[0]} if "->" in statement and names else {name: name for name in names}
    if unknown := set(aliases.values()) - _COMMON.keys():
        raise _unreadable(min(unknown))
    return [f"{_name(alias)} ::= {regex_to_gbnf(_COMMON[name])}" for alias, name in aliases.items()]


def _name(name: str) -> str:
    return "r-" + name.replace("_", "--")


def _unreadable(text: str) -> RequestError:
    return RequestError(f"the Lark grammar has {text[:100]!r}, which puna cannot enforce")
