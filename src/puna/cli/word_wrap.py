"""Word wrapping for text that arrives in pieces."""

import os
import unicodedata
from collections.abc import Callable
from typing import TextIO

_NARROWEST = 10  # columns; a terminal that does not know its size reports none
_TAB = 8
_FENCE = "```"
_JOINER = "\u200d"


def terminal_columns(stream: TextIO) -> int:
    """The terminal's width, or zero for a file or a pipe. It is not cached, since the window may be resized."""
    try:
        return os.get_terminal_size(stream.fileno()).columns
    except (OSError, ValueError):
        return 0


class WordWrapper:
    """Holds a word back until it is known whether it fits the line.

    Words that are longer than a line, and fenced code, are left for the terminal to fold, so that they can be copied.
    """

    def __init__(self, columns: Callable[[], int]) -> None:
        self._columns = columns
        self._column = 0
        self._gap = ""  # the spaces before the word, which a line break would replace
        self._word = ""
        self._overlong = False  # whether the word's beginning has been written already
        self._fenced = False

    def feed(self, text: str) -> str:
        """What can be written now. A line feed flushes all that is held back."""
        if (columns := self._columns()) < _NARROWEST:
            return self._release(self._gap) + text
        return "".join(self._add(character, columns) for character in text)

    def _add(self, character: str, columns: int) -> str:
        if character in " \t\n":
            ready = self._place(columns) if self._word else ""
            self._overlong = False
            if character == "\n":
                return ready + self._end_line(columns)
            self._gap += character
            return ready
        ready = ""
        if self._word and _may_break(self._word[-1], character):
            ready = self._place(columns)
            self._overlong = False
        elif len(self._word) >= columns:
            ready = self._place(columns)
            self._overlong = True
        self._word += character
        return ready

    def _end_line(self, columns: int) -> str:
        gap = self._gap if self._after_gap() < columns else ""
        self._gap = ""
        self._column = 0
        return gap + "\n"

    def _place(self, columns: int) -> str:
        if not self._column and self._word.startswith(_FENCE) and self._word.count(_FENCE) == 1:
            self._fenced = not self._fenced
        width = _width(self._word)
        gap = self._gap
        start = self._after_gap()
        # The last column stays free, since some terminals start a new line as soon as it is filled.
        if self._column and start + width >= columns and not (self._fenced or self._overlong):
            gap = "\n"
            start = 0
        self._column = start + width
        return self._release(gap)

    def _release(self, gap: str) -> str:
        placed = gap + self._word
        self._gap = ""
        self._word = ""
        return placed

    def _after_gap(self) -> int:
        offset = self._column % _TAB
        return self._column - offset + len((" " * offset + self._gap).expandtabs(_TAB))


def _may_break(before: str, after: str) -> bool:
    """Chinese and Japanese break between characters, though not after an opening bracket or before a mark."""
    if before.isascii() and after.isascii():
        return False
    opening = ("Ps", "Pi")
    kind = unicodedata.category(after)
    clings = kind in ("Cf", "Sk", "Lm") or kind[0] == "M" or (kind[0] == "P" and kind not in opening)
    if clings or before == _JOINER or unicodedata.category(before) in opening:
        return False
    return any(unicodedata.east_asian_width(character) in "WF" for character in (before, after))


def _width(word: str) -> int:
    if word.isascii():
        return len(word)

    from wcwidth import wcswidth

    return max(0, wcswidth(word))
