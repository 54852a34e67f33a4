"""Prompt lookup (n-gram speculation): where the latest tokens have occurred before, draft what followed them then."""

from bisect import bisect_right
from typing import NamedTuple

_KEY_LENGTHS = (4, 2, 1)
_LONGEST = 32  # a longer match says no more
# For matches from each length up, how often the guess is right before anything is known of the text.
_LENGTHS = (1, 2, 3, 4, 6, 9, 16)
_PRIORS = (0.1, 0.2, 0.3, 0.45, 0.6, 0.7, 0.85)
_LEARNING = 0.08


class Guess(NamedTuple):
    token: int
    chance: float  # that it and all the guesses before it are right


class PromptLookup:
    """Follows a growing list of tokens. Every guess is scored, drafted or not, so its odds cost nothing to learn."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._seen = 0
        self._following: dict[tuple[int, ...], int] = {}  # the index after the latest place of each short run
        self._rates = list(_PRIORS)
        self._source = self._matched = 0  # the guess is the token at `source`

    @property
    def unindexed(self) -> int:
        return len(self._tokens) - self._seen

    def guess(self, most: int) -> list[Guess]:
        self._catch_up()
        guesses: list[Guess] = []
        chance = 1.0
        for i in range(most if self._matched else 0):
            chance *= self._rates[bisect_right(_LENGTHS, self._matched + i) - 1]
            if chance < 0.05:
                break
            at = self._source + i  # a run that repeats can reach into its own guess
            guesses.append(Guess(self._tokens[at] if at < self._seen else guesses[at - self._seen].token, chance))
        return guesses

    def _catch_up(self) -> None:
        tokens = self._tokens
        if not self._seen:
            self._seen = len(tokens) - 1
            for n in _KEY_LENGTHS:
                self._following.update(zip(zip(*(tokens[i : self._seen] for i in range(n))), range(n, len(tokens))))
        while self._seen < len(tokens):
            self._advance(tokens[self._seen])

    def _advance(self, token: int) -> None:
        self._seen = end = self._seen + 1
        if self._matched:
            right = self._tokens[self._source] == token
            kind = bisect_right(_LENGTHS, self._matched) - 1
            self._rates[kind] += _LEARNING * (right - self._rates[kind])
            self._source += 1
            self._matched = (self._matched + 1) * right
        for n in (n for n in _KEY_LENGTHS if n <= end):
            key = tuple(self._tokens[end - n : end])
            if self._matched < n and (place := self._following.get(key)):
                self._source = place
                self._matched = self._match_length(place, end)
            self._following[key] = end

    def _match_length(self, place: int, end: int) -> int:
        tokens = self._tokens
        length = 0
        while length < min(place, _LONGEST) and tokens[place - 1 - length] == tokens[end - 1 - length]:
            length += 1
        return length
