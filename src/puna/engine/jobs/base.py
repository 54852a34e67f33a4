"""What all jobs have in common, and the work that they can ask the scheduler for."""

from collections import deque
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from puna.engine.long_tasks import LongTask
from puna.engine.messages import AdapterScales, Event, TokenizedPrompt
from puna.engine.multimodal import MultimodalInputs
from puna.engine.runner import HIDDEN_STATES, Runner
from puna.engine.runs import Run, StepOutput
from puna.graph.value import Value
from puna.models.trace import CROSS_KV, DECODER, ENCODER, TEXT_ONLY
from puna.state.kv_cache import Sequence, salt_digest, scope_of
from puna.state.prefix_tree import Key

_CHECKPOINT_INTERVAL = 4096  # tokens between the checkpoints of a long prompt
_MAX_UNTAKEN = 2
_NO_PLACEHOLDERS = MultimodalInputs(())


class RequestHandle:
    """One request. Any thread may set `cancelled`. Requests with the same `group` have one fair share between them."""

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
        self.delayed = 0  # steps that it has missed for lack of memory
        self.rows_sent = 0  # events with logits
        self.rows_taken: int | None = None  # counted by a caller that wants the engine to keep to its pace

    @property
    def congested(self) -> bool:
        return self.rows_taken is not None and self.rows_sent - self.rows_taken >= _MAX_UNTAKEN


class Forward(NamedTuple):
    """A forward pass of a named program, in a batch with other jobs that want the same one.

    Usually it computes the job's next tokens, and the scheduler chooses how many. If `whole` is given, it is that run,
    which extends the sequence's source and cannot be chunked.
    """

    program: str
    whole: Run | None = None


Work = Forward | LongTask | None  # None while the job has to wait


