"""The model runner: a model's compiled programs, by name, with the step descriptor and the KV cache that they share."""

from functools import partial

import numpy as np

from puna.backends import Backend, Memory, Program
from puna.engine.encoder_runner import EncoderRunner
from puna.engine.long_tasks import LongTask, Resumable, awaiting, compiling, run_in_slices
from puna.engine.memory_plan import STEP_TOKENS, capacity
from puna.engine.runs import Run, StepOutput, write_runs
from puna.graph.step import Step
from puna.graph.value import Value
from puna.models.trace import TracedModel
from puna.models.unfused_graph import reading
from puna.nn import Task
from puna.state.kv_cache import KVCacheManager

HIDDEN_STATES = "hidden_states"  # the program that is compiled on demand, to give some of the model's inner values


class Runner:
    def __init__(
        self,
        model: TracedModel,
        backend: Backend,
        context: int,
        kv_cache: KVCacheManager,
        step_tokens: int = STEP_TOKENS,
        long_inputs: bool = True,
    ) -> None:
        """A batch has up to `step_tokens`. With `long_inputs`, one input that cannot be chunked may have more."""
        self.model = model
        self.backend = backend
        self.context = context
        self.kv_cache = kv_cache
        vocabulary = model.config.vocabulary if model.task is Task.GENERATE else 0
        self.step = Step(model.layout, capacity(model, context) if long_inputs else STEP_TOKENS, context, vocabulary)
        self.step_tokens = min(STEP_TOKENS, self.step.capacity, step_tokens)
        pages = [pool.memory for pool in kv_cache.page_pools]
        storages = [pool.storages for pool in kv_cache.pools]
        self._memory = Memory(pages, kv_cache.state_slots.memory.view(np.float32), storages)
        self.programs = {
            name: backend.compile(graph, self.step, self._memory) for name, graph in model.programs.items()
        }
        self.encoder_runner = EncoderRunner(model.vision, backend) if model.vision else None
        # The values that each running job wants from HIDDEN_STATES, oldest first. Only one such program is kept.
        self.wanted_values: list[tuple[Value, ...]] = []
        self._compiled_values: tuple[Value, ...] = ()

    def run(self, runs: list[Run]) -> StepOutput:
        """One forward pass over a batch, which ends with sampling."""
        return StepOutput(self._prepare(runs).run(), self.step)

    def run_in_slices(self, run: Run) -> Resumable[StepOutput]:
        """The same for one long run, with pauses. No other step may use this runner until it ends."""
        values = yield from run_in_slices(self._prepare([run]), run.end - run.start)
        return StepOutput(values, self.step)

    def write(self, runs: list[Run]) -> None:
        write_runs(self.step, runs)

    def compile_task(self, values: tuple[Value, ...]) -> LongTask | None:
        """The task that makes HIDDEN_STATES give these values, unless it does already."""
        if values == self._compiled_values:
            return None
        return LongTask(HIDDEN_STATES, values, partial(self._compile_hidden_states, values))

    def _compile_hidden_states(self, values: tuple[Value, ...]) -> Resumable[None]:
        program = compiling(self.backend, lambda: self.backend.compile(reading(values), self.step, self._memory))
        self.programs[HIDDEN_STATES] = yield from awaiting(program)
        self._compiled_values = values

    def _prepare(self, runs: list[Run]) -> Program:
        self.write(runs)
        shortcut = runs[0].shortcut
        return self.programs[shortcut if shortcut and all(run.shortcut for run in runs) else runs[0].program]
