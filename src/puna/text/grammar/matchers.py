"""llguidance's matchers, in a worker. Each is a function of a grammar and some tokens, so any worker can rebuild it."""

import time
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from puna.errors import RequestError
from puna.text.grammar.lark import REASONING_CLOSE, compiled, failure
from puna.text.grammar.worker import BUILD_SECONDS, MAX_SECONDS, State, ask, expect

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

KEPT_VOCABULARIES = 2
_KEPT_GRAMMARS = 4  # an agent sends the same tools with every turn
_KEPT_SPELLINGS = 1024

# The questions that a task may ask, each with one argument.
VOCABULARY = "vocabulary"
SOURCE = "source"
HISTORY = "history"
SPELLING = "spelling"


class Position(NamedTuple):
    """A choice after `length` tokens, of which `recent` are those that its home has not been sent."""

    vocabulary: int
    grammar: bytes  # a digest
    choice: int
    length: int
    recent: list[int]


class Outlook(NamedTuple):
    """What may come next: some forced tokens, or those in a mask. For a draft, a mask after each token."""

    finished: bool
    forced: list[int]
    masks: list[bytes]
    seconds: float  # of processor time, without any compiling


def look_ahead(state: State, position: Position, ending: list[int]) -> Outlook:
    """An `ending` for the reasoning is forced as soon as it would close it, which it does not within a call."""
    matcher, began = _matcher(state, position)
    if ending and _closes_reasoning(matcher, ending):
        return Outlook(False, ending, [], time.process_time() - began)
    forced = [] if matcher.is_stopped() else matcher.compute_ff_tokens()
    finished = matcher.is_stopped()
    masks = [] if forced else [matcher.compute_bitmask()]
    if matcher.is_error():
        raise RequestError(f"the constraint cannot be enforced: {failure(matcher)}")
    return Outlook(finished, forced, masks, time.process_time() - began)


def _closes_reasoning(matcher: "LLMatcher", tokens: list[int]) -> bool:
    trial = matcher.deep_copy()
    return trial.try_consume_tokens(tokens) == len(tokens) and trial.get_capture(REASONING_CLOSE) is not None


def check_draft(state: State, position: Position, draft: list[int]) -> Outlook:
    """A draft is kept up to a token that is not allowed, or after which the grammar leaves no choice."""
    matcher, began = _matcher(state, position)
    masks: list[bytes] = []
    consumed = 0
    for token in draft[: matcher.validate_tokens(draft)]:
        matcher.consume_token(token)
        consumed += 1
        if matcher.is_stopped() or matcher.compute_ff_tokens():
            break
        mask = matcher.compute_bitmask()
        masks.append(masks[-1] if masks and mask == masks[-1] else mask)  # the same object is sent only once
    matcher.rollback(consumed)
    if matcher.is_error():  # a token that was only guessed must not fail the reply
        del state[position.choice]
        masks = []
    return Outlook(False, [], masks, time.process_time() - began)


def _matcher(state: State, position: Position) -> tuple["LLMatcher", float]:
    """The choice's matcher at a position, and the processor's time once it had been found or built."""
    matcher, length = state.get(position.choice, (None, 0))
    missing = position.length - length
    if matcher is None or not 0 <= missing <= len(position.recent):
        if "initial" not in state:
            state["initial"] = _initial(position.vocabulary, position.grammar)
        matcher = state["initial"].deep_copy()
        missing = position.length
    if missing > len(position.recent):
        expect(BUILD_SECONDS)
        matcher.consume_tokens(ask((HISTORY, position))[: missing - len(position.recent)])
        missing = len(position.recent)
    began = time.process_time()
    if missing:
        matcher.consume_tokens(position.recent[-missing:])
    state[position.choice] = matcher, position.length
    return matcher, began


@lru_cache(_KEPT_GRAMMARS)
def _initial(vocabulary: int, grammar: bytes) -> "LLMatcher":
    tokenizer = _tokenizer(vocabulary)
    expect(BUILD_SECONDS)
    return compiled(ask((SOURCE, grammar)), tokenizer)


@lru_cache(KEPT_VOCABULARIES)
def _tokenizer(vocabulary: int) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    expect(MAX_SECONDS)
    tokens, ends = ask((VOCABULARY, vocabulary))
    tokenizer = _RemoteTokenizer(tokens, ends[0] if ends else len(tokens) - 1)
    library = LLTokenizer(TokenizerWrapper(tokenizer), eos_token=ends or None)
    tokens.clear()  # the library has its own copy
    return library


class _RemoteTokenizer:
    """What llguidance asks of a tokenizer. The real one is large, so it stays in the parent."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], end: int) -> None:
        self.tokens = tokens
        self.eos_token_id = end
        self._spelling = lru_cache(_KEPT_SPELLINGS)(lambda data: ask((SPELLING, data)))

    def __call__(self, data: bytes) -> list[int]:
        return list(self._spelling(data))