class Job:
    """Computes the KV cache of some tokens. If it is preempted, it computes it again, and nothing else changes.

    Its `source` is computed before its tokens, which attend to it. That is the input of an encoder, or else what the
    model's cross-attention layers make of the multimodal items in its prompt.
    """

    sequence: Sequence  # while it runs
    uses_cache = True  # the prefix cache
    needs_last_logits = False  # then its last token cannot come from the prefix cache
    values: tuple[Value, ...] = ()  # the hidden states that it wants in place of the model's result
    output_cost = 0.0  # of each of its results, beyond the model's own work; see `Costs`
    blocked = False  # it waits for another process, and `wait_briefly` may end that
    in_flight = False  # the executor has yet to return its results
    served = 0  # the step in which it last ran
    request_served = 0  # the last step in which any job of its request had a whole run or a long task
    _source_computed = 0
    _shortcut: str | None = None
    _key: Key | None = None

    def __init__(self, handle: RequestHandle, text: TokenizedPrompt) -> None:
        self.handle = handle
        self.tokens = list(text.tokens)
        self.source = text.source
        self.prompt_length = len(self.tokens)
        self.checkpoints = {*text.checkpoints, *range(_CHECKPOINT_INTERVAL, len(self.tokens), _CHECKPOINT_INTERVAL)}
        self.placeholders = MultimodalInputs(text.placeholders) if text.placeholders else _NO_PLACEHOLDERS
        self.source_length = len(self.source) or self.placeholders.attended
        self.cached: int | None = None  # the tokens that it had from the prefix cache when it was first admitted
        self.follows: tuple[Job, int] | None = None  # it waits for that job to reach that progress
        self.awaited: set[int] = set()  # the lengths at which other requests will share its prefix
        self.finished = False

    @cached_property
    def scope(self) -> list[int]:
        """All that its KV cache depends on besides its tokens. Only jobs of the same scope share a prefix."""
        return scope_of(self.handle.adapter_scales.digest, self.handle.salt, self.placeholders.keys(self.source))

    @cached_property
    def ends(self) -> set[int]:
        """The lengths, besides whole blocks, up to which others may share its prompt."""
        return {self.prompt_length, *self._message_ends(), *(() if self.source else self.placeholders.ends)}

    def _message_ends(self) -> list[int]:
        return []

    @property
    def uncomputed(self) -> int:
        """How many of its tokens are not yet in the KV cache. With one it decodes, and with more it prefills."""
        return len(self.tokens) - self.sequence.length

    @property
    def streams(self) -> bool:
        """Whether it has begun a reply, whose caller now waits for each token."""
        return len(self.tokens) > self.prompt_length

    @property
    def progress(self) -> int:
        """How many tokens it has computed, of its source and then of its own."""
        return 0 if self._source_computed < len(self.source) else len(self.source) + self.sequence.length

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from the prefix cache."""
        return len(self.tokens) - self.needs_last_logits

    @property
    def is_plain_text(self) -> bool:
        """Whether it can go on from any earlier token, with nothing else to compute again."""
        return not (self.source or self.placeholders)

    @property
    def key(self) -> Key:
        """The keys of all its tokens."""
        if self._key is None or len(self._key) != len(self.tokens):
            self._key = np.array(self.keys(len(self.tokens)), np.int64)
        return self._key

    def keys(self, length: int) -> list[int]:
        """Its first tokens as the prefix cache knows them."""
        return self.tokens[:length] if self.source else self.placeholders.keys(self.tokens[:length])

    def outputs_between(self, start: int, end: int) -> int:
        """How many of these tokens need logits."""
        return int(self.needs_last_logits and end == len(self.tokens))

    def chunk_ends_around(self, length: int) -> tuple[int, int]:
        """The nearest lengths on each side at which a chunk of its prefill may end."""
        return self.placeholders.chunk_ends_around(length)

    def match_prefix(self, runner: Runner) -> None:
        """Take a new sequence, with as much as the prefix cache has of it."""
        kv_cache = runner.kv_cache
        self.sequence = kv_cache.match(self.scope, self.key, self.reusable) if self.uses_cache else kv_cache.empty()
        if not self.source:  # the cached sequence may have gone on to attend to other items
            kv_cache.cut_source(self.sequence, self.placeholders.attended_before(self.sequence.length))
        self._source_computed = self.sequence.source_length

    def start(self, runner: Runner) -> None:
        """Called each time that it is admitted."""
        if self.cached is None:
            self.cached = self.sequence.source_length if self.source else self.sequence.length
        if self.values:
            runner.wanted_values.append(self.values)
        elif TEXT_ONLY in runner.programs and not self.placeholders:
            self._shortcut = TEXT_ONLY

    def stop(self, runner: Runner) -> None:
        """Called when it is preempted, and when it ends for any reason."""
        if self.values:
            runner.wanted_values.remove(self.values)

    def next_work(self, runner: Runner) -> Work:
        if self.values and self.values != runner.wanted_values[0]:
            return None
        if self.placeholders and (task := self._encoding_task(runner)):
            return task
        if self.values and (task := runner.compile_task(self.values)):
            return task
        if self.blocked or self.handle.congested:
            return None
        if self._source_computed < self.source_length:
            run = self._source_run() if self.source else self._cross_kv_run(runner.step_tokens)
            return Forward(run.program, run)
        return _READ_HIDDEN_STATES if self.values else _DECODE

    def _encoding_task(self, runner: Runner) -> LongTask | None:
        """Encode only the multimodal items that its next step can reach, so that one in a cached prefix never is."""
        assert runner.encoder_runner
        if self.source:
            start = self._source_computed
            end = len(self.source)
        elif self.placeholders.attended:
            found = self.placeholders.next_attended(self._source_computed)
            start, end = (found.start, found.end) if found else (0, 0)
        else:
            start = self.sequence.length
            end = start + runner.step_tokens
        return runner.encoder_runner.task_for(self.placeholders, start, end, self.handle.salt)

    def _source_run(self) -> Run:
        """The encoder's pass over all of its source, which then goes into the prefix cache."""
        return Run(
            self.sequence,
            self.source,
            0,
            len(self.source),
            program=ENCODER,
            in_source=True,
            placeholders=self.placeholders,
            checkpoints=[0] if self.uses_cache else [],
            scales=self.handle.adapter_scales.scales,
        )

    def _cross_kv_run(self, most: int) -> Run:
        """Turns some more of the encoder's output for an item into keys and values for cross-attention."""
        start = self._source_computed
        rows = self.placeholders.attended_rows(start)[:most]
        end = start + len(rows)
        scales = self.handle.adapter_scales.scales
        return Run(
            self.sequence, [0] * end, start, end, program=CROSS_KV, in_source=True, embeddings=rows, scales=scales
        )

    def make_run(self, count: int, draft: list[int]) -> Run:
        """Of its next `count` tokens, or fewer, and then of as much of a draft as is of use."""
        start = self.sequence.length
        return Run(
            self.sequence,
            self.tokens,
            start,
            start + count,
            draft=draft,
            program=HIDDEN_STATES if self.values else DECODER,
            shortcut=self._shortcut,
            placeholders=None if self.source else self.placeholders,
            scales=self.handle.adapter_scales.scales,
        )

    def update(self, run: Run, output: StepOutput) -> int:
        """Use a step's results. Returns the length of its sequence to commit."""
        if not run.in_source:
            return self._take_outputs(run, output) if run.outputs else run.end
        self._source_computed = run.end
        if run.outputs:
            self._take_outputs(run, output)
        return self.sequence.length

    def _take_outputs(self, run: Run, output: StepOutput) -> int:
        raise NotImplementedError

    def wait_briefly(self) -> None:
        """Wait for whatever has `blocked` it, for as long as that usually takes."""

    def settle(self) -> None:
        """Emit what is ready, and set `finished` or `blocked`. Called on admission, and after each commit or wait."""


_DECODE = Forward(DECODER)
_READ_HIDDEN_STATES = Forward(HIDDEN_STATES)
