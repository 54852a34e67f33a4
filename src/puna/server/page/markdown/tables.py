"""Keeps what GitHub's tables lose: the bars within a cell's formula or code, and cells past the last column."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_core import StateCore

from puna.server.page.markdown.delimiters import DOLLARS, PARENTHESES

_HIDDEN_BAR = "\0"  # no text has this, since the parser has replaced it
_SPAN = re.compile(rf"(?P<code>`[^`]+`) | (?={DOLLARS})\$(?:\\.|[^$\\])+\$ | {PARENTHESES}", re.ASCII | re.VERBOSE)


def tables_plugin(md: MarkdownIt) -> None:
    md.enable("table")
    md.core.ruler.before("block", "hide bars", _hide_bars)
    md.core.ruler.after("block", "keep extra cells", _keep_extra_cells)
    md.core.ruler.after("keep extra cells", "restore bars", _restore_bars)


def _hide_bars(state: StateCore) -> None:
    lines = state.src.split("\n")
    state.src = "\n".join(_SPAN.sub(_without_bars, line) if "|" in line else line for line in lines)


def _without_bars(span: re.Match[str]) -> str:
    """In a table's code, a backslash only escapes the bar. In a formula it makes a double bar, and so must stay."""
    return re.sub(r"(?<!\\)\|" if span["code"] else r"\|", _HIDDEN_BAR, span[0])


def _keep_extra_cells(state: StateCore) -> None:
    lines = state.src.split("\n")
    cells: list[str] = []
    for number, token in enumerate(state.tokens):
        if token.type == "tr_open" and token.map:
            row = lines[token.map[0]].lstrip(" \t>").removeprefix("|").rstrip(" \t|")
            cells = escapedSplit(row)
        elif token.type == "td_open":
            del cells[:1]
        elif token.type == "tr_close" and state.tokens[number - 1].type == "td_close" and cells:
            state.tokens[number - 2].content += " |" + "|".join(cells)


def _restore_bars(state: StateCore) -> None:
    for token in state.tokens:
        token.content = token.content.replace(_HIDDEN_BAR, "|")
