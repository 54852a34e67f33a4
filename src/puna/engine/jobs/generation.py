"""The job that writes one choice of a reply: it prefills the prompt, and then decodes a token at a time."""

import time
from dataclasses import dataclass, field

from puna.engine.jobs.base import Job, RequestHandle
from puna.engine.messages import Generate
from puna.engine.prompt_lookup import PromptLookup
from puna.engine.runs import Run, StepOutput
from puna.engine.sampler import Sampler
from puna.graph.step import NONE
from puna.results import FinishReason, Logprob, Piece, Usage
from puna.text import TextStream, Tokenizer
from puna.text.guide import Guide
from puna.text.lines import LineLimits
from puna.validation import check_length

_NEAR_END = 16  # tokens within which a checkpoint serves to answer the same prompt again
_STOPS_A_TOKEN = 32  # so many stop strings can cost as much to search as a token costs to prefill


@dataclass
class _Unsent:
    """What a generation has written since its last piece."""

    tokens: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    stopped: bool = False  # by an end token or a stop string


class Generation(Job):
    needs_last_logits = True

    def __init__(
        self,
        handle: RequestHandle,
        request: Generate,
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
        self.sampler = Sampler(options, request.tables, seed, choice, self.tokens, tokenizer)
        self.output_cost = self.sampler.cost + len(options.stop) / _STOPS_A_TOKEN
        self.lookup = PromptLookup(self.tokens)
        self.accepted_drafts = 0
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

    def make_run(self, count: int, draft: list[int]) -> Run:
        run = super().make_run(count, self._guide.allowed(draft) if self._guide else draft)
        if run.end == len(self.tokens):
            run.sampler = self.sampler
            run.guide = self._guide
            run.outputs = range(run.end - 1, run.end + len(run.draft))
        return run

    def _take_outputs(self, run: Run, output: StepOutput) -> int:
        """Append the sampled token, and one more for each drafted token that was equal to the sample before it."""
        forced = self._guide.forced if self._guide else ()
        for row, drafted in enumerate([*run.draft, NONE], run.first_output):
            token, logprob, surprise = output.sampled(row)
            if not forced:
                self.sampler.observe(surprise)
            if self.sampler.top_logprobs != NONE:
                top = output.top_logprobs(row, self.sampler.top_logprobs)
                self._unsent.logprobs.append(Logprob(token, logprob, top))
            self._append(token)
            if self._guide:
                self._guide.advance(token)
            is_steered = self._guide and self._guide.intervenes
            if self._unsent.stopped or self._length_reason() or token != drafted or is_steered:
                break
            self.accepted_drafts += 1
        computed = len(self.tokens) - 1
        self.settle()
        return computed

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        self._unsent.tokens.append(token)
        if token not in self._ends:
            self._unsent.texts.append(self._lines.cut(self._stream.push(token)))
        self._unsent.stopped = token in self._ends or self._stream.stopped

    def wait_briefly(self) -> None:
        if self._guide:
            self._guide.wait_briefly()

    def settle(self) -> None:
        """Emits what it has written, once its guide has said whether that ends the reply or forces more."""
        if self.finished or self._source_computed < len(self.source):
            return
        is_complete = False
        if self._guide and self._unsent.tokens:
            self.blocked = not self._append_forced(self._guide)
            is_complete = self._guide.finished
        reason = "stop" if self._unsent.stopped or is_complete else self._length_reason()
        if not self.blocked and (reason or self._unsent.tokens):
            unsent = self._unsent
            self._unsent = _Unsent()
            self._emit("".join(unsent.texts), unsent.tokens, unsent.logprobs, reason)

    def _append_forced(self, guide: Guide) -> bool:
        """Append the tokens that the grammar forces (jump-forward decoding). False if the guide is not ready.

        They need no logits, unless those are reported, so the next step prefills them all together.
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
            counts = len(self._prompt), len(self.tokens) - self.prompt_length, self.cached or 0, self.accepted_drafts
            usage = Usage(*counts, self._answered - self._began, now - self._answered)
        stop = self._stream.stop
        self.handle.emit(Piece(text, tokens, logprobs, self._choice, reason, usage, stop_text=stop, prompt=prompt))
