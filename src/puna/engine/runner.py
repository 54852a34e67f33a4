"""Writes runs of tokens into the step descriptor, and runs a model's programs on it."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from puna.backends import Backend, Memory, Program
from puna.engine.costs import Costs
from puna.engine.memory_plan import NO_LIMITS, STEP_TOKENS, Limits, capacity
from puna.engine.multimodal import EncoderRunner, MultimodalInputs
from puna.engine.sampler import DraftSampler, Sampler
from puna.engine.tasks import Need, Slices, awaiting, compiling, run_in_slices
from puna.graph.step import AS_TEXT, NONE, Step
from puna.graph.value import Value
from puna.models.trace import TracedModel
from puna.models.unfused_graph import reading
from puna.nn import Task
from puna.state.kv_cache import SHARED_BLOCK, KVCacheManager, Sequence
from puna.text.guide import Guide


@dataclass
class Run:
    """The tokens from `start` to `end`, then a draft. Results are wanted for the indices in `outputs`."""

    sequence: Sequence
    tokens: list[int]
    start: int
    end: int
    outputs: range = range(0)
    draft: list[int] = field(default_factory=list)
    sampler: Sampler | DraftSampler | None = None
    segments: list[int] | None = None
    guide: Guide | None = None
    placeholders: MultimodalInputs | None = None
    checkpoints: list[int] = field(default_factory=list)  # the lengths within it at which the state will be remembered
    scales: tuple[float, ...] = ()  # of the adapters
    values: tuple[Value, ...] = ()  # that are wanted in place of the model's result
    first_token: int = 0  # its first row among the step's tokens, once it has run
    first_output: int = 0  # its first row among the step's results, once it has run

    @property
    def rows(self) -> slice:
        """Of the step's results."""
        return slice(self.first_output, self.first_output + len(self.outputs))


class Runner:
    def __init__(
        self,
        model: TracedModel,
        backend: Backend,
        context: int,
        budget: int,
        limits: Limits = NO_LIMITS,
        shared: KVCacheManager | None = None,
    ) -> None:
        """One that is given the `shared` store of another is that one's spare, and takes only short steps."""
        self.model = model
        self.context = context
        self.store = shared or KVCacheManager(model.layout, budget, limits.pieces, SHARED_BLOCK)
        vocabulary = model.config.vocabulary if model.task is Task.GENERATE else 0
        self.step = Step(model.layout, STEP_TOKENS if shared else capacity(model, context), context, vocabulary)
        self.step_tokens = min(STEP_TOKENS, self.step.capacity, limits.step_tokens)
        self.costs = Costs(model.decoder)
        pages = self.store.pools
        slots = self.store.slots
        storages = [pool.storages for pool in (*pages, slots)]
        self._backend = backend
        self._memory = Memory([pool.memory for pool in pages], slots.memory.view(np.float32), storages)
        self._encoder, self._decoder, self._cross_kv, self._text_only = (
            backend.compile(graph, self.step, self._memory) if graph else None
            for graph in (model.encoder, model.decoder, model.cross_kv, model.text_only)
        )
        self._readers: dict[tuple[Value, ...], Program] = {}  # only the latest is kept
        self._spare: Future[Runner] | None = None
        self.encoder_runner = EncoderRunner(model.vision, backend) if model.vision else None

    def spare(self) -> "Future[Runner]":
        """A runner for short steps while this one is paused in a long one. It is compiled when first asked for."""
        if not self._spare:
            make = partial(Runner, self.model, self._backend, self.context, 0, shared=self.store)
            self._spare = compiling(self._backend, make)
        return self._spare

    def need_for(self, values: tuple[Value, ...]) -> Need | None:
        """The task that compiles a program whose result is these values, unless there is one."""
        return None if values in self._readers else Need("reader", values, lambda: self._compile_reader(values))

    def _compile_reader(self, values: tuple[Value, ...]) -> Slices[None]:
        program = yield from awaiting(compiling(self._backend, lambda: self._reader(values)))
        self._readers = {values: program}

    def _reader(self, values: tuple[Value, ...]) -> Program:
        return self._backend.compile(reading(values), self.step, self._memory)

    def encode(self, runs: list[Run]) -> NDArray[np.float32]:
        return self._written(self._encoder, runs).run()

    def encode_in_slices(self, run: Run) -> Slices[NDArray[np.float32]]:
        return run_in_slices(self._written(self._encoder, [run]), run.end - run.start)

    def decode(self, runs: list[Run]) -> NDArray[np.float32]:
        text_only = self._text_only and not any(run.placeholders for run in runs)
        return self._written(self._text_only if text_only else self._decoder, runs).run()

    def cross(self, sequence: Sequence, rows: NDArray[np.float32], scales: tuple[float, ...]) -> None:
        """Fill the end of a sequence's source, for which room has been made, from an image's rows."""
        assert self._cross_kv
        blanks = [0] * sequence.source_length
        first = sequence.source_length - len(rows)
        for start in range(0, len(rows), self.step_tokens):
            some = rows[start : start + self.step_tokens]
            self.write([Run(sequence, blanks, first + start, first + start + len(some), scales=scales)])
            self.step.tokens["has_embeddings"][: len(some)] = 1
            self.step.input_embeddings[: len(some)] = some
            self._cross_kv.run()

    def _written(self, usual: Program | None, runs: list[Run]) -> Program:
        """Write a step, all of whose runs want the same values, and return its program."""
        program = self._readers[runs[0].values] if runs[0].values else usual
        assert program
        self.write(runs)
        return program

    def write(self, runs: list[Run]) -> None:
        step = self.step
        tokens: list[tuple[int, ...]] = []
        outputs: list[tuple[int, ...]] = []
        for r, run in enumerate(runs):
            sequence = run.sequence
            first = len(tokens)
            slots = run.sequence.slots
            tokens += [
                (token, i, i, run.segments[i] if run.segments else 0, r, slots.get(i + 1, NONE), *AS_TEXT)
                for i, token in enumerate(run.tokens[run.start : run.end] + run.draft, run.start)
            ]
            step.runs[r] = first, len(tokens) - first, sequence.source_length, sequence.start_slot
            if run.scales:
                step.scales[first : len(tokens)] = run.scales
            for table, pages in zip(step.pages, sequence.pages):
                table[r, : len(pages)] = pages
            run.first_token, run.first_output, sampler = first, len(outputs), run.sampler
            outputs += [(first + i - run.start, i + 1, sampler.random(i) if sampler else 0) for i in run.outputs]
            if sampler and run.outputs:
                sampler.write(step, r, run.tokens, run.draft)
                if run.guide:
                    step.sampling[r]["masked"] = run.guide.write(step.masks[run.first_output :], run.draft)
            else:
                step.sampling[r]["sample"] = 0
        step.tokens[: len(tokens)] = tokens
        for run in runs:
            if run.placeholders:
                run.placeholders.write(step, run.first_token, run.start, run.end + len(run.draft))
        if outputs:
            step.outputs[: len(outputs)] = outputs
        step.token_count[0] = len(tokens)
        step.run_count[0] = len(runs)
        step.output_count[0] = len(outputs)
