"""Jobs that copy a prompt's state out of the KV cache, or a saved one into it."""

from puna.engine.jobs.base import Job, RequestHandle, Work
from puna.engine.long_tasks import LongTask, Resumable
from puna.engine.messages import Restore, State, TokenizedPrompt
from puna.engine.runner import Runner
from puna.results import Usage
from puna.state import saved


class Saving(Job):
    """Leaves out the last token, which the same prompt must run for its logits and a longer one may spell otherwise."""

    def __init__(self, handle: RequestHandle, text: TokenizedPrompt) -> None:
        super().__init__(handle, text)
        del self.tokens[-1 if self.source else self.chunk_ends_around(len(self.tokens) - 1)[0] :]
        self.prompt_length = len(self.tokens)

    def next_work(self, runner: Runner) -> Work:
        if self.uncomputed or self._source_computed < len(self.source):
            return super().next_work(runner)
        return LongTask(self, self.sequence, lambda: self._copy(runner))

    def _copy(self, runner: Runner) -> Resumable[None]:
        source = self.placeholders.keys(self.source)
        arrays = yield from saved.copied(runner.kv_cache, self.sequence, source, self.keys(len(self.tokens)))
        self.handle.emit(State(arrays, Usage(len(self.source or self.tokens), cached_tokens=self.cached or 0)))
        self.finished = True


class Restoring(Job):
    """Has no tokens of its own: it only copies a saved state into the prefix cache."""

    uses_cache = False

    def __init__(self, handle: RequestHandle, request: Restore) -> None:
        super().__init__(handle, TokenizedPrompt([]))
        self._request = request

    def next_work(self, runner: Runner) -> Work:
        return LongTask(self, self, lambda: self._copy(runner))

    def _copy(self, runner: Runner) -> Resumable[None]:
        scope = self.handle.adapter_scales.digest, self.handle.salt
        length = yield from saved.restore(self._request.state, runner.kv_cache, runner.context, *scope)
        self.handle.emit(Usage(length))
        self.finished = True
