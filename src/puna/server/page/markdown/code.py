"""Code blocks, highlighted by Pygments. Each line is an element, so that a growing block changes only at its end."""

from collections.abc import Iterator
from contextlib import suppress

from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, _TokenType, is_token_subtype
from pygments.util import ClassNotFound

from puna.server.page.markdown.nodes import Element

_CLASSES = {
    Comment.Preproc: "keyword",
    Comment.PreprocFile: "string",
    Comment: "comment",
    String: "string",
    Number: "number",
    Keyword: "keyword",
    Operator.Word: "keyword",
    Name.Tag: "keyword",
    Name.Attribute: "identifier",
    Name.Builtin: "identifier",
    Name.Class: "identifier",
    Name.Decorator: "identifier",
    Name.Function: "identifier",
    Generic.Inserted: "string",
    Generic.Deleted: "deleted",
    Generic.Heading: "identifier",
    Generic.Subheading: "identifier",
    Generic.Prompt: "comment",
}


def code_block(code: str, language: str, first_line: int, highlight: bool) -> Element:
    """The caption counts as the line before the code's first, where the fence is."""
    copy = Element("button", {"class": "copy-code", "aria-label": "Copy code"})
    caption = Element("figcaption", {}, [language or "text", copy], range(first_line - 1, first_line))
    lines = _lines(_tokens(code, _lexer(language if highlight else "")), first_line)
    body = Element("pre", {"tabindex": "0"}, [*lines], range(first_line, first_line + len(lines) + 1), opening=[])
    return Element("figure", {}, [caption, body])


def _lexer(language: str) -> Lexer:
    with suppress(ClassNotFound):
        return get_lexer_by_name(language, stripnl=False, ensurenl=False, startinline=True)
    return TextLexer(stripnl=False, ensurenl=False)


def _tokens(code: str, lexer: Lexer) -> list[tuple[str, str]]:
    """Each is a class and its text. Some lexers lose text, such as an unfinished line, and then nothing is coloured."""
    tokens = [(_class_of(kind), text) for kind, text in lexer.get_tokens(code)]
    return tokens if "".join(text for _, text in tokens) == code else [("", code)]


def _class_of(kind: _TokenType) -> str:
    return next((name for ancestor, name in _CLASSES.items() if is_token_subtype(kind, ancestor)), "")


def _lines(tokens: list[tuple[str, str]], first_line: int) -> list[Element]:
    """A line gets no source range if rendering cannot resume there: it is blank, or within a string or a comment."""
    lines: list[Element] = []
    ended = True
    within_token = False
    for name, text in tokens:
        for piece, is_last in _pieces(text):
            if ended:
                number = first_line + len(lines)
                can_resume = not within_token and piece != "\n"
                lines.append(Element("code", lines=range(number, number + 1) if can_resume else None))
            _append(lines[-1], name, piece)
            ended = piece.endswith("\n")
            within_token = name == "string" or (name == "comment" and not is_last)
    return lines


def _pieces(text: str) -> Iterator[tuple[str, bool]]:
    """The lines of a token's text, and for each whether it is the last."""
    *whole, rest = text.split("\n")
    pieces = [line + "\n" for line in whole] + [rest] * bool(rest)
    return ((piece, number == len(pieces)) for number, piece in enumerate(pieces, 1))


def _append(line: Element, name: str, text: str) -> None:
    if name:
        line.children.append(Element("span", {"class": name}, [text]))
    elif line.children and isinstance(line.children[-1], str):
        line.children[-1] += text
    else:
        line.children.append(text)
