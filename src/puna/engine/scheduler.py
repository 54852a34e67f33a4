"""Continuous batching: admit jobs, fill a step (decodes first, then prompt chunks), reserve, run, commit and emit."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from puna.engine.budget import STEP_TOKENS
from puna.engine.drafting import Speculator
from puna.engine.jobs import Generation, Job, Ticket
from puna.engine.runner import Run, Runner
from puna.errors import PunaError
from puna.graph.step import MAX_RUNS
from puna.state.store import piece_bytes, pieces_for, prefix_key
from puna.state.tree import shared_length

_BUSY_STEP_TOKENS = 128  # while others are decoding, so that a long prompt delays their tokens only a little
_WORTH_WAITING = 16  # shared tokens for which a job waits until another has read them
_STEPS_BETWEEN_VIEWS = 16  # that other jobs get while one waits for an image, each view of which takes far longer
_STARVED_SECONDS = 0.01  # between the tries of a lone job that waits for the KV cache to be resized


class Scheduler:
    def __init__(self, runner: Runner, speculator: Speculator | None, drafts: Iterable[Runner] = ()) -> None:
        self._draft_stores = [draft.store for draft in drafts]
        self.runner, self.store, self._speculator = runner, runner.store, speculator
        self.waiting: deque[Ticket] = deque()
        self.running: list[Job] = []  # the oldest is first
        self._steps_since_view = _STEPS_BETWEEN_VIEWS

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def add(self, ticket: Ticket, jobs: list[Job]) -> None:
        ticket.waiting, ticket.unfinished = deque(jobs), len(jobs)
        if jobs:
            self.waiting.append(ticket)
        else:
            ticket.emit(None)

    def step(self) -> None:
        for job in [job for job in self.running if job.ticket.cancelled]:
            self._retire(job)
        self._admit()
        ready = self._look()
        if values := next((job.values for job in ready if job.values), None):  # they take a program of their own
            ready = [job for job in ready if job.values == values]
        if unencoded := [job for job in ready if len(job.source) > job.sequence.source_length]:
            self._encode(unencoded)
        elif looking := [job for job in ready if job.insets.attended > job.sequence.source_length]:
            self._cross(looking[0])
        elif ready:
            self._decode(ready)

    def resize_cache(self, share: float) -> None:
        """Evict and preempt until the KV cache is within this share of its planned budget."""
        while not self.store.resize(share):
            self._preempt_youngest()
        for store in self._draft_stores:
            store.resize(share)

    def cache_needs(self) -> list[float]:
        """The share of the planned budget that each running or next job needs, with a page to grow.

        Any thread may ask, since each collection is copied in one call.
        """
        queues = (list(islice(ticket.waiting, MAX_RUNS)) for ticket in list(self.waiting) if not ticket.cancelled)
        jobs = islice(chain(list(self.running), chain.from_iterable(queues)), MAX_RUNS + 1)
        sizes = piece_bytes(self.store.layout)
        return [min(1.0, int((self._need(job) + 1) @ sizes) / max(1, self.store.full_budget)) for job in jobs]

    def fail_all(self, error: Exception) -> None:
        for ticket in {*self.waiting, *(job.ticket for job in self.running)}:
            self._fail(ticket, error)
        self.waiting.clear()

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        for job in [job for job in self.running if job.ticket is ticket]:
            self._release(job)
        ticket.cancelled = True
        ticket.emit(error)

    def _need(self, job: Job) -> NDArray[np.int64]:
        longest = max(len(job.tokens), len(job.source), job.insets.attended)
        return np.array(pieces_for(self.store.layout, longest, STEP_TOKENS), np.int64)

    def _admit(self) -> None:
        """Requests take turns, so that one with many texts does not hold up the rest."""
        promised, skipped = sum(map(self._need, self.running)) if self.waiting else 0, 0
        while skipped < len(self.waiting) and len(self.running) < MAX_RUNS:
            ticket = self.waiting[0]
            if not ticket.cancelled:
                job = ticket.waiting[0]
                if self.running and not self.store.could_hold((promised + self._need(job)).tolist()):
                    return
                if self._start(job):
                    promised, skipped = promised + self._need(job), 0
                else:
                    skipped += 1
            self.waiting.popleft()
            if ticket.waiting and not ticket.cancelled:
                self.waiting.append(ticket)

    def _start(self, job: Job) -> bool:
        if job.follows and job.follows[0] in self.running and job.follows[0].progress < job.follows[1]:
            return False
        job.sequence = self.store.match(job.scope, job.reusable) if job.uses_cache else self.store.empty()
        if self.runner.model.crossing:  # the sequence that it was forked from may have gone on to other images
            self.store.cut_source(job.sequence, job.insets.attended_before(job.sequence.length))
        job.follows = self._leader(job) if job.uses_cache else None
        if job.follows:
            self.store.release(job.sequence)
            return False
        if job.cached is None:
            job.cached = job.sequence.source_length if job.source else job.sequence.length
        self.running.append(job.ticket.waiting.popleft())
        self._settle(job)
        return True

    def _leader(self, job: Job) -> tuple[Job, int] | None:
        """A running job that is about to read much of this one's prompt, and how much."""
        key = prefix_key([], job.reusable)
        for other in self.running:
            if other.uses_cache and other.scope == job.scope and (other.unread > 1 or not other.progress):
                shared = len(job.source) + shared_length(key, prefix_key([], other.keys(len(other.tokens)))) - 1
                least = 1 if other.ticket is job.ticket else _WORTH_WAITING
                if shared > other.progress and shared - job.progress >= least:
                    other.marks.add(shared - len(job.source))
                    return other, shared
        return None

    def _look(self) -> list[Job]:
        """The jobs that have the images which they may read in this step. It encodes a view for the oldest other."""
        if not (viewer := self.runner.viewer):
            return list(self.running)
        missing = {job: viewer.missing(job.insets, *self._ahead(job)) for job in self.running if job.insets}
        ready = [job for job in self.running if not missing.get(job)]
        self._steps_since_view += 1
        for job, picture in missing.items():
            if picture and (not ready or self._steps_since_view > _STEPS_BETWEEN_VIEWS):
                self._steps_since_view = 0
                try:
                    viewer.encode_next_view(picture, job.insets.held[picture.digest])
                except PunaError as error:
                    self._fail(job.ticket, error)
                return []
        return ready

    def _ahead(self, job: Job) -> tuple[int, int]:
        """The most that a job can read in its next step, of the text that has its images."""
        if job.source:
            return job.sequence.source_length, len(job.source)
        if job.insets.attended:
            inset = job.insets.next_attended(job.sequence.source_length)
            return (inset.start, inset.end) if inset else (0, 0)
        return job.sequence.length, job.sequence.length + self.runner.step_tokens

    def _cross(self, job: Job) -> None:
        """Add a job's next image to the source that its text attends to."""
        inset = job.insets.next_attended(job.sequence.source_length)
        assert inset
        length = job.insets.attended_before(inset.end)
        if self._make_room(job, lambda: self.store.reserve_source(job.sequence, length)):
            self.runner.cross(job.sequence, job.insets.held[inset.picture.digest].rows, job.ticket.blend.scales)

    def _encode(self, jobs: list[Job]) -> None:
        runs: dict[Job, Run] = {}
        room = self.runner.step_tokens
        for job in jobs:
            if runs and len(job.source) > room:
                break
            if self._make_room(job, lambda: self.store.reserve_source(job.sequence, len(job.source))):  # noqa: B023
                runs[job], room = job.source_run(), room - len(job.source)
        if not runs:
            return
        results = self.runner.encode(list(runs.values()))
        for job, run in runs.items():
            if job not in self.running:  # another of its request has failed
                continue
            try:
                job.take_source(run, results[run.rows], self.runner)
            except PunaError as error:
                self._fail(job.ticket, error)
                continue
            self.store.commit(job.sequence, 0)
            if job.uses_cache:
                self.store.remember(job.sequence, job.scope, [])
            self._settle(job)
            if job in self.running and not job.sequence.source_length:  # it will read again, once the others have
                self.running.remove(job)
                self.running.append(job)

    def _decode(self, ready: list[Job]) -> None:
        if runs := self._runs(ready):
            start = time.perf_counter()
            results = self.runner.decode(list(runs.values()))
            self._observe(runs, time.perf_counter() - start)
            self._take(runs, results)

    def _runs(self, ready: list[Job]) -> dict[Job, Run]:
        """Those of the next step, with their state reserved."""
        counts = self._share_out(ready)
        if self.store.layout.longest_span:
            counts = self._in_whole_spans(counts)
        decoding = [job for job in counts if isinstance(job, Generation) and job.unread == 1]
        speculator = self._speculator if len(decoding) == len(counts) else None
        drafts = speculator.propose(decoding) if speculator else {}
        jobs = [job for job in self.running if job in counts]  # by age, so that none loses what it has just reserved
        return {job: run for job in jobs if (run := self._reserve(job, counts[job], drafts.get(job, [])))}

    def _observe(self, runs: dict[Job, Run], seconds: float) -> None:
        """Learn what drafts cost, from a step that only decodes."""
        if self._speculator and runs and all(run.sampler and run.end - run.start == 1 for run in runs.values()):
            self._speculator.cost.observe(sum(len(run.outputs) for run in runs.values()), seconds)

    def _take(self, runs: dict[Job, Run], results: NDArray[np.float32]) -> None:
        for job, run in runs.items():
            if job not in self.running:  # another of its request has failed
                continue
            try:
                length = job.take(run, results[run.rows], self.runner)
            except PunaError as error:
                self._fail(job.ticket, error)
                continue
            for mark in run.marks:
                self.store.remember(job.sequence, job.scope, job.keys(mark))
            self.store.commit(job.sequence, length)
            if self._speculator and self.runner.model.heads:
                states = self.runner.step.states[run.first_token :]
                self._speculator.follow(job, states[: length - run.start])
            self._settle(job)

    def _share_out(self, ready: list[Job]) -> dict[Job, int]:
        """How many tokens each job reads. The oldest prompt always gets some, and then the shortest go first."""
        counts = {job: 1 for job in ready if job.unread == 1}
        prompts = [job for job in ready if job.unread > 1]
        if prompts:
            room = min(self.runner.step_tokens - len(counts), _BUSY_STEP_TOKENS if counts else STEP_TOKENS)
            counts[prompts[0]] = min(prompts[0].unread, max(1, room // 4))
            room -= counts[prompts[0]]
            for job in sorted(prompts, key=lambda job: job.unread):
                if more := min(room, job.unread - counts.get(job, 0)):
                    counts[job], room = counts.get(job, 0) + more, room - more
        return counts

    def _in_whole_spans(self, counts: dict[Job, int]) -> dict[Job, int]:
        """A run that would end within a span goes on to its end, or else stops before it. The oldest has room."""
        spare, whole = self.runner.step.capacity - sum(counts.values()), {}
        for job, count in counts.items():
            before, after = (
                stop - job.sequence.length for stop in job.insets.stops_around(job.sequence.length + count)
            )
            if (kept := after if after - count <= spare else before) > 0:
                whole[job], spare = kept, spare - (kept - count)
        return whole

    def _marks(self, job: Job, run: Run) -> list[int]:
        """The lengths within a run at which the state is worth remembering."""
        if not job.uses_cache:
            return []
        marks = sorted(mark for mark in job.marks if run.start < mark <= run.end)
        return [run.end] if self.store.layout.cuts_anywhere and (marks or run.end - run.start > 1) else marks

    def _reserve(self, job: Job, count: int, draft: list[int]) -> Run | None:
        if job not in self.running:
            return None
        run = job.run(count, draft)
        end, run.marks = run.end + len(draft), self._marks(job, run)
        if self.store.reserve(job.sequence, end, [*run.marks, *range(run.end, end)]):
            return run
        job.marks = {mark for mark in job.marks if mark > run.end}  # neither snapshots nor drafts are needed
        run = job.run(count, [])
        run.marks = self._marks(job, run)
        return run if self._make_room(job, lambda: self.store.reserve(job.sequence, run.end)) else None

    def _make_room(self, job: Job, reserve: Callable[[], bool]) -> bool:
        """Send the youngest jobs back to wait, this one included if need be, until a reservation succeeds."""
        while job in self.running and not reserve():
            if len(self.running) == 1:
                assert self.store.budget < self.store.full_budget, "the memory plan leaves room for any one sequence"
                time.sleep(_STARVED_SECONDS)
                return False
            self._preempt_youngest()
        return job in self.running

    def _preempt_youngest(self) -> None:
        youngest = self.running[-1]
        self._release(youngest)
        youngest.ticket.waiting.appendleft(youngest)
        if youngest.ticket in self.waiting:
            self.waiting.remove(youngest.ticket)
        self.waiting.appendleft(youngest.ticket)

    def _settle(self, job: Job) -> None:
        try:
            if len(job.source) <= job.sequence.source_length:
                job.settle(self.runner)
        except PunaError as error:
            self._fail(job.ticket, error)
        if job.finished:
            self._retire(job)
            job.ticket.unfinished -= 1
            if not job.ticket.unfinished:
                job.ticket.emit(None)

    def _retire(self, job: Job) -> None:
        if job.uses_cache and job.sequence.length:
            self.store.remember(job.sequence, job.scope, job.keys(job.sequence.length))
        self._release(job)

    def _release(self, job: Job) -> None:
        self.running.remove(job)
        self.store.release(job.sequence)
        if self._speculator:
            self._speculator.release(job)
