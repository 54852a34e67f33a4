"""Keeps characters that CommonMark takes for markup: in 2*3*4, in __init__.py and in C:\\Users\\.cache."""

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
    | (?<![^\s(,]) \* (?=_[^\W_]+\.\w)   # *_test.go
    | (?<=[^\W_]_) \* (?=[._]\w)         # test_*.py
    | (?<=[(\["]) \* (?=[)\]"](?!\w))    # COUNT(*)
    | (?<=\w\.) _+ (?=[^\W_])            # self._cache
    """,
    re.VERBOSE,
)
_WINDOWS_PATH = re.compile(
    r"(?: (?<=\b[A-Za-z]:)\\(?![(\[]) | (?<!\S)\\\\(?=[\w.-]+\\) ) (?:[\w.\\~-] | \*(?=\.))*", re.VERBOSE
)
_ENDS_OF_LABELS = set(":：。，！？）」”")


def literals_plugin(md: MarkdownIt) -> None:
    md.inline.ruler.before("escape", "path", _path)
    md.inline.ruler.at("emphasis", _emphasis)


def _take_literal(state: StateInline, pattern: re.Pattern[str]) -> bool:
    if literal := pattern.match(state.src, state.pos, state.posMax):
        state.pending += literal[0]
        state.pos = literal.end()
    return bool(literal)


def _path(state: StateInline, silent: bool) -> bool:
    return not silent and _take_literal(state, _WINDOWS_PATH)


def _emphasis(state: StateInline, silent: bool) -> bool:
    start = state.pos
    if silent or state.src[start] not in "*_":
        return False
    if _take_literal(state, _LITERAL):
        return True
    emphasis.tokenize(state, silent)
    run = state.src[start : state.pos]
    before = state.src[start - 1] if start else " "
    if _ends_operand(before) or (run == "*" and before in ".!"):
        _treat_as_operator(state, len(run))
    elif run == "**" and before in _ENDS_OF_LABELS:  # CommonMark leaves **Note:**text open
        for delimiter in state.delimiters[-2:]:
            delimiter.close = True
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
