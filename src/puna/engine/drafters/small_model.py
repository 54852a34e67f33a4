"""Drafts from a small model that has the same vocabulary.

A draft need not be exact, so it reads only as much of the end of a long text as there is time for.
"""

from bisect import bisect_right

from puna.engine.drafters.cached import CachingDrafter, DraftContext
from puna.engine.jobs.generation import Generation
from puna.engine.runner import Runner
from puna.engine.sampler import DraftSampler

_LEAST_READ = 32  # tokens
_MOST_READ = 2048  # tokens, past which attention costs more than it tells


class ModelDrafter(CachingDrafter):
    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._most_read = min(_MOST_READ, runner.model.config.context)

    def prepare(self, job: Generation, seconds: float) -> bool:
        context = self._context(job)
        if not context.behind:  # the job sat out the step that it was last drafted for
            return False
        if self._cost.known and not self._has_time(min(context.behind, _LEAST_READ), seconds):
            return False
        length = len(context.tokens)
        too_slow = context.behind > _LEAST_READ and not self._has_time(context.behind, seconds)
        could_read_more = context.skipped and 4 * length <= self._most_read and self._has_time(4 * length, seconds)
        if too_slow or could_read_more or length > self._most_read:
            count = bisect_right(range(1, self._most_read // 2), False, key=lambda n: not self._has_time(n, seconds))
            self._restart(job, max(_LEAST_READ, count))
        return True

    def _has_time(self, tokens: int, seconds: float) -> bool:
        return self._cost.known and self._cost(tokens) <= seconds

    def _restart(self, job: Generation, count: int) -> None:
        """With the last `count` tokens. The text's first takes the place of their first, as the attention sink."""
        self.release(job)
        skipped = max(0, job.sequence.length + 1 - count)
        tokens = self._tokens_from(job, skipped)
        tokens[0] = min(job.tokens[0], self._size - 1)
        sequence = self._runner.kv_cache.empty()
        self._contexts[job] = DraftContext(sequence, DraftSampler(job.sampler, skipped), tokens, skipped)
