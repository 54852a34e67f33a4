"""From Markdown to elements: CommonMark with tables, task lists and formulas, in which HTML is text."""

import re
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.gfm_autolink import gfm_autolink_plugin

from puna.server.page.markdown.code import code_block
from puna.server.page.markdown.delimiters import math_plugin, source_of
from puna.server.page.markdown.formulas import typeset
from puna.server.page.markdown.literals import literals_plugin
from puna.server.page.markdown.nodes import Element, Node, verbatim
from puna.server.page.markdown.tables import tables_plugin

_MAX_DEPTH = 40  # less than the depth at which the parser drops text
_LIST_MARKERS = re.compile(r"(?:[ \t>]*(?:[-+*]|\d+[.)])[ \t]+)*")
_LINK = {"target": "_blank", "rel": "noopener noreferrer"}


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """Any other link stays as it was written."""
        return url.lower().startswith(("http://", "https://", "mailto:"))


@cache
def _parser() -> MarkdownIt:
    parser = _Parser("js-default", {"tasklists": True, "inline_definitions": True})
    return parser.use(literals_plugin).use(math_plugin).use(tables_plugin).use(gfm_autolink_plugin)


def parse(text: str, plain: bool = False) -> Element:
    """The text's lines end in line feeds alone. If `plain`, code is not highlighted and formulas are not typeset."""
    root = Element("div", opening=[])
    try:
        _Builder(text.split("\n"), plain).fill(root, _parser().parse(text), 0)
    except RecursionError:
        root.children = [verbatim(text)]
    return root


class _Builder:
    def __init__(self, lines: list[str], plain: bool) -> None:
        self._lines = lines
        self._plain = plain

    def fill(self, root: Element, tokens: list[Token], depth: int) -> None:
        parents = [root]
        for token in tokens:
            if depth + len(parents) > _MAX_DEPTH:
                raise RecursionError
            if token.nesting == 1:
                parents.append(self._open(parents[-1], token))
            elif token.nesting == -1:
                _close(parents.pop())
            elif token.type == "inline":
                self.fill(parents[-1], token.children or [], depth + len(parents))
            elif node := self._leaf(token):
                _append(parents[-1], node)

    def _open(self, parent: Element, token: Token) -> Element:
        """Adds a container to its parent, and returns the element that takes its children."""
        element = Element(token.tag, _attributes(token), lines=_lines_of(token), opening=self._opening(token))
        if token.tag == "table":  # a wide one scrolls
            wrapper = Element("div", {"class": "table"}, lines=element.lines, opening=[])
            parent.children.append(wrapper)
            parent = wrapper
        elif token.tag == "p" and "data-done" in parent.attributes and not parent.children:
            checked = {"checked": ""} if parent.attributes["data-done"] == "true" else {}
            element.children.append(Element("input", {"type": "checkbox", "disabled": ""} | checked))
        parent.children.append(element)
        return element

    def _opening(self, token: Token) -> list[str] | None:
        """The lines that put the parser back inside this container, or None if it cannot be continued."""
        first = token.map[0] if token.map else 0
        if token.tag == "li" and (markers := _LIST_MARKERS.match(self._lines[first])) and markers[0]:
            return [markers[0] + "#"]  # an empty heading holds the item open, and no later line can join it
        if token.tag == "table":
            return self._lines[first : first + 2]
        return [] if token.tag in ("ul", "ol", "blockquote", "tbody") else None

    def _leaf(self, token: Token) -> Node:
        lines = _lines_of(token)
        match token.type:
            case "fence" | "code_block" if lines:
                return self._code(token, lines)
            case "math_inline" | "math_display":
                source = source_of(token.markup, token.content)
                return verbatim(source) if self._plain else typeset(token.content, source, token.type == "math_display")
            case "code_inline":
                return Element("code", {}, [token.content])
            case "softbreak" | "hardbreak":
                return "\n"
            case "hr":
                return Element("hr", lines=lines)
            case "image":  # loading it would tell another origin what was written
                address = str(token.attrs["src"])
                return Element("a", _LINK | {"href": address}, [token.content or address])
            case "definition":  # nothing may refer to it, as in a list of sources
                link = Element("a", _LINK | {"href": token.meta["url"]}, [token.meta["url"]])
                return Element("p", {}, [f"[{token.meta['label']}]: ", link, f" {token.meta['title']}"], lines)
        return token.content

    def _code(self, token: Token, lines: range) -> Element:
        fenced = token.type == "fence"
        language = next(iter(token.info.split()), "")
        figure = code_block(token.content, language, lines.start + fenced, highlight=not self._plain)
        figure.lines = lines
        figure.opening = [self._lines[lines.start]] if fenced else []
        return figure


def _lines_of(token: Token) -> range | None:
    return range(*token.map) if token.map else None


def _attributes(token: Token) -> dict[str, str]:
    attributes = {name: str(value) for name, value in token.attrs.items() if name in ("href", "title", "start")}
    if token.tag == "a":
        attributes |= _LINK
    if "style" in token.attrs:  # a column's alignment; the page's policy forbids inline styles
        attributes["class"] = str(token.attrs["style"]).removeprefix("text-align:")
    if token.tag == "li" and token.info not in ("", "1"):  # it keeps its number, unless all are numbered 1
        attributes["value"] = token.info
    if "checked" in token.meta:
        attributes["data-done"] = "true" if token.meta["checked"] else "false"
    return attributes


def _close(element: Element) -> None:
    """A link without text could not be seen."""
    if "href" in element.attributes and not element.children:
        element.children.append(element.attributes["href"])


def _append(parent: Element, node: Node) -> None:
    """A displayed formula has a line of its own, so a line break after it would add an empty one."""
    previous = parent.children[-1] if parent.children else ""
    if not (node == "\n" and isinstance(previous, Element) and previous.attributes.get("class") == "formula display"):
        parent.children.append(node)
