"""The units of work that the scheduler sees. A request has a job for each of its choices or texts."""

import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from puna.engine.messages import AdapterScales, Event, Generate, Restore, Rows, Score, State, TokenizedPrompt
from puna.engine.multimodal import MultimodalInputs
from puna.engine.options import check_length
from puna.engine.prompt_lookup import PromptLookup
from puna.engine.runner import Run, Runner
from puna.engine.sampler import Sampler, Tables
from puna.engine.tasks import Need, Slices
from puna.errors import RequestError
from puna.graph.step import NONE
from puna.graph.value import Value
from puna.results import FinishReason, Logprob, Piece, Usage
from puna.state import saved
from puna.state.kv_cache import Sequence, salt_digest, scope_of
from puna.state.prefix_tree import Key
from puna.text import TextStream, Tokenizer
from puna.text.guide import Guide
from puna.text.lines import LineLimits

_SNAPSHOT_INTERVAL = 4096  # tokens between the states kept of a long prompt, where states cannot be cut
_NEAR_END = 16
_NO_PLACEHOLDERS = MultimodalInputs(())
_MOST_UNTAKEN = 2
_STOPS_A_TOKEN = 32  # so many stop strings can cost as much to search as a token costs to prefill
_READ_BYTES, _LEAST_READ = 256 << 20, 32  # of values in a step, and the tokens that it has all the same


class RequestHandle:
    """One request. Any thread may set `cancelled`. Tickets with the same `group` have one share between them."""

    def __init__(
        self,
        emit: Callable[[Event], None],
        adapter_scales: AdapterScales | None = None,
        salt: str = "",
        group: int | None = None,
    ) -> None:
        self.emit = emit
        self.adapter_scales = adapter_scales or AdapterScales()
        self.salt = salt_digest(salt)
        self.group: Hashable = object() if group is None else group
        self.cancelled = False
        self.waiting: deque[Job] = deque()
        self.unfinished = 0
        self.delayed = 0  # steps that it has missed for want of memory
        self.rows_sent = 0  # events with logits
        self.rows_taken: int | None = None  # counted by a reader that wants the engine to keep to its pace

    @property
    def congested(self) -> bool:
        return self.rows_taken is not None and self.rows_sent - self.rows_taken >= _MOST_UNTAKEN


