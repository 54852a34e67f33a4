"""Steers a reply token by token: masks from a grammar, and the end of reasoning when its budget is spent."""

import codecs
import hashlib
import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from puna.errors import PunaError, RequestError
from puna.text.grammar import matchers
from puna.text.grammar.matchers import Outlook, Position
from puna.text.grammar.pool import over_budget, shared_pool
from puna.text.grammar.tasks import BudgetError, Task, Workload
from puna.text.specials import SpecialFinder
from puna.text.tokenizer import Tokenizer

BYTES_A_TOKEN = 512  # that a vocabulary may take in a worker
_ANCHOR = "\x02"  # merges with nothing, so what follows it is cut as in the middle of a text
_PATIENCE = 0.005  # seconds for which a step waits for one mask, before it goes on without that reply
_MOST_RECENT = 64  # tokens that are sent with a task; a worker asks for any more
# A grammar is slow once its masks have taken this many seconds more than they usually do.
_MAX_DEBT = 0.25
# It stops being slow after this many quick masks in a row for each choice, and four times as many the next time.
_MASKS_TO_PROMOTE = 4
_USUAL_SECONDS = 0.002
_USUAL_SECONDS_A_TOKEN = 4e-8  # of the vocabulary
# A reply is over its budget once its masks have taken so many seconds more than a multiple of the usual.
_MAX_OVERRUN = 5.0
_TOLERATED_FACTOR = 25

_numbers = count()


@dataclass(frozen=True)
class ReasoningBudget:
    """After `tokens` of reasoning, `ending` is written for the model. It holds `close`."""

    tokens: int
    open: str  # empty if the prompt has opened the reasoning
    close: str
    ending: str


@dataclass(frozen=True)
class Guidance:
    """`shown` are the control tokens that count as text, since they give the reply its structure.

    If an `optional` grammar fails, the reply goes on without it.
    """

    grammar: str | None = None
    budget: ReasoningBudget | None = None
    shown: frozenset[int] = frozenset()
    optional: bool = False


class _Speller:
    """Cuts forced text into the tokens that the model would write. `tokens` is llguidance's vocabulary."""

    def __init__(self, tokenizer: Tokenizer, shown: frozenset[int]) -> None:
        self.number = next(_numbers)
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
        self.tokens += [b"\xff<end>"] * (not self.ends)

    def __call__(self, data: bytes) -> list[int]:
        parts = self._finder.split(data.decode())
        return [token for part in parts for token in (self._plain(part) if isinstance(part, str) else [part])]

    def _plain(self, text: str) -> list[int]:
        data = text.encode()
        ids = self._tokenizer.tokenize(_ANCHOR + text)[self._skip :]
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        # The tokenizer normalizes this text, so take the longest token each time.
        ids = []
        at = 0
        while size := next((n for n in range(self._longest, 0, -1) if data[at : at + n] in self._ids), 0):
            ids.append(self._ids[data[at : at + size]])
            at += size
        return ids


class Guides:
    """Makes the guides of one model. That can be slow, so it is not for the thread that runs steps.

    `notify` is called, in another thread, whenever a guide may have become ready.
    """

    def __init__(self, tokenizer: Tokenizer, notify: Callable[[], None] | None = None) -> None:
        self._tokenizer = tokenizer
        self._notify = notify
        self._lock = threading.Lock()
        self._spellers: dict[frozenset[int], _Speller] = {}

    def make(self, guidance: Guidance, choices: int, cancelled: Callable[[], bool] = lambda: False) -> list["Guide"]:
        """Returns once the grammar is compiled. The workers drop its tasks when it is `cancelled`."""
        with self._lock:
            if guidance.shown not in self._spellers:
                self._spellers[guidance.shown] = _Speller(self._tokenizer, guidance.shown)
            speller = self._spellers[guidance.shown]
        grammar = _Grammar(guidance, speller, choices, cancelled, self._notify) if guidance.grammar else None
        guides = [Guide(speller, grammar, choice, guidance.budget) for choice in range(choices)]
        for guide in guides:
            guide.wait()
        return guides


