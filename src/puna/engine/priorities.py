"""Which jobs may run, and which are preempted first, when places in the batch or the KV cache run short.

Every request's first job comes before any request's second, so that one with many choices or texts gets all that is
free, and no more than its share once others want some.
"""

from collections import Counter
from collections.abc import Hashable
from operator import add
from typing import NamedTuple

from puna.engine.jobs import Job
from puna.engine.memory_plan import STEP_TOKENS
from puna.graph.layout import PAGE
from puna.graph.step import MAX_RUNS
from puna.state.kv_cache import KVCacheManager, page_sizes, pages_for

PATIENCE = 4096  # steps for which a request gives way to smaller ones that came later


def _longest(job: Job) -> int:
    return max(len(job.tokens), job.source_length)


def cache_share(job: Job, kv_cache: KVCacheManager) -> float:
    """The share of the KV cache's planned budget that it needs, with a page to grow."""
    pages = pages_for(kv_cache.layout, _longest(job), STEP_TOKENS)
    size = sum((count + 1) * each for count, each in zip(pages, page_sizes(kv_cache.layout)))
    return min(1.0, size / max(1, kv_cache.full_budget))


class _Need(NamedTuple):
    pages: list[int]  # from each pool, for the tokens that a job has so far
    over_half: bool  # of the KV cache


class Rank(NamedTuple):
    """The lower goes first, and among equals the job that has run for longer."""

    place: int  # among the running jobs of its request
    large: bool  # it needs over half of the KV cache, and must give way


class Priorities:
    """The ranks of the running jobs, at one moment."""

    def __init__(self, running: list[Job], kv_cache: KVCacheManager) -> None:
        self._kv_cache = kv_cache
        self._counts = Counter[Hashable]()
        self._ranks: dict[Job, Rank] = {}
        self._places = Counter[int]()  # how many jobs have each
        self._needs: dict[int, _Need] = {}  # by the length in pages, which is all that they depend on
        self._promised = [0] * len(kv_cache.pools)  # the pages of all the jobs
        for job in running:
            self.add(job)

    def add(self, job: Job) -> None:
        need = self._need(job)
        rank = self._ranks[job] = self._rank(job, need)
        self._counts[job.handle.group] += 1
        self._places[rank.place] += 1
        self._promised = list(map(add, self._promised, need.pages))

    def has_place(self, job: Job) -> bool:
        """More jobs than a step holds may run, and then those of the requests with the most take turns."""
        if len(self._ranks) < MAX_RUNS:
            return True
        place = self._counts[job.handle.group]
        return sum(count for other, count in self._places.items() if other <= place) < MAX_RUNS

    def has_memory(self, job: Job) -> bool:
        """Whether it fits beside the jobs that it could not preempt."""
        need = self._need(job)
        if self._kv_cache.could_hold(map(add, self._promised, need.pages)):
            return True
        rank = self._rank(job, need)
        ahead = [self._need(other).pages for other, theirs in self._ranks.items() if theirs <= rank]
        return not ahead or self._kv_cache.could_hold(map(sum, zip(need.pages, *ahead)))

    def leads_its_request(self, job: Job) -> bool:
        """Whether it is, or would be, the first running job of its request."""
        return not (self._ranks[job].place if job in self._ranks else self._counts[job.handle.group])

    def order(self) -> list[Job]:
        """A job may preempt those after it."""
        return sorted(self._ranks, key=self._ranks.__getitem__)

    def _need(self, job: Job) -> _Need:
        length = -(-_longest(job) // PAGE)
        if length not in self._needs:
            pages = pages_for(self._kv_cache.layout, length * PAGE, STEP_TOKENS)
            self._needs[length] = _Need(pages, not self._kv_cache.could_hold(2 * count for count in pages))
        return self._needs[length]

    def _rank(self, job: Job, need: _Need) -> Rank:
        return Rank(self._counts[job.handle.group], need.over_half and job.handle.delayed < PATIENCE)
