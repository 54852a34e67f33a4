"""Which jobs may run, and which are preempted first, when places in the batch or the KV cache run short.

Every request's first job comes before any request's second, so that one with many choices or texts gets all that is
free, and no more than its share once others want some.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.engine.jobs import Job
from puna.engine.memory_plan import STEP_TOKENS
from puna.graph.step import MAX_RUNS
from puna.state.kv_cache import KVCacheManager, page_sizes, pages_for

PATIENCE = 4096  # steps for which a request gives way to smaller ones that came later


def pages_needed(job: Job, kv_cache: KVCacheManager) -> NDArray[np.int64]:
    """From each pool, for the tokens that it has so far."""
    longest = max(len(job.tokens), job.source_length)
    return np.array(pages_for(kv_cache.layout, longest, STEP_TOKENS), np.int64)


def cache_share(job: Job, kv_cache: KVCacheManager) -> float:
    """The share of the KV cache's planned budget that it needs, with a page to grow."""
    size = int((pages_needed(job, kv_cache) + 1) @ page_sizes(kv_cache.layout))
    return min(1.0, size / max(1, kv_cache.full_budget))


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
        self._promised: dict[Rank, NDArray[np.int64]] = {}
        for job in running:
            self.add(job)

    def add(self, job: Job) -> None:
        need = pages_needed(job, self._kv_cache)
        rank = self._ranks[job] = self._rank(job, need)
        self._counts[job.handle.group] += 1
        self._places[rank.place] += 1
        self._promised[rank] = self._promised.get(rank, 0) + need

    def has_place(self, job: Job) -> bool:
        """More jobs than a step holds may run, and then those of the requests with the most take turns."""
        place = self._counts[job.handle.group]
        return sum(count for other, count in self._places.items() if other <= place) < MAX_RUNS

    def has_memory(self, job: Job) -> bool:
        """Whether it fits beside the jobs that it could not preempt."""
        need = pages_needed(job, self._kv_cache)
        rank = self._rank(job, need)
        ahead = [promised for other, promised in self._promised.items() if other <= rank]
        return not ahead or self._kv_cache.could_hold(sum(ahead, need).tolist())

    def leads_its_request(self, job: Job) -> bool:
        """Whether it is, or would be, the first running job of its request."""
        return not (self._ranks[job].place if job in self._ranks else self._counts[job.handle.group])

    def order(self) -> list[Job]:
        """A job may preempt those after it."""
        return sorted(self._ranks, key=self._ranks.__getitem__)

    def _rank(self, job: Job, need: NDArray[np.int64]) -> Rank:
        large = job.handle.delayed < PATIENCE and not self._kv_cache.could_hold((2 * need).tolist())
        return Rank(self._counts[job.handle.group], large)
