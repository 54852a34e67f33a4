"""Jobs that return rows of numbers: embeddings, logits or hidden states."""

from puna.engine.jobs.base import Job, RequestHandle
from puna.engine.messages import Rows, Score, TokenizedPrompt
from puna.engine.runner import HIDDEN_STATES
from puna.engine.runs import Run, StepOutput
from puna.graph.value import Value
from puna.models.trace import ENCODER

_HIDDEN_STATE_BYTES = 256 << 20  # the most in one step
_MIN_HIDDEN_STATE_TOKENS = 32  # that a step may have however wide they are


class Encoding(Job):
    """One pass of the encoder over its source, pooled."""

    uses_cache = False

    def __init__(
        self,
        handle: RequestHandle,
        text: TokenizedPrompt,
        index: int = 0,
        pooling: str = "none",
        segments: list[int] | None = None,
        values: tuple[Value, ...] = (),
    ) -> None:
        super().__init__(handle, text)
        self.values = values
        self._index = index
        self._segments = segments
        self._pooling = pooling
        self._run: Run | None = None

    def _source_run(self) -> Run:
        """The scheduler asks in every step in which it waits, so the run is made once for each sequence."""
        if not self._run or self._run.sequence is not self.sequence:
            every = range(len(self.source))
            self._run = super()._source_run()
            self._run.outputs = {"cls": every[:1], "last": every[-1:]}.get(self._pooling, every)
            self._run.segments = self._segments
            self._run.program = HIDDEN_STATES if self.values else ENCODER
        return self._run

    def _take_outputs(self, run: Run, output: StepOutput) -> int:
        rows = output.rows(run)
        self.handle.emit(Rows(self._index, rows.copy() if self._pooling == "none" else rows.sum(0) / len(rows)))
        self.finished = True
        return 0


class Scoring(Job):
    """A prefill that returns the logits of its tokens, or else some `values`."""

    def __init__(self, handle: RequestHandle, request: Score, values: tuple[Value, ...] = ()) -> None:
        super().__init__(handle, request.text)
        self.uses_cache = request.cache
        self.values = values
        self._reported = request.start
        self._most_rows = request.most_rows or len(self.tokens)
        if values:
            fitting = _HIDDEN_STATE_BYTES // (4 * sum(value.width for value in values))
            self._most_rows = min(self._most_rows, max(_MIN_HIDDEN_STATE_TOKENS, fitting))
        self.checkpoints.add(request.start)

    @property
    def reusable(self) -> int:
        return self._reported

    def outputs_between(self, start: int, end: int) -> int:
        return max(0, end - max(start, self._reported))

    def make_run(self, count: int, draft: list[int]) -> Run:
        run = super().make_run(min(count, self._reported + self._most_rows - self.sequence.length), draft)
        run.outputs = range(max(run.start, self._reported), run.end)
        return run

    def _take_outputs(self, run: Run, output: StepOutput) -> int:
        self.handle.rows_sent += 1
        self.handle.emit(Rows(run.outputs.start, output.rows(run).copy()))
        self._reported = run.end
        return run.end

    def settle(self) -> None:
        self.finished = not self.uncomputed
