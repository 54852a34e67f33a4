"""The units of work that the scheduler sees. A request has a job for each of its choices or texts."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from puna.engine.images import Insets
from puna.engine.lookup import Lookup
from puna.engine.messages import Blend, Event, FinishReason, Generate, Logprob, Piece, Rows, Score, State, Text, Usage
from puna.engine.options import check_length
from puna.engine.runner import Run, Runner
from puna.engine.sampler import Sampler
from puna.errors import RequestError
from puna.graph.step import NONE
from puna.graph.value import Value
from puna.state import saved
from puna.state.store import Sequence, scope_of
from puna.text import TextStream, Tokenizer
from puna.text.guide import Guide
from puna.text.lines import LineLimits

_SNAPSHOT_INTERVAL = 4096  # tokens between the states kept of a long prompt, where states cannot be cut
_NEAR_END = 16
_READ_BYTES, _LEAST_READ = 256 << 20, 32  # of values in a step, and the tokens that it has all the same


class Ticket:
    """One request. Any thread may set `cancelled`."""

    def __init__(self, emit: Callable[[Event], None], blend: Blend | None = None) -> None:
        self.emit, self.blend = emit, blend or Blend()
        self.cancelled = False
        self.waiting: deque[Job] = deque()
        self.unfinished = 0


class Job:
    """Reads some tokens. If it loses its state to others, it reads them again, and nothing else changes."""

    sequence: Sequence  # while it runs
    uses_cache = True
    has_results = False  # whether it must run its last token itself
    values: tuple[Value, ...] = ()  # that it wants in place of the model's result

    def __init__(self, ticket: Ticket, text: Text) -> None:
        self.ticket, self.tokens, self.source = ticket, list(text.tokens), text.source
        self.marks = {*text.marks, *range(_SNAPSHOT_INTERVAL, len(self.tokens), _SNAPSHOT_INTERVAL)}
        self.insets = Insets(text.insets)
        # All that its state depends on besides its tokens. Only jobs of the same scope share a prefix.
        self.scope = scope_of(ticket.blend.digest, self.insets.keys(self.source))
        self.cached: int | None = None
        self.follows: tuple[Job, int] | None = None  # it waits for that job to read that many tokens
        self.finished = False

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.sequence.length

    @property
    def progress(self) -> int:
        """How much it has read, of its source and then of its tokens."""
        return min(self.sequence.source_length, len(self.source)) + self.sequence.length

    @property
    def reusable(self) -> list[int]:
        """The keys of the tokens whose state may come from the cache."""
        return self.keys(len(self.tokens) - self.has_results)

    def keys(self, length: int) -> list[int]:
        """Its first tokens as the prefix tree knows them."""
        return self.tokens[:length] if self.source else self.insets.keys(self.tokens[:length])

    def source_run(self) -> Run:
        return Run(self.sequence, self.source, 0, len(self.source), insets=self.insets, scales=self.ticket.blend.scales)

    def take_source(self, run: Run, results: NDArray[np.float32], runner: Runner) -> None:
        pass

    def run(self, count: int, draft: list[int]) -> Run:
        start, insets = self.sequence.length, None if self.source else self.insets
        return Run(
            self.sequence,
            self.tokens,
            start,
            start + count,
            draft=draft,
            insets=insets,
            scales=self.ticket.blend.scales,
        )

    def take(self, run: Run, results: NDArray[np.float32], runner: Runner) -> int:
        """Use a step's results. Returns the length to commit."""
        return run.end

    def settle(self, runner: Runner) -> None:
        """Called when it is admitted, and after each commit."""


class Encoding(Job):
    uses_cache = False

    def __init__(self, ticket: Ticket, index: int, text: Text, segments: list[int] | None, pooling: str) -> None:
        super().__init__(ticket, text)
        self._index, self._segments, self._pooling = index, segments, pooling

    def source_run(self) -> Run:
        every = range(len(self.source))
        outputs = {"cls": every[:1], "last": every[-1:]}.get(self._pooling, every)
        return replace(super().source_run(), outputs=outputs, segments=self._segments, values=self.values)

    def take_source(self, run: Run, results: NDArray[np.float32], runner: Runner) -> None:
        self.ticket.emit(Rows(self._index, results.copy() if self._pooling == "none" else results.mean(0)))
        self.finished = True


class Scoring(Job):
    def __init__(self, ticket: Ticket, request: Score) -> None:
        super().__init__(ticket, request.text)
        self.uses_cache, self._reported = request.cache, request.start
        self.marks.add(request.start)

    @property
    def reusable(self) -> list[int]:
        return self.keys(self._reported)

    def run(self, count: int, draft: list[int]) -> Run:
        run = super().run(count, draft)
        run.outputs = range(max(run.start, self._reported), run.end)
        return run

    def take(self, run: Run, results: NDArray[np.float32], runner: Runner) -> int:
        if run.outputs:
            self.ticket.emit(Rows(run.outputs.start, results.copy()))
            self._reported = run.end
        self.finished = run.end == len(self.tokens)
        return run.end


