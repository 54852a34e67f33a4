"""A request that can move to another engine and go on from what its caller already has."""

import secrets
import time
from collections import Counter
from dataclasses import replace

import msgspec

from puna.engine.messages import Encode, Event, Generate, Read, Request, Rows, Score
from puna.results import Piece


class Resumable:
    """The new engine prefills the prompt and the tokens that were written so far.

    Mirostat and diffusion have state that the tokens do not give. Those start again, and what they repeat is dropped.
    """

    def __init__(self, request: Request, diffusion: bool) -> None:
        self._written: dict[int, list[int]] = {}  # for each choice that has not ended
        self._starts_again = diffusion
        if isinstance(request, Generate):
            if request.options.seed is None:
                request = replace(request, options=msgspec.structs.replace(request.options, seed=secrets.randbits(64)))
            self._written = {choice: [] for choice in range(request.options.n)}
            self._starts_again |= bool(request.options.mirostat)
        self.request = request
        self._repeats = Counter[int]()  # tokens of each choice that will come again
        self._texts: set[int] = set()  # whose rows have come
        self._rows = 0  # of logits
        self._began = time.perf_counter()
        self._answered = dict[int, float]()

    def rest(self) -> Request:
        """What to ask of the next engine."""
        if not isinstance(self.request, Generate):
            return self.request
        if self._starts_again:
            self._repeats = Counter({choice: len(tokens) for choice, tokens in self._written.items()})
        given = {choice: [] if self._starts_again else list(tokens) for choice, tokens in self._written.items()}
        return replace(self.request, written=given)

    def fresh(self, event: Event) -> list[Event]:
        """As much of an event as the caller has not had."""
        match event, self.request:
            case Piece() as piece, _:
                return self._fresh_piece(piece)
            case Rows(index), Encode():
                repeated = index in self._texts
                self._texts.add(index)
                return [] if repeated else [event]
            case Rows(index, values), Score() | Read():
                first = max(self._rows, index)
                self._rows = max(self._rows, index + len(values))
                return [Rows(first, values[first - index :])] if first < self._rows else []
        return [event]

    def _fresh_piece(self, piece: Piece) -> list[Event]:
        choice = piece.choice
        now = time.perf_counter()
        if self._repeats[choice] > 0:
            self._repeats[choice] -= len(piece.tokens)
            return []
        if piece.prompt and choice in self._answered:
            piece = replace(piece, prompt=[])
        answered = self._answered.setdefault(choice, now)
        self._written[choice] += piece.tokens
        if usage := piece.usage:
            del self._written[choice]
            cached = min(usage.cached_tokens, usage.prompt_tokens)
            usage = replace(usage, prompt_seconds=answered - self._began, completion_seconds=now - answered)
            piece = replace(piece, usage=replace(usage, cached_tokens=cached))
        return [piece]
