"""Which jobs are in a step, and how many tokens each gets.

A request has a job for each sequence that it needs, such as each of its `n` choices. Decodes go first, and requests
take turns at them, however many jobs each has. Long prompts are cut into chunks (chunked prefill) to keep each step
within a budget, so that streams do not stall.
"""

from bisect import bisect_right
from collections.abc import Collection, Hashable, Iterable
from itertools import zip_longest
from operator import attrgetter

from puna.engine.costs import Costs
from puna.engine.jobs import Job
from puna.graph.step import MAX_RUNS

# The most that a step may cost, in units of the prefill of one token at the start of a text.
SHARED_BUDGET = 192  # while another request is streaming, and waits for each step to end
LONE_BUDGET = 672  # otherwise, when a long step can delay only a request that arrives during it
_TOKENS_BESIDE_DECODES = 128


def by_request(jobs: Iterable[Job]) -> list[list[Job]]:
    requests: dict[Hashable, list[Job]] = {}
    for job in jobs:
        requests.setdefault(job.handle.group, []).append(job)
    return list(requests.values())


def in_turns(jobs: Collection[Job]) -> list[list[Job]]:
    """Rounds with a job of each request. The requests, and the jobs of each, that were served longest ago are first."""
    if len(jobs) < 2:  # the usual case, in which every microsecond of a step counts
        return [list(jobs)] * len(jobs)
    requests = by_request(sorted(jobs, key=attrgetter("served")))
    requests.sort(key=lambda jobs: max(job.request_served for job in jobs))
    return [[job for job in turn if job] for turn in zip_longest(*requests)]


class ScheduledBatch:
    """`counts` has the tokens of each job.

    Every request that decodes gets one token. Its further choices (n > 1), prefill and drafts share the step's budget.
    """

    def __init__(self, ready: list[Job], costs: Costs, budget: float, most_tokens: int) -> None:
        self._costs = costs
        self._budget = budget
        first, *later = in_turns([job for job in ready if job.uncomputed == 1]) or [[]]
        self.counts = dict.fromkeys(first, 1)
        if len(first) == len(ready):
            return
        choices = {job: self._decode_cost(job) for turn in later for job in turn}
        room = min(most_tokens - len(first) - len(choices), _TOKENS_BESIDE_DECODES if first else most_tokens)
        kept = min(sum(choices.values()), budget / 2)
        self._budget -= kept
        self._add_prefills([job for job in ready if job.uncomputed > 1], max(1, room))
        self._budget += kept
        self._add_choices(choices)

    def draft_room(self) -> float:
        """How many drafted tokens the rest of the budget pays for."""
        return max(0, self._budget) / max(map(self._decode_cost, self.counts))

    def keep_spans_whole(self, capacity: int) -> None:
        """Tokens that attend to each other, as an image's may, must share a step: a chunk takes all of them or none.

        `capacity` is the step's size in tokens. It always has room for the span of the oldest job.
        """
        spare = capacity - sum(self.counts.values())
        for job, count in list(self.counts.items()):
            length = job.sequence.length
            before, after = (end - length for end in job.chunk_ends_around(length + count))
            if (kept := after if after - count <= spare else before) > 0:
                self.counts[job] = kept
                spare -= kept - count
            else:
                del self.counts[job]

    def _decode_cost(self, job: Job) -> float:
        return self._costs.decode(job.sequence.length) + job.output_cost

    def _add_choices(self, choices: dict[Job, float]) -> None:
        for job, cost in choices.items():
            if cost > self._budget or len(self.counts) == MAX_RUNS:
                return
            self.counts[job] = 1
            self._budget -= cost

    def _add_prefills(self, prompts: list[Job], room: int) -> None:
        """The oldest prompt always advances, and then the requests with the least left to prefill go first."""
        if not prompts or len(self.counts) == MAX_RUNS:
            return
        room -= self._extend(prompts[0], max(1, room // 4), self._budget / 4, least=1)
        for jobs in sorted(by_request(prompts), key=_work_left):
            for job in sorted(jobs, key=attrgetter("uncomputed")):
                if room and (job in self.counts or len(self.counts) < MAX_RUNS):
                    room -= self._extend(job, room, self._budget)

    def _extend(self, job: Job, room: int, budget: float, least: int = 0) -> int:
        """Add as many of a job's tokens as there is room and budget for, and return how many."""
        had = self.counts.get(job, 0)
        start = job.sequence.length + had

        def cost(count: int) -> float:
            outputs = job.outputs_between(start, start + count)
            return self._costs.prefill(start, count, outputs) + outputs * job.output_cost

        count = max(least, bisect_right(range(1, min(room, job.uncomputed - had) + 1), budget, key=cost))
        if count:
            self.counts[job] = had + count
            self._budget -= cost(count)
        return count


def _work_left(jobs: list[Job]) -> int:
    """A request's tokens to prefill, or fewer if another request waits to share the start of one of its prompts."""
    awaited = [length - job.sequence.length for job in jobs for length in job.awaited if length > job.sequence.length]
    return min([sum(job.uncomputed for job in jobs), *awaited])
