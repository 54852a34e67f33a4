"""Scans text that arrives in pieces. Each method is a generator that yields whenever it needs more."""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]
Sink = Callable[[str], object]

_LOOKAHEAD = 256  # the most white space allowed inside a fixed text
_UNDECIDED = -1


class MismatchError(Exception):
    """The text is not what was expected."""


@lru_cache(maxsize=256)
def _finders(delimiters: tuple[str, ...]) -> tuple[re.Pattern[str], set[str], int]:
    ordered = sorted(delimiters, key=len, reverse=True)
    beginnings = {delimiter[:n] for delimiter in delimiters for n in range(1, len(delimiter))}
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)"), beginnings, max(map(len, delimiters), default=0)


class Scanner:
    """Holds only the text that is still undecided, so the work is linear however the text is cut."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self.ended = False
        self.taken: list[str] = []  # what has been read since the owner last cleared it

    def feed(self, text: str, ended: bool) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self.ended = ended

    def peek(self) -> Scan[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, count: int) -> str:
        self.taken.append(self._text[self._at : self._at + count])
        self._at += len(self.taken[-1])
        return self.taken[-1]

    def take_all(self) -> str:
        return self.take(len(self._text) - self._at)

    def unread(self, text: str) -> None:
        self._text = text + self._text[self._at :]
        self._at = 0

    def run(self, pattern: re.Pattern[str]) -> Scan[str]:
        """Take all the next characters of one class, given as `[...]*`."""
        parts = []
        while (yield from self.peek()) and (found := pattern.match(self._text, self._at)) and found[0]:
            parts.append(self.take(len(found[0])))
        return "".join(parts)

    def until(self, delimiters: tuple[str, ...], sink: Sink) -> Scan[str | None]:
        """Give `sink` the text before the first delimiter.

        Returns the delimiter without taking it, or None at the end.
        """
        finder, beginnings, longest = _finders(delimiters)
        while True:
            text = self._text
            found = finder.search(text, self._at)
            tail = () if self.ended else range(max(self._at, len(text) - longest), len(text))
            held = next((i for i in tail if text[i:] in beginnings), len(text))
            certain = found is not None and found.start() < held
            if count := (found.start() if found and certain else held) - self._at:
                sink(self.take(count))
            if found and certain:
                return found[0]
            if self.ended:
                return None
            yield

    def choose(self, options: Sequence[str], *, exact: bool = False, take: bool = True) -> Scan[int | None]:
        """Take the longest option that comes next, and return its index. Unless `exact`, white space may differ."""
        while True:
            lengths = [self._exactly(option) if exact else self._loosely(option) for option in options]
            if _UNDECIDED not in lengths:
                break
            yield
        found = [(len(options[i].strip()), length, -i) for i, length in enumerate(lengths) if length is not None]
        if not found:
            return None
        _, length, index = max(found)
        self.take(length * take)
        return -index

    def expect(self, *options: str) -> Scan[int]:
        if (index := (yield from self.choose(options))) is None:
            raise MismatchError
        return index

    def _exactly(self, option: str) -> int | None:
        present = self._text[self._at : self._at + len(option)]
        if present == option:
            return len(option)
        return _UNDECIDED if option.startswith(present) and not self.ended else None

    def _loosely(self, option: str) -> int | None:
        """The length that matches the option, ignoring white space.

        Trailing white space is taken only while it is the same.
        """
        text = self._text
        at = self._at
        body = option.rstrip()
        for character in "".join(body.split()):
            while text[at : at + 1].isspace() and at - self._at < len(option) + _LOOKAHEAD:
                at += 1
            if not text.startswith(character, at):
                return _UNDECIDED if at == len(text) and not self.ended else None
            at += 1
        for character in option[len(body) :]:
            if at == len(text) and not self.ended:
                return _UNDECIDED
            at += text.startswith(character, at)
        return at - self._at
