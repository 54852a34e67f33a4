"""Incremental detokenization, with stop strings."""

import codecs
from collections.abc import Iterable

from puna.errors import RequestError
from puna.text.tokenizer import Tokenizer


class TextStream:
    """The texts that `push` and `finish` return add up to the decoded tokens, cut before the first stop string.

    `continues` says that the tokens follow earlier text, so the first one's leading space is kept. At the start of a
    reply, SentencePiece's leading space is dropped. `special` are the control tokens that count as text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Iterable[str] = (),
        *,
        continues: bool = False,
        special: frozenset[int] = frozenset(),
    ) -> None:
        self.stop: str | None = None  # the stop string that was found
        self._tokenizer = tokenizer
        self._special = special
        self._drop_space = tokenizer.leading_space and not continues
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        stops = [stops] if isinstance(stops, str) else list(stops)
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise RequestError("each stop string must be text that is not empty")
        # Among stop strings that end on the same character, the longest starts first, so it is tried first.
        self._matchers = [_Matcher(stop) for stop in sorted(set(stops), key=len, reverse=True)]
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def push(self, token: int) -> str:
        """Take a token, and return the text that is now certain."""
        piece = self._tokenizer.piece(token, special=token in self._special) or self._in_a_stop(token)
        if piece and self._drop_space:
            piece = piece.removeprefix(b" ")
            self._drop_space = False
        return self._release(self._decoder.decode(piece))

    def _in_a_stop(self, token: int) -> bytes:
        """A control token counts as text if a stop string spells it."""
        spelled = self._tokenizer.piece(token)
        return spelled if any(spelled.decode() in matcher.stop for matcher in self._matchers) else b""

    def finish(self) -> str:
        """The text that was held back. An unfinished character becomes U+FFFD."""
        text = self._release(self._decoder.decode(b"", final=True))
        held = self._held
        self._held = ""
        return text + held

    def _release(self, new: str) -> str:
        if self.stopped:
            return ""
        text = self._held + new
        for end, character in enumerate(new, len(self._held) + 1):
            for matcher in self._matchers:
                if matcher.advance(character):
                    self.stop = matcher.stop
                    self._held = ""
                    return text[: end - len(matcher.stop)]
        certain = len(text) - max((matcher.matched for matcher in self._matchers), default=0)
        self._held = text[certain:]
        return text[:certain]


class _Matcher:
    """Knuth-Morris-Pratt search for one string. Its table grows only as far as the text has matched."""

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.matched = 0
        self._border = 0  # the longest shorter match, for the greatest length in the table
        # By length matched, the longest shorter match that expects another character. Skipping those that expect the
        # same one keeps the work for any one character logarithmic.
        self._fallback = [0]

    def advance(self, character: str) -> bool:
        """Take the next character, and say whether it completes the string."""
        self.matched = self._step(self.matched, character)
        if self.matched == len(self.stop):
            return True
        if self.matched == len(self._fallback):
            border = self._border = self._step(self._border, character) if self.matched > 1 else 0
            self._fallback.append(self._fallback[border] if self.stop[border] == self.stop[self.matched] else border)
        return False

    def _step(self, matched: int, character: str) -> int:
        while matched and self.stop[matched] != character:
            matched = self._fallback[matched]
        return matched + (self.stop[matched] == character)
