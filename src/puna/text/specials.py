"""Finds special tokens in text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

Part = str | int  # plain text, or the id of a special token


def joined(parts: Iterable[Part]) -> Iterator[Part]:
    """The parts, with each run of texts as one."""
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        yield from ["".join(map(str, run))] if is_text else run


class SpecialFinder:
    """Finds the leftmost and then the longest of some token texts.

    The tokenizers library can do this too, but only by a switch that all threads share. A regular expression of all
    the texts takes too long to compile, as a vocabulary may have thousands.
    """

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        lengths = defaultdict(set)
        for text in tokens:
            lengths[text[:2]].add(len(text))
        self._lengths = {start: sorted(found, reverse=True) for start, found in lengths.items()}
        self._start = re.compile("|".join(map(re.escape, {text[0] for text in tokens})) or "(?!)")

    def split(self, text: str) -> Iterator[Part]:
        """The ids of the tokens in `text` and the non-empty texts between them, in order."""
        done = position = 0
        while self._tokens and (candidate := self._start.search(text, position)):
            start = candidate.start()
            found = self._longest_at(text, start)
            position = start + (len(found) or 1)
            if found:
                if start > done:
                    yield text[done:start]
                yield self._tokens[found]
                done = position
        if done < len(text):
            yield text[done:]

    def _longest_at(self, text: str, start: int) -> str:
        for length in (*self._lengths.get(text[start : start + 2], ()), 1):
            if (found := text[start : start + length]) in self._tokens:
                return found
        return ""
