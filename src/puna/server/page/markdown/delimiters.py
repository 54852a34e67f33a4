"""Finds formulas between dollars and between backslashed brackets, and keeps Markdown's own rules out of them."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from mdit_py_plugins.texmath.index import RuleDictType, make_inline_func

_MAX_LINES = 100  # of one formula, which bounds the search for its end

# A dollar is also money and a shell's variable, as in "$5 or $10", "Price ($)" and "$HOME/$USER".
DOLLARS = r"""
    (?<![\w$\\]) \$ (
        (?![\s)\],;:/]) (?:\\.|[^$\\`])+? (?<![\s(\[]) (?: (?<=[\w})\]|]) | (?!\$[A-Za-z]) )
        | (?<!\d\ \$) \ (?![\s|]) (?:\\.|[^$\\`\n])+? \ (?!\$[A-Za-z])
    ) \$ (?![\d$_{(])
"""
PARENTHESES = r"\\\(((?:(?!\\\().)+?)\\\)"
_ENVIRONMENT = r"\{(?:equation|align|gather|multline)\*?\}"
_INLINE_RULES = [
    ("math_display", "$$", "$$", r"(?<!\$)\$\$(?!\$)((?:\\text\{[^{}]*\}|\\.|[^$\\`])++)\$\$"),
    ("math_inline", "$", "$", DOLLARS),
    ("math_inline", r"\(", r"\)", PARENTHESES),
    ("math_display", r"\[", r"\]", r"\\\[(?!(?:[^\W_]|,\ ?)+\\\])(.+?)\\\]"),  # \[1\] is only a pair of brackets
    ("math_display", r"\begin{", r"\end{", rf"(\\begin({_ENVIRONMENT})(?:(?!\\begin{_ENVIRONMENT}).)+?\\end\2)"),
]
_MARK = re.compile(rf"`[^`]*`|\\\\|\\\$|\$\$+|\\[\[\]()]|\\(?:begin|end){_ENVIRONMENT}")
_BETWEEN_DOLLARS = re.compile(DOLLARS, re.ASCII | re.VERBOSE)
_CLOSERS = {"$$": "$$", r"\[": r"\]", r"\(": r"\)"}


def math_plugin(md: MarkdownIt) -> None:
    """A formula's token has its LaTeX as `content` and its opening delimiter as `markup`."""
    for name, opener, closer, pattern in _INLINE_RULES:
        compiled = re.compile(pattern, re.ASCII * (opener == "$") | re.DOTALL | re.VERBOSE)
        rule = RuleDictType(name=name, rex=compiled, tmpl="", tag=opener, close=closer)
        md.inline.ruler.before("escape", f"math {opener}", make_inline_func(rule))
    md.block.ruler.before("lheading", "math lines", _formula_lines, {"alt": ["paragraph"]})


def source_of(opener: str, latex: str) -> str:
    return latex if opener == r"\begin{" else opener + latex + _CLOSERS.get(opener, opener)


def _formula_lines(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Makes one paragraph of a formula's lines, or "- b" would start a list and "=" would underline a heading."""
    last = _last_line(state, first, end)
    if last is None:
        return False
    if not silent:
        state.line = last + 1
        state.push("paragraph_open", "p", 1).map = [first, state.line]
        inline = state.push("inline", "", 0)
        inline.content = "\n".join(_line(state, number) for number in range(first, state.line))
        inline.children = []
        state.push("paragraph_close", "p", -1)
    return True


def _last_line(state: StateBlock, first: int, end: int) -> int | None:
    """Where a formula ends that is left open on the first line."""
    opening = _line(state, first)
    closer = _awaited(opening, None)
    if closer is None:
        return _last_line_between_dollars(state, first, end) if "$" in opening else None
    begins_line = opening.startswith(("$$", "\\"))
    for number in range(first + 1, min(end, first + _MAX_LINES)):
        line = _line(state, number)
        if line.startswith("```") or (not begins_line and (not line or state.sCount[number] < state.blkIndent)):
            return None
        closer = _awaited(line, closer)
        if closer is None:
            return number
    # The rest may be still to come. Until then, the lines so far are text.
    unfinished = end == state.lineMax and end - first < _MAX_LINES
    is_sure = opening.rstrip() in _CLOSERS or not any(map(state.isEmpty, range(first, end)))
    return end - 1 if unfinished and is_sure else None


def _last_line_between_dollars(state: StateBlock, first: int, end: int) -> int | None:
    """A single dollar is too common to count as an opening until its formula is seen to close."""
    text = _line(state, first)
    for number in range(first + 1, min(end, first + _MAX_LINES)):
        line = _line(state, number)
        if not line or state.sCount[number] < state.blkIndent:
            break
        text += "\n" + line
        if "$" in line:
            return number if any("\n" in match[0] for match in _BETWEEN_DOLLARS.finditer(text)) else None
    return None


def _awaited(line: str, closer: str | None) -> str | None:
    """The delimiter that is awaited after a line, given the one that was awaited before it."""
    for mark in _MARK.findall(line):
        if mark == closer:
            closer = None
        elif closer is None:
            closer = mark.replace("begin", "end") if mark.startswith(r"\begin") else _CLOSERS.get(mark)
    return closer


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]