class _Grammar:
    """A request's grammar, whose matchers are in a worker. `histories` are the tokens of its choices."""

    def __init__(
        self,
        guidance: Guidance,
        speller: _Speller,
        choices: int,
        cancelled: Callable[[], bool],
        notify: Callable[[], None] | None,
    ) -> None:
        source = guidance.grammar or ""
        self.optional = guidance.optional
        self.abandoned = False  # once an optional one is over its budget at the start, no other choice tries it
        self.histories: list[list[int]] = [[] for _ in range(choices)]
        self._sent = [0] * choices
        self._vocabulary = speller.number
        self._notify = notify
        self._debt = 0.0
        self._quick_masks = 0  # in a row, while it counts as slow
        self._masks_to_promote = _MASKS_TO_PROMOTE * choices
        self.usual = _USUAL_SECONDS + _USUAL_SECONDS_A_TOKEN * len(speller.tokens)
        digest = hashlib.sha256(source.encode(errors="replace")).digest()
        self.workload = Workload(digest, partial(_answer, source, speller, self.histories), cancelled)
        self.workload.vocabulary_bytes = BYTES_A_TOKEN * len(speller.tokens)

    def submit(self, function: Any, choice: int, *arguments: object) -> Task:
        tokens = self.histories[choice]
        recent = tokens[self._sent[choice] :][-_MOST_RECENT:]
        position = Position(self._vocabulary, self.workload.key, choice, len(tokens), recent)
        self._sent[choice] = len(tokens)
        return shared_pool().submit(Task(self.workload, function, position, *arguments, notify=self._notify))

    def outlook(self, task: Task) -> Outlook:
        """A task's result. Masks that are each a little slow would add up for those who wait behind them."""
        outlook: Outlook = task.result()
        excess = outlook.seconds - self.usual * max(1, len(outlook.masks))
        self._debt = max(0, self._debt + excess)
        self._quick_masks = self._quick_masks + 1 if self.workload.slow and excess <= 0 else 0
        if self._quick_masks >= self._masks_to_promote:  # it was slow only after a restart, or was wrongly suspected
            self._debt = 0
            self._quick_masks = 0
            self._masks_to_promote *= 4
            shared_pool().promote(self.workload)
        elif self._debt > _MAX_DEBT:
            self.workload.slow = True
        return outlook


def _answer(source: str, speller: _Speller, histories: list[list[int]], question: tuple[str, Any]) -> object:
    match question:
        case matchers.VOCABULARY, _:
            return speller.tokens, speller.ends
        case matchers.HISTORY, position:
            return histories[position.choice][: position.length]
        case matchers.SPELLING, data:
            return speller(data)
    return source