class Job:
    """Reads some tokens. If it loses its state to others, it reads them again, and nothing else changes."""

    sequence: Sequence  # while it runs
    uses_cache = True
    has_results = False  # whether it must run its last token itself
    values: tuple[Value, ...] = ()  # that it wants in place of the model's result
    output_cost = 0.0  # of each of its results, beyond the model's own work; see `Costs`
    served = 0  # the step in which it last ran
    request_served = 0  # the last in which any job of its request had the encoder or a task
    mid_pass = False  # the encoder is paused in its source
    awaits_mask = False  # its grammar's worker has yet to say what may come next
    _key: Key | None = None

    def __init__(self, handle: RequestHandle, text: TokenizedPrompt) -> None:
        self.handle = handle
        self.tokens = list(text.tokens)
        self.source = text.source
        self.prompt_length = len(self.tokens)
        self.checkpoints = {*text.checkpoints, *range(_SNAPSHOT_INTERVAL, len(self.tokens), _SNAPSHOT_INTERVAL)}
        self.placeholders = MultimodalInputs(text.placeholders) if text.placeholders else _NO_PLACEHOLDERS
        self.cached: int | None = None
        self.follows: tuple[Job, int] | None = None  # it waits for that job to read that many tokens
        self.awaited: set[int] = set()  # the lengths at which other requests will share its state
        self.finished = False

    @cached_property
    def scope(self) -> list[int]:
        """All that its state depends on besides its tokens. Only jobs of the same scope share a prefix."""
        return scope_of(self.handle.adapter_scales.digest, self.handle.salt, self.placeholders.keys(self.source))

    @cached_property
    def ends(self) -> set[int]:
        """The lengths, besides whole blocks, up to which others may share its prompt."""
        return {self.prompt_length, *self._message_ends(), *(() if self.source else self.placeholders.ends)}

    def _message_ends(self) -> list[int]:
        return []

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.sequence.length

    @property
    def unencoded(self) -> bool:
        return self.mid_pass or len(self.source) > self.sequence.source_length

    @property
    def streams(self) -> bool:
        """Whether it has begun a reply, whose reader now waits for each token."""
        return len(self.tokens) > self.prompt_length

    @property
    def progress(self) -> int:
        """How much it has read, of its source and then of its tokens."""
        return 0 if self.unencoded else len(self.source) + self.sequence.length

    @property
    def reusable(self) -> int:
        """How many of its tokens may have their state from the cache."""
        return len(self.tokens) - self.has_results

    @property
    def key(self) -> Key:
        """The keys of all its tokens."""
        if self._key is None or len(self._key) != len(self.tokens):
            self._key = np.array(self.keys(len(self.tokens)), np.int64)
        return self._key

    def outputs_between(self, start: int, end: int) -> int:
        """How many of these tokens need logits."""
        return int(self.has_results and end == len(self.tokens))

    def need(self, runner: Runner) -> Need | None:
        """The task that must be done before its next step, if any."""
        encoder_runner = runner.encoder_runner
        if (
            self.placeholders
            and encoder_runner
            and (need := encoder_runner.need(self.placeholders, *self._ahead(runner), self.handle.salt))
        ):
            return need
        return runner.need_for(self.values) if self.values and not self.mid_pass else None

    def _ahead(self, runner: Runner) -> tuple[int, int]:
        """The most that it can read in its next step, of the text that has its images."""
        if self.source:
            return self.sequence.source_length, len(self.source)
        if self.placeholders.attended:
            placeholder = self.placeholders.next_attended(self.sequence.source_length)
            return (placeholder.start, placeholder.end) if placeholder else (0, 0)
        return self.sequence.length, self.sequence.length + runner.step_tokens

    def keys(self, length: int) -> list[int]:
        """Its first tokens as the prefix tree knows them."""
        return self.tokens[:length] if self.source else self.placeholders.keys(self.tokens[:length])

    def source_run(self) -> Run:
        return Run(
            self.sequence,
            self.source,
            0,
            len(self.source),
            placeholders=self.placeholders,
            scales=self.handle.adapter_scales.scales,
        )

    def take_source(self, run: Run, results: NDArray[np.float32], runner: Runner) -> None:
        pass

    def run(self, count: int, draft: list[int]) -> Run:
        start = self.sequence.length
        placeholders = None if self.source else self.placeholders
        return Run(
            self.sequence,
            self.tokens,
            start,
            start + count,
            draft=draft,
            placeholders=placeholders,
            scales=self.handle.adapter_scales.scales,
        )

    def take(self, run: Run, results: NDArray[np.float32], runner: Runner) -> int:
        """Use a step's results. Returns the length to commit."""
        return run.end

    def settle(self, runner: Runner) -> None:
        """Called when it is admitted, and after each commit."""


class Encoding(Job):
    uses_cache = False

    def __init__(
        self, handle: RequestHandle, index: int, text: TokenizedPrompt, segments: list[int] | None, pooling: str
    ) -> None:
        super().__init__(handle, text)
        self._index = index
        self._segments = segments
        self._pooling = pooling

    def source_run(self) -> Run:
        every = range(len(self.source))
        outputs = {"cls": every[:1], "last": every[-1:]}.get(self._pooling, every)
        return replace(super().source_run(), outputs=outputs, segments=self._segments, values=self.values)

    def take_source(self, run: Run, results: NDArray[np.float32], runner: Runner) -> None:
        self.handle.emit(Rows(self._index, results.copy() if self._pooling == "none" else results.mean(0)))
        self.finished = True


class Scoring(Job):
    def __init__(self, handle: RequestHandle, request: Score) -> None:
        super().__init__(handle, request.text)
        self.uses_cache = request.cache
        self._reported = request.start
        self._most_rows = request.most_rows or len(self.tokens)
        self.checkpoints.add(request.start)

    @property
    def reusable(self) -> int:
        return self._reported

    def outputs_between(self, start: int, end: int) -> int:
        return max(0, end - max(start, self._reported))

    def run(self, count: int, draft: list[int]) -> Run:
        run = super().run(min(count, self._reported + self._most_rows - self.sequence.length), draft)
        run.outputs = range(max(run.start, self._reported), run.end)
        return run

    def take(self, run: Run, results: NDArray[np.float32], runner: Runner) -> int:
        if run.outputs:
            self.handle.rows_sent += 1
            self.handle.emit(Rows(run.outputs.start, results.copy()))
            self._reported = run.end
        self.finished = run.end == len(self.tokens)
        return run.end


