"""An executor runs the batches that the scheduler makes. `cluster/pipeline.py` has one for several machines."""

from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

from puna.engine.long_tasks import Resumable, compiling
from puna.engine.runner import Runner
from puna.engine.runs import Run, StepOutput


class Executor(Protocol):
    runner: Runner  # for the model's description, its KV cache and the limits of a batch
    depth: int  # how many batches may be in flight at once

    def can_run(self, program: str) -> bool:
        """Whether a batch for this program may be launched just now."""

    def launch(self, runs: list[Run]) -> Any:
        """Start a batch, and return what `wait` takes. Batches run in the order of their launch."""

    def wait(self, launched: Any) -> StepOutput: ...

    def run_in_slices(self, run: Run) -> Resumable[StepOutput]:
        """Run one input that is too long for a batch, with pauses in which batches can run."""


class LocalExecutor:
    """Runs each batch at once, in the scheduler's thread."""

    depth = 1

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._paused = False  # a long input is using the runner's step descriptor
        self._spare: Future[Runner] | None = None

    def spare(self) -> "Future[Runner]":
        """A second runner, for batches while the first is paused. It is compiled when first asked for."""
        if not self._spare:
            main = self.runner
            make = partial(Runner, main.model, main.backend, main.context, main.kv_cache, long_inputs=False)
            self._spare = compiling(main.backend, make)
        return self._spare

    def can_run(self, program: str) -> bool:
        if not self._paused:
            return True
        spare = self.spare()
        return spare.done() and not spare.exception() and program in spare.result().programs

    def launch(self, runs: list[Run]) -> StepOutput:
        return (self.spare().result() if self._paused else self.runner).run(runs)

    def wait(self, launched: StepOutput) -> StepOutput:
        return launched

    def run_in_slices(self, run: Run) -> Resumable[StepOutput]:
        self._paused = True
        try:
            return (yield from self.runner.run_in_slices(run))
        finally:
            self._paused = False
