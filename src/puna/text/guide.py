"""Steers a reply token by token: masks from a grammar, and the end of reasoning when its budget is spent."""

import codecs
import threading
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from puna.errors import RequestError
from puna.text.grammar.lark import compiled, failure
from puna.text.specials import SpecialFinder
from puna.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_ANCHOR = "\x02"  # merges with nothing, so what follows it is cut as in the middle of a text


@dataclass(frozen=True)
class Budget:
    """After `tokens` of reasoning, `ending` is written for the model. It holds `close`."""

    tokens: int
    open: str  # empty if the prompt has opened the reasoning
    close: str
    ending: str


@dataclass(frozen=True)
class Guidance:
    """`shown` are the control tokens that count as text, since they give the reply its structure."""

    grammar: str | None = None
    budget: Budget | None = None
    shown: frozenset[int] = frozenset()


class _Speller:
    """Cuts forced text into the tokens that the model would write. It is also what llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, shown: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._finder = SpecialFinder({tokenizer.vocabulary.tokens[token]: token for token in shown})
        self._skip = len(tokenizer.tokenize(_ANCHOR))
        self.tokens = [tokenizer.piece(token, special=token in shown) for token in range(tokenizer.size)]
        self.ends = sorted(tokenizer.end_tokens)
        for token in self.ends:
            self.tokens[token] = b""
        self._ids = {piece: token for token, piece in enumerate(self.tokens) if piece}
        self._longest = max(map(len, self.tokens))
        # llguidance keeps a token that begins with this byte out of all text.
        self.tokens = [piece or b"\xff<%d>" % token for token, piece in enumerate(self.tokens)]
        self.eos_token_id = self.ends[0] if self.ends else tokenizer.size
        self.tokens += [b"\xff<end>"] * (not self.ends)
        self._library: LLTokenizer | None = None

    def __call__(self, data: bytes) -> list[int]:
        parts = self._finder.split(data.decode())
        return [token for part in parts for token in (self._plain(part) if isinstance(part, str) else [part])]

    def library(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        self._library = self._library or LLTokenizer(TokenizerWrapper(self), eos_token=self.ends or None)
        return self._library

    def _plain(self, text: str) -> list[int]:
        data, ids = text.encode(), self._tokenizer.tokenize(_ANCHOR + text)[self._skip :]
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        ids, at = [], 0  # the tokenizer normalizes this text, so take the longest token each time
        while size := next((n for n in range(self._longest, 0, -1) if data[at : at + n] in self._ids), 0):
            ids.append(self._ids[data[at : at + size]])
            at += size
        return ids


class Guides:
    """Makes the guides of one model. That can be slow, so it is not for the thread that runs steps."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._spellers: dict[frozenset[int], _Speller] = {}

    def make(self, guidance: Guidance, count: int) -> list["Guide"]:
        with self._lock:
            if guidance.shown not in self._spellers:
                self._spellers[guidance.shown] = _Speller(self._tokenizer, guidance.shown)
            speller = self._spellers[guidance.shown]
            library = speller.library() if guidance.grammar else None
        matcher = compiled(guidance.grammar, library) if guidance.grammar and library else None
        return [Guide(speller, matcher and matcher.deep_copy(), guidance.budget) for _ in range(count)]


class Guide:
    """Follows one choice. `forced` are the tokens that must come next."""

    def __init__(self, speller: _Speller, matcher: "LLMatcher | None", budget: Budget | None) -> None:
        self._speller, self._matcher = speller, matcher
        self._meter = budget and _Meter(budget)
        self.forced: deque[int] = deque()
        self._look_ahead()

    @property
    def finished(self) -> bool:
        """Whether the grammar is complete and allows nothing more."""
        return bool(self._matcher and self._matcher.is_stopped())

    def allowed(self, draft: list[int]) -> list[int]:
        """As much of a draft as could be kept."""
        if self.forced:
            return []
        draft = draft[: next((i for i, token in enumerate(draft) if token in self._speller.ends), None)]
        return draft[: self._matcher.validate_tokens(draft)] if self._matcher and draft else draft

    def write(self, masks: NDArray[np.uint32], draft: list[int]) -> bool:
        """Fill a row for the next token and one after each of an allowed draft. False if anything may come."""
        if self.forced:
            masks[0] = 0
            masks[0, self.forced[0] // 32] = 1 << self.forced[0] % 32
        elif self._matcher:
            for row in range(len(draft) + 1):
                self._matcher.consume_tokens(draft[row - 1 : row] if row else [])
                bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: masks.shape[1]]
                masks[row, : len(bits)], masks[row, len(bits) :] = bits, 0
            self._matcher.rollback(len(draft))
        return bool(self.forced or self._matcher)

    def advance(self, token: int) -> None:
        if self.forced:
            self.forced.popleft()
        if self._matcher:
            self._matcher.consume_token(token)
        if self._meter:
            self._meter.push(self._speller.tokens[token])
        self._look_ahead()

    def check(self) -> None:
        if self._matcher and self._matcher.is_error():
            raise RequestError(f"the constraint cannot be enforced: {failure(self._matcher)}")

    def _look_ahead(self) -> None:
        if not self.forced and self._meter and (ending := self._meter.ending()):
            self.forced.extend(self._speller(ending.encode(errors="replace")))
        if not self.forced and self._matcher and not self.finished:
            self.forced.extend(self._matcher.compute_ff_tokens())
        self.check()


class _Meter:
    """Counts the tokens of the reasoning that a reply begins with."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._left = budget, budget.tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._recent, self._inside, self._over = "", not budget.open, False

    def push(self, piece: bytes) -> None:
        if self._over:
            return
        open_, close = self._budget.open, self._budget.close
        text = self._recent + self._decoder.decode(b"" if piece.startswith(b"\xff<") else piece)
        if self._inside:
            self._left -= 1
            self._recent, self._over = text[-len(close) :], close in text
        elif (text := text.lstrip()).startswith(open_):
            self._recent, self._inside = "", True
        else:
            self._recent, self._over = text, not open_.startswith(text)

    def ending(self) -> str:
        """What to write now, if the budget is spent and no character is half written."""
        if self._over or not self._inside or self._left > 0 or self._decoder.getstate()[0]:
            return ""
        self._over, close = True, self._budget.close
        begun = next((n for n in range(len(close) - 1, 1, -1) if self._recent.endswith(close[:n])), 0)
        return close[begun:] if begun else self._budget.ending