class Reading(Scoring):
    def run(self, count: int, draft: list[int]) -> Run:
        most = max(_LEAST_READ, _READ_BYTES // (4 * sum(value.width for value in self.values)))
        return replace(super().run(min(count, most), draft), values=self.values)


class Saving(Job):
    """Leaves out the last token, which the same prompt must run for its logits and a longer one may spell otherwise."""

    def __init__(self, handle: RequestHandle, text: TokenizedPrompt) -> None:
        super().__init__(handle, text)
        del self.tokens[-1 if self.source else self.placeholders.stops_around(len(self.tokens) - 1)[0] :]
        self.prompt_length = len(self.tokens)

    def need(self, runner: Runner) -> Need | None:
        if self.unread or self.unencoded:
            return super().need(runner)
        return Need(self, self.sequence, lambda: self._copy(runner))

    def _copy(self, runner: Runner) -> Slices[None]:
        source = self.placeholders.keys(self.source)
        arrays = yield from saved.copied(runner.store, self.sequence, source, self.keys(len(self.tokens)))
        self.handle.emit(State(arrays, Usage(len(self.source or self.tokens), cached_tokens=self.cached or 0)))
        self.finished = True


class Restoring(Job):
    """Has no tokens of its own: it only copies a saved state into the cache."""

    uses_cache = False

    def __init__(self, handle: RequestHandle, request: Restore) -> None:
        super().__init__(handle, TokenizedPrompt([]))
        self._request = request

    def need(self, runner: Runner) -> Need | None:
        return Need(self, self, lambda: self._copy(runner))

    def _copy(self, runner: Runner) -> Slices[None]:
        request = self._request
        scope = self.handle.adapter_scales.digest, self.handle.salt
        length = yield from saved.restore(request.path, dict(request.arrays), runner.store, runner.context, *scope)
        self.handle.emit(Usage(length))
        self.finished = True


@dataclass
class _Unsent:
    """What a generation has written since its last piece."""

    tokens: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    stopped: bool = False  # by an end token or a stop string


class Generation(Job):
    has_results = True

    def __init__(
        self,
        handle: RequestHandle,
        request: Generate,
        tables: Tables,
        seed: int,
        choice: int,
        tokenizer: Tokenizer,
        context: int,
        guide: Guide | None = None,
    ) -> None:
        super().__init__(handle, request.prompt)
        options = request.options
        length = len(self.tokens)
        self._prompt = self.source or request.prompt.tokens
        context = min(context, options.max_context or context)
        check_length(self._prompt, context, "the prompt")
        self._began = time.perf_counter()
        self._answered: float | None = None  # when it gave its first piece
        self.uses_cache = options.cache
        self._reuses = options.reuse
        if not any(length - _NEAR_END <= checkpoint < length for checkpoint in self.checkpoints):
            self.checkpoints.add(length - 1)  # so that the same prompt can be answered again
        # The last token of a reply needs no place in the context.
        self.limit = context + 1 if options.max_tokens is None else min(context + 1, length + options.max_tokens)
        self.sampler = Sampler(options, tables, seed, choice, self.tokens, tokenizer)
        self.output_cost = self.sampler.cost + len(options.stop) / _STOPS_A_TOKEN
        self.lookup = PromptLookup(self.tokens)
        self.drafted = 0
        self._piece = tokenizer.piece
        self._choice = choice
        self._ends = tokenizer.end_tokens
        self._guide = guide
        self._lines = LineLimits(options.min_indent, options.line_deadline)
        self._stream = TextStream(tokenizer, options.stop, continues=request.continues, special=request.guidance.shown)
        self._unsent = _Unsent()
        for token in request.written[choice] if request.written else ():  # its guide has seen them already
            self._append(token)
        self._unsent = _Unsent()

    @property
    def reusable(self) -> int:
        return super().reusable if self._reuses or self.cached is not None else 0

    def _message_ends(self) -> list[int]:
        """After each token that ends a turn, and after the line break that many templates add to it."""
        prompt = self.tokens[: self.prompt_length]
        ends = [end for end, token in enumerate(prompt, 1) if token in self._ends]
        return ends + [end + 1 for end in ends if end < len(prompt) and self._piece(prompt[end]).isspace()]

    def run(self, count: int, draft: list[int]) -> Run:
        run = super().run(count, self._guide.allowed(draft) if self._guide else draft)
        if run.end == len(self.tokens):
            run.sampler = self.sampler
            run.guide = self._guide
            run.outputs = range(run.end - 1, run.end + len(run.draft))
        return run

    def take(self, run: Run, results: NDArray[np.float32], runner: Runner) -> int:
        if not run.outputs:
            return run.end
        forced = self._guide.forced if self._guide else ()
        for row, guess in enumerate([*run.draft, NONE], run.first_output):
            token, logprob, surprise = picked(runner, row)
            if not forced:
                self.sampler.observe(surprise)
            if self.sampler.top_logprobs != NONE:
                top = alternatives(runner, row, self.sampler.top_logprobs)
                self._unsent.logprobs.append(Logprob(token, logprob, top))
            self._append(token)
            if self._guide:
                self._guide.advance(token)
            is_steered = self._guide and self._guide.intervenes
            if self._unsent.stopped or self._length_reason() or token != guess or is_steered:
                break
            self.drafted += 1
        read = len(self.tokens) - 1
        self.settle(runner)
        return read

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        self._unsent.tokens.append(token)
        if token not in self._ends:
            self._unsent.texts.append(self._lines.cut(self._stream.push(token)))
        self._unsent.stopped = token in self._ends or self._stream.stopped

    def wait_for_mask(self) -> None:
        if self._guide:
            self._guide.wait_briefly()

    def settle(self, runner: Runner) -> None:
        """Emits what it has written, once its guide has said whether that ends the reply or forces more."""
        if self.finished:
            return
        is_complete = False
        if self._guide and self._unsent.tokens:
            self.awaits_mask = not self._follow(self._guide)
            is_complete = self._guide.finished
        reason = "stop" if self._unsent.stopped or is_complete else self._length_reason()
        if not self.awaits_mask and (reason or self._unsent.tokens):
            unsent = self._unsent
            self._unsent = _Unsent()
            self._emit("".join(unsent.texts), unsent.tokens, unsent.logprobs, reason)

    def _follow(self, guide: Guide) -> bool:
        """Writes the tokens that are forced. False if the guide is not ready.

        They need no logits, unless those are reported, so the next step reads them all as it would a prompt.
        """
        while not self._unsent.stopped:
            if not guide.ready():
                return False
            if not guide.forced or self.sampler.top_logprobs != NONE or self._length_reason():
                break
            self._append(guide.forced[0])
            guide.advance(guide.forced[0])
        return True

    def _length_reason(self) -> FinishReason | None:
        return "length" if len(self.tokens) >= self.limit or self._lines.reached else None

    def _emit(self, text: str, tokens: list[int], logprobs: list[Logprob], reason: FinishReason | None) -> None:
        usage = None
        now = time.perf_counter()
        prompt = [] if self._answered else list(self._prompt)
        self._answered = self._answered or now
        if reason:
            text = text + self._lines.cut(self._stream.finish())
            self.finished = True
            counts = len(self._prompt), len(self.tokens) - self.prompt_length, self.cached or 0, self.drafted
            usage = Usage(*counts, self._answered - self._began, now - self._answered)
        stop = self._stream.stop
        self.handle.emit(Piece(text, tokens, logprobs, self._choice, reason, usage, stop_text=stop, prompt=prompt))


def picked(runner: Runner, row: int) -> tuple[int, float, float]:
    """The token, its log-probability and its surprise."""
    token, logprob, surprise = runner.step.picks[row].item()
    if token == NONE:
        raise RequestError("no token can be picked: either the options forbid all, or the model's weights are damaged")
    return token, logprob, surprise


def alternatives(runner: Runner, row: int, count: int) -> dict[int, float]:
    pairs = zip(runner.step.top_ids[row, :count].tolist(), runner.step.top_logprobs[row, :count].tolist())
    return dict(sorted(pairs, key=lambda pair: (-pair[1], pair[0])))