class Reading(Scoring):
    def run(self, count: int, draft: list[int]) -> Run:
        most = max(_LEAST_READ, _READ_BYTES // (4 * sum(value.width for value in self.values)))
        return replace(super().run(min(count, most), draft), values=self.values)


class Saving(Job):
    """Leaves out the last token, which the same prompt must run for its logits and a longer one may spell otherwise."""

    def __init__(self, ticket: Ticket, text: Text) -> None:
        super().__init__(ticket, text)
        del self.tokens[-1 if self.source else self.insets.stops_around(len(self.tokens) - 1)[0] :]

    def settle(self, runner: Runner) -> None:
        if not self.unread:
            source, tokens = self.insets.keys(self.source), self.keys(len(self.tokens))
            usage = Usage(len(self.source or self.tokens), cached_tokens=self.cached or 0)
            self.ticket.emit(State(saved.copied(runner.store, self.sequence, source, tokens), usage))
            self.finished = True


class Generation(Job):
    has_results = True

    def __init__(
        self,
        ticket: Ticket,
        request: Generate,
        seed: int,
        choice: int,
        tokenizer: Tokenizer,
        context: int,
        guide: Guide | None = None,
    ) -> None:
        super().__init__(ticket, request.prompt)
        options, length = request.options, len(self.tokens)
        self._prompt, context = self.source or request.prompt.tokens, min(context, options.max_context or context)
        check_length(self._prompt, context, "the prompt")
        self._began = time.perf_counter()
        self._answered: float | None = None  # when it gave its first piece
        self.uses_cache, self._reuses, self.prompt_length = options.cache, options.reuse, length
        if not any(length - _NEAR_END <= mark < length for mark in self.marks):
            self.marks.add(length - 1)  # so that the same prompt can be answered again
        # The last token of a reply needs no place in the context.
        self.limit = context + 1 if options.max_tokens is None else min(context + 1, length + options.max_tokens)
        self.sampler = Sampler(options, seed, choice, self.tokens, tokenizer)
        self.lookup = Lookup(self.tokens)
        self.drafted = 0
        self._choice, self._ends, self._guide = choice, tokenizer.end_tokens, guide
        self._lines = LineLimits(options.min_indent, options.line_deadline)
        self._stream = TextStream(tokenizer, options.stop, continues=request.continues, special=request.guidance.shown)
        for token in request.written[choice] if request.written else ():
            self._append(token, [])

    @property
    def reusable(self) -> list[int]:
        return super().reusable if self._reuses or self.cached is not None else []

    def run(self, count: int, draft: list[int]) -> Run:
        run = super().run(count, self._guide.allowed(draft) if self._guide else draft)
        if run.end == len(self.tokens):
            run.sampler, run.guide = self.sampler, self._guide
            run.outputs = range(run.end - 1, run.end + len(run.draft))
        return run

    def take(self, run: Run, results: NDArray[np.float32], runner: Runner) -> int:
        if not run.outputs:
            return run.end
        texts: list[str] = []
        logprobs, reason, forced = [], None, self._guide.forced if self._guide else ()
        for row, guess in enumerate([*run.draft, NONE], run.first_output):
            token, logprob, surprise = picked(runner, row)
            if not forced:
                self.sampler.observe(surprise)
            if self.sampler.top_logprobs != NONE:
                logprobs.append(Logprob(token, logprob, alternatives(runner, row, self.sampler.top_logprobs)))
            reason = self._append(token, texts)
            if reason or token != guess or forced:
                break
            self.drafted += 1
        read = len(self.tokens) - 1
        # Forced tokens need no logits, unless those are reported, so the next step reads them all as it would a prompt.
        while forced and not reason and self.sampler.top_logprobs == NONE:
            reason = self._append(forced[0], texts)
        self._emit("".join(texts), self.tokens[run.end :], logprobs, reason)
        return read

    def _append(self, token: int, texts: list[str]) -> FinishReason | None:
        self.tokens.append(token)
        if self._guide:
            self._guide.advance(token)
        if token in self._ends:
            return "stop"
        texts.append(self._lines.cut(self._stream.push(token)))
        return "stop" if self._stream.stopped or (self._guide and self._guide.finished) else self._length_reason()

    def settle(self, runner: Runner) -> None:
        if not self.finished and (reason := self._length_reason()):
            self._emit("", [], [], reason)

    def _length_reason(self) -> FinishReason | None:
        return "length" if len(self.tokens) >= self.limit or self._lines.reached else None

    def _emit(self, text: str, tokens: list[int], logprobs: list[Logprob], reason: FinishReason | None) -> None:
        usage, now, prompt = None, time.perf_counter(), [] if self._answered else list(self._prompt)
        self._answered = self._answered or now
        if reason:
            text, self.finished = text + self._lines.cut(self._stream.finish()), True
            counts = len(self._prompt), len(self.tokens) - self.prompt_length, self.cached or 0, self.drafted
            usage = Usage(*counts, self._answered - self._began, now - self._answered)
        stop = self._stream.stop
        self.ticket.emit(Piece(text, tokens, logprobs, self._choice, reason, usage, stop_text=stop, prompt=prompt))


def picked(runner: Runner, row: int) -> tuple[int, float, float]:
    """The token, its log-probability and its surprise."""
    token, logprob, surprise = runner.step.picks[row].item()
    if token == NONE:
        raise RequestError("no token can be picked: either the options forbid all, or the model's weights are damaged")
    return token, logprob, surprise


def alternatives(runner: Runner, row: int, count: int) -> dict[int, float]:
    pairs = zip(runner.step.top_ids[row, :count].tolist(), runner.step.top_logprobs[row, :count].tolist())
    return dict(sorted(pairs, key=lambda pair: (-pair[1], pair[0])))
