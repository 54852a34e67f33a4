"""Emphasis, narrower than CommonMark's, which would take the stars of 2*3*4 and the underscores of __init__.py."""

import re
from unicodedata import east_asian_width

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis

_LITERAL = re.compile(
    r"""
    (?<!\w) __[^\W_]\w*?__ (?!\w)        # __init__
    | (?<!\w) _\w+ (?=\.\w|[(/])         # _private_.py
    | (?<=/) \*+ (?=[/.])                # src/**/*.py
    | (?<![^\s(,]) \*+ (?=/|\.[a-z*])    # **/test and *.py
    """,
    re.VERBOSE,
)


def emphasis_plugin(md: MarkdownIt) -> None:
    md.inline.ruler.at("emphasis", _emphasis)


def _emphasis(state: StateInline, silent: bool) -> bool:
    start = state.pos
    if silent or state.src[start] not in "*_":
        return False
    if literal := _LITERAL.match(state.src, start, state.posMax):
        state.pending += literal[0]
        state.pos = literal.end()
        return True
    emphasis.tokenize(state, silent)
    if start and _ends_operand(state.src[start - 1]):
        _treat_as_operator(state, state.pos - start)
    return True


def _treat_as_operator(state: StateInline, length: int) -> None:
    """Stars after an operand open nothing. They may close, as in **A**pple, unless they multiply or raise."""
    following = state.src[state.pos : state.pos + 1]
    joins_operands = following.isdigit() or (length == 1 and (following == "(" or _is_narrow_word(following)))
    for delimiter in state.delimiters[-length:]:
        delimiter.open = False
        delimiter.close = delimiter.close and not joins_operands


def _ends_operand(character: str) -> bool:
    return character in ")]}|%" or _is_narrow_word(character)


def _is_narrow_word(character: str) -> bool:
    """Chinese and Japanese have no spaces, so their emphasis does begin straight after a letter."""
    return character.isalnum() and east_asian_width(character) != "W"