class Guide:
    """Follows one choice. After `advance`, the rest may be used only once it is `ready`.

    `forced` are the tokens that must come next, and it is `finished` when the grammar allows nothing more.
    """

    def __init__(
        self, speller: _Speller, grammar: _Grammar | None, choice: int, budget: ReasoningBudget | None
    ) -> None:
        self._speller = speller
        self._grammar = grammar
        self._choice = choice
        self._meter = budget and _Meter(budget)
        self.forced: deque[int] = deque()
        self.finished = False
        self._masks: list[bytes] = []  # for the next token, and after each of an allowed draft
        self._task: Task | None = None
        self._overrun = 0.0
        self._end_reasoning()

    def advance(self, token: int) -> None:
        if self.forced:
            self.forced.popleft()
        if self._grammar:
            self._grammar.histories[self._choice].append(token)
            self._masks = []
        if self._meter:
            self._meter.push(self._speller.tokens[token])
        self._end_reasoning()

    @property
    def intervenes(self) -> bool:
        """Whether tokens are forced, or may be about to be. No draft may then be kept."""
        return bool(self.forced or (self._meter and self._meter.ending()))

    def ready(self) -> bool:
        """Whether it is known what may come next. If not, a worker is asked. This never waits."""
        if self._task and self._task.done:
            self._take(self._task)
        if self._grammar and self._grammar.abandoned:
            self._drop_grammar()
        if not self._grammar or self.forced or self._masks:
            return True
        self._task = self._task or self._grammar.submit(matchers.look_ahead, self._choice, self._ending())
        return False

    def wait_briefly(self) -> None:
        """For as long as an ordinary mask may take."""
        if self._task:
            self._task.wait_briefly(_PATIENCE)

    def wait(self) -> None:
        if not self.ready() and self._task:
            self._take(self._task)

    def replay(self, tokens: list[int]) -> None:
        """Waits at each token, so that it is left with the same forced tokens as the guide that first saw them."""
        for token in tokens:
            self.advance(token)
            self.wait()

    def allowed(self, draft: list[int]) -> list[int]:
        """As much of a draft as could be kept, or none of it if that is not known in time."""
        draft = draft[: next((i for i, token in enumerate(draft) if token in self._speller.ends), None)]
        if self.intervenes or not draft or (self._grammar and self._grammar.workload.slow):
            return []
        if not self._grammar:
            return draft
        task = self._grammar.submit(matchers.check_draft, self._choice, draft)
        task.wait_briefly(_PATIENCE)
        with suppress(PunaError):  # a fault that is not the draft's will be met again
            if task.done:
                self._masks[1:] = self._grammar.outlook(task).masks
                return draft[: len(self._masks) - 1]
        return []

    def write(self, masks: NDArray[np.uint32], draft: list[int]) -> bool:
        """Fill a row for the next token and one after each of an allowed draft. False if anything may come."""
        if self.forced:
            masks[0] = 0
            masks[0, self.forced[0] // 32] = 1 << self.forced[0] % 32
        elif self._grammar:
            for row in range(len(draft) + 1):
                bits = np.frombuffer(self._masks[row], np.uint32)[: masks.shape[1]]
                masks[row, : len(bits)] = bits
                masks[row, len(bits) :] = 0
        return bool(self.forced or self._grammar)

    def _take(self, task: Task) -> None:
        assert self._grammar
        self._task = None
        try:
            outlook = self._grammar.outlook(task)
            self._spend(outlook.seconds - _TOLERATED_FACTOR * self._grammar.usual)
        except RequestError as error:
            if not self._grammar.optional or self._grammar.workload.cancelled():
                raise
            logging.getLogger("puna").warning("a reply goes on without its tools' grammar, since %s", error)
            self._grammar.abandoned |= isinstance(error, BudgetError) and not self._grammar.histories[self._choice]
            self._drop_grammar()
            return
        self.forced.extend(outlook.forced)
        self.finished = outlook.finished
        self._masks = outlook.masks
        if outlook.forced and outlook.forced == self._ending():
            self._meter = None

    def _spend(self, seconds: float) -> None:
        """An ambiguous grammar gets slower with each token, and would keep the slow worker busy for hours."""
        self._overrun = max(0, self._overrun + seconds)
        if self._overrun > _MAX_OVERRUN:
            raise over_budget("takes too long for each token")

    def _drop_grammar(self) -> None:
        self._grammar = None
        self._task = None
        self._end_reasoning()

    def _end_reasoning(self) -> None:
        """With a grammar, its worker says when."""
        if not self._grammar and not self.forced and (ending := self._ending()):
            self.forced.extend(ending)
            self._meter = None

    def _ending(self) -> list[int]:
        ending = self._meter and self._meter.ending()
        return self._speller(ending.encode(errors="replace")) if ending else []


class _Meter:
    """Counts the tokens of the reasoning that a reply begins with."""

    def __init__(self, budget: ReasoningBudget) -> None:
        self._budget = budget
        self._left = budget.tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._recent = ""
        self._inside = not budget.open
        self._over = False

    def push(self, piece: bytes) -> None:
        if self._over:
            return
        open_ = self._budget.open
        close = self._budget.close
        text = self._recent + self._decoder.decode(b"" if piece.startswith(b"\xff<") else piece)
        if self._inside:
            self._left -= 1
            self._recent = text[-len(close) :]
            self._over = close in text
        elif (text := text.lstrip()).startswith(open_):
            self._recent = ""
            self._inside = True
        else:
            self._recent = text
            self._over = not open_.startswith(text)

    def ending(self) -> str:
        """What to write now, if the budget is spent and no character is half written."""
        if self._over or not self._inside or self._left > 0 or self._decoder.getstate()[0]:
            return ""
        close = self._budget.close
        begun = next((n for n in range(len(close) - 1, 1, -1) if self._recent.endswith(close[:n])), 0)
        return close[begun:] if begun else self._budget.ending
