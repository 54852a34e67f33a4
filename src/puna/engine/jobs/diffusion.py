"""Generation by diffusion. A reply starts as masks, and each step runs over all of it and fills in the surest."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from puna.engine.jobs.base import RequestHandle
from puna.engine.jobs.generation import Generation
from puna.engine.messages import Generate
from puna.engine.runs import Run, StepOutput
from puna.engine.sampler import Sampler
from puna.nn.batch import Diffusion
from puna.results import Logprob
from puna.text import Tokenizer

_USUAL_LENGTH = 256
_LAST_TIME = 1e-3  # Dream's time runs from 1 down to this


def schedule(length: int, steps: int, block: int, timed: bool) -> Iterator[tuple[int, int]]:
    """For each step, where its block ends and how many tokens it fills. Every block gets at least one step."""
    for start in range(0, length, block):
        end = min(start + block, length)
        left = end - start
        turns = max(1, min(end - start, steps * end // length - steps * start // length))
        for turn in range(turns):
            count = math.ceil(left / (turns - turn))
            if timed and turn < turns - 1:
                now, then = (1 - t / turns * (1 - _LAST_TIME) for t in (turn, turn + 1))
                count = int(left * (1 - then / now))
            left -= count
            if count:
                yield end, count


class _Redrawing(Sampler):
    """Has other random numbers in each step, so that a place that was left open gets a new draw."""

    step = 0

    def random(self, index: int) -> int:
        return super().random(index + (self.step << 32))


class Denoising(Generation):
    """`source` is the whole text with its masks, and `tokens` the part before the first of them."""

    sampler: _Redrawing

    def __init__(
        self,
        handle: RequestHandle,
        request: Generate,
        seed: int,
        choice: int,
        tokenizer: Tokenizer,
        context: int,
        model: Diffusion,
    ) -> None:
        self._model = model
        options = request.options
        length = _USUAL_LENGTH if options.max_tokens is None else options.max_tokens
        context = min(context, options.max_context or context)
        length = min(length, context - len(request.prompt.tokens))
        tables = request.tables.without(self._model.mask)
        options = msgspec.structs.replace(options, max_tokens=length, cache=False)
        super().__init__(handle, replace(request, options=options, tables=tables), seed, choice, tokenizer, context)
        self._reports = options.logprobs is not None
        options = msgspec.structs.replace(options, logprobs=options.logprobs or 0)  # they say which picks are surest
        self.sampler = _Redrawing(options, tables, seed, choice, self.tokens, tokenizer)
        self.source = self.tokens + [self._model.mask] * length
        self.source_length = len(self.source)
        block = options.block_length or self._model.block_length or max(1, length)
        self._steps = deque(schedule(length, options.steps or length, block, self._model.timed))
        self._filled: dict[int, Logprob] = {}  # by place, until all before it are filled too

    def _open_places(self) -> list[int]:
        end = self.prompt_length + (self._steps[0][0] if self._steps else 0)
        return [place for place in range(len(self.tokens), end) if place not in self._filled]

    def _source_run(self) -> Run:
        run = super()._source_run()
        if places := self._open_places():
            run.outputs = range(places[0] - self._model.shift, places[-1] - self._model.shift + 1)
            run.sampler = self.sampler
        return run

    def _take_outputs(self, run: Run, output: StepOutput) -> int:
        places = self._open_places()
        (_, count) = self._steps.popleft()
        rows = {place: run.first_output + place - places[0] for place in places}
        picks = {place: output.sampled(row)[:2] for place, row in rows.items()}
        for place in sorted(places, key=lambda place: -picks[place][1])[:count]:
            token, logprob = picks[place]
            self.source[place] = token
            top = output.top_logprobs(rows[place], self.sampler.top_logprobs)
            self._filled[place] = Logprob(token, logprob, top)
        self.sampler.step += 1
        self._append_final()
        return 0

    def _append_final(self) -> None:
        """`settle` then emits them."""
        while len(self.tokens) in self._filled and not (self._unsent.stopped or self._length_reason()):
            final = self._filled.pop(len(self.tokens))
            self._append(final.token)
            if self._reports:
                self._unsent.logprobs.append(final)

    def settle(self) -> None:
        """The text has changed, so the next step computes all of it again."""
        super().settle()
        self._source_computed = 0
        self.sequence.source_length = 0
