"""Continuous batching: admit jobs, fill a step (decodes first, then prompt chunks), reserve, run, commit and emit."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from puna.engine.batching import LONE_BUDGET, SHARED_BUDGET, ScheduledBatch, by_request, in_turns
from puna.engine.jobs import Generation, Job, RequestHandle
from puna.engine.priorities import PATIENCE, Priorities, pieces_needed
from puna.engine.runner import Run, Runner
from puna.engine.speculation import Speculator
from puna.engine.tasks import Need, Slices, Tasks
from puna.errors import PunaError
from puna.graph.layout import PAGE
from puna.graph.step import MAX_RUNS
from puna.state.kv_cache import piece_bytes, shareable
from puna.state.prefix_tree import shared_length

_WORTH_WAITING = 16  # shared tokens for which a job waits until another has read them
_IDLE_SECONDS = 0.01  # between two looks at jobs that cannot run, unless something wakes the scheduler
_ENCODER = "encoder"  # the resource of a pass over a long text


class Scheduler:
    lone_budget: float = LONE_BUDGET

    def __init__(self, runner: Runner, speculator: Speculator | None, drafts: Iterable[Runner] = ()) -> None:
        self._draft_stores = [draft.store for draft in drafts]
        self.runner = runner
        self.store = runner.store
        self._speculator = speculator
        self.waiting: deque[RequestHandle] = deque()
        self.running: list[Job] = []  # the oldest is first
        self.wake = threading.Event()  # any thread sets it when there may be something new to do
        self.tasks = Tasks[Job](self.wake)
        self._steps = 0
        self._last_kinds: dict[str, int] = {}  # the step in which each kind of program last ran

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def add(self, handle: RequestHandle, jobs: list[Job]) -> None:
        handle.waiting = deque(jobs)
        handle.unfinished = len(jobs)
        if jobs:
            self.waiting.append(handle)
        else:
            handle.emit(None)

    def step(self) -> None:
        """Advance one long task, and run one batch. If neither can be done, wait briefly."""
        self._steps += 1
        cancelled = [job for job in self.running if job.handle.cancelled]
        for job in cancelled:
            self._retire(job)
        started = self._admit()
        self._collect_masks()
        needs = self._needs()
        ready = [job for job in self.running if job not in needs and not job.handle.congested and not job.awaits_mask]
        advanced = self._advance_task(needs)
        began = time.perf_counter()
        ran = self._run([job for job in ready if job in self.running] if advanced else ready)
        self.tasks.keep_pace(time.perf_counter() - began)
        if not (cancelled or started or advanced or ran or self.idle):
            self.wake.wait(_IDLE_SECONDS)
            self.wake.clear()

    def resize_cache(self, share: float) -> None:
        """Evict and preempt until the KV cache is within this share of its planned budget."""
        while not self.store.resize(share) and self.running:
            self._preempt(Priorities(self.running, self.store).order()[-1])
        for store in self._draft_stores:
            store.resize(share)

    def cache_needs(self) -> list[float]:
        """The share of the planned budget that each running or next job needs, with a page to grow.

        Any thread may ask, since each collection is copied in one call.
        """
        queues = (list(islice(handle.waiting, MAX_RUNS)) for handle in list(self.waiting) if not handle.cancelled)
        jobs = islice(chain(list(self.running), chain.from_iterable(queues)), MAX_RUNS + 1)
        sizes = piece_bytes(self.store.layout)
        needs = (int((pieces_needed(job, self.store) + 1) @ sizes) for job in jobs)
        return [min(1.0, need / max(1, self.store.full_budget)) for need in needs]

    def fail_all(self, error: Exception) -> None:
        for handle in {*self.waiting, *(job.handle for job in self.running)}:
            self._fail(handle, error)
        self.waiting.clear()
        self.tasks.update({})

    def _fail(self, handle: RequestHandle, error: Exception) -> None:
        for job in [job for job in self.running if job.handle is handle]:
            self._release(job)
        handle.cancelled = True
        handle.emit(error)

    def _admit(self) -> bool:
        """Requests take turns, and one that does not fit lets smaller ones pass for a while. True if a job started."""
        if not self.waiting:
            return False
        priorities = Priorities(self.running, self.store)
        refused: set[Hashable] = set()
        turns = deque(self.waiting)
        started = False
        while turns:
            handle = turns.popleft()
            if handle.cancelled or not handle.waiting or handle.group in refused:
                continue
            job = handle.waiting[0]
            if not priorities.has_place(job):
                refused.add(handle.group)
            elif not priorities.has_memory(job):
                refused.add(handle.group)
                handle.delayed += priorities.is_first(job)
                if handle.delayed > PATIENCE and priorities.is_first(job):
                    break
            elif self._start(job):
                priorities.add(job)
                turns.append(handle)
                started = True
        self.waiting = deque(handle for handle in self.waiting if handle.waiting and not handle.cancelled)
        return started

    def _start(self, job: Job) -> bool:
        if job.follows and job.follows[0] in self.running and job.follows[0].progress < job.follows[1]:
            return False
        job.sequence = self.store.match(job.scope, job.key, job.reusable) if job.uses_cache else self.store.empty()
        job.mid_pass = False
        if self.runner.model.cross_kv:  # the sequence that it was forked from may have gone on to other images
            self.store.cut_source(job.sequence, job.placeholders.attended_before(job.sequence.length))
        job.follows = self._leader(job) if job.uses_cache else None
        if job.follows:
            self.store.release(job.sequence)
            return False
        if job.cached is None:
            job.cached = job.sequence.source_length if job.source else job.sequence.length
        self.running.append(job.handle.waiting.popleft())
        self._settle(job)
        return True

    def _leader(self, job: Job) -> tuple[Job, int] | None:
        """A running job that is about to read much of this one's prompt, and its progress once it has."""
        for other in self.running:
            if other.uses_cache and other.scope == job.scope and (other.unread > 1 or not other.progress):
                end = shareable(shared_length(job.key, other.key), other.ends.__contains__)
                reused = min(end, job.reusable)
                least = 1 if other.handle is job.handle else _WORTH_WAITING
                if len(job.source) + reused > max(other.progress, job.progress + least - 1):
                    length = end if self.store.layout.cuts_anywhere else reused
                    other.checkpoints.add(length)
                    if other.handle.group != job.handle.group:
                        other.awaited.add(length)
                    return other, len(job.source) + length
        return None

    def _collect_masks(self) -> None:
        """A job whose mask does not come quickly sits the step out."""
        for job in [job for job in self.running if isinstance(job, Generation) and job.awaits_mask]:
            if job in self.running:  # unless another of its request has failed
                job.wait_for_mask()
                self._settle(job)

    def _needs(self) -> dict[Job, Need | None]:
        """The jobs that cannot run, each with the task that it waits for."""
        needs = {job: need for job in self.running if (need := job.need(self.runner) or self._long_pass(job))}
        # The runner keeps one program for hidden states, so jobs that want other values wait for the oldest.
        values = next((job.values for job in self.running if job.values), ())
        return {job: need if job.values in ((), values) else None for job, need in needs.items()}

    def _long_pass(self, job: Job) -> Need | None:
        if len(job.source) > self.runner.step_tokens and job.unencoded:
            return Need(_ENCODER, job.sequence, lambda: self._encode_in_slices(job))
        return None

    def _advance_task(self, needs: dict[Job, Need | None]) -> bool:
        self.tasks.update({job: need for turn in in_turns(needs) for job in turn if (need := needs[job])})
        if not (turn := self.tasks.advance()):
            return False
        jobs, error = turn
        self._end_turn(jobs)
        for job in jobs:
            if job in self.running and error:
                self._fail(job.handle, error)
            elif job in self.running and job.finished:
                self._settle(job)
        return True

    def _end_turn(self, jobs: Collection[Job]) -> None:
        """Send these jobs, and their requests, to the back of the queue."""
        groups = {job.handle.group for job in jobs}
        for job in jobs:
            job.served = self._steps
        for job in self.running:
            if job.handle.group in groups:
                job.request_served = self._steps

    def _run(self, ready: list[Job]) -> bool:
        """Run the kind of program that has waited longest, for the jobs that want it."""
        runner = self.runner
        if ready and self.tasks.holds(_ENCODER):  # the paused pass is using the runner's step
            spare = runner.spare()
            ready = [job for job in ready if not job.values]
            if not spare.done() or spare.exception():
                return False
            runner = spare.result()
        kinds: dict[str, list[Job]] = {}
        for job in ready:
            kinds.setdefault(_kind(job), []).append(job)
        for kind in sorted(kinds, key=lambda kind: self._last_kinds.get(kind, 0)):
            self._last_kinds[kind] = self._steps
            jobs = [job for job in kinds[kind] if job in self.running]
            run = self._encode if kind.startswith("encode") else self._cross if kind == "cross" else self._decode
            if jobs and run(jobs, runner):
                return True
        return False

    def _cross(self, jobs: list[Job], runner: Runner) -> bool:
        """Add a job's next image to the source that its text attends to."""
        job = in_turns(jobs)[0][0]
        self._end_turn([job])
        placeholder = job.placeholders.next_attended(job.sequence.source_length)
        assert placeholder
        if not self._reserve_source(job, job.placeholders.attended_before(placeholder.end)):
            return False
        runner.cross(
            job.sequence, job.placeholders.held[placeholder.picture.digest].rows, job.handle.adapter_scales.scales
        )
        return True

    def _reserve_source(self, job: Job, length: int) -> bool:
        return self._make_room(job, lambda: self.store.reserve_source(job.sequence, length))

    def _encode(self, jobs: list[Job], runner: Runner) -> bool:
        runs: dict[Job, Run] = {}
        room = runner.step_tokens
        for job in chain.from_iterable(in_turns(jobs)):
            if len(job.source) > room or len(runs) == MAX_RUNS:
                break
            if self._reserve_source(job, len(job.source)):
                runs[job] = job.source_run()
                room -= len(job.source)
        if runs := {job: run for job, run in runs.items() if job in self.running}:
            self._end_turn(runs)
            self._take_sources(runs, runner.encode(list(runs.values())), runner)
        return bool(runs)

    def _encode_in_slices(self, job: Job) -> Slices[None]:
        if not self._reserve_source(job, len(job.source)):
            self.wake.wait(_IDLE_SECONDS * (len(self.running) == 1))
            return
        run = job.source_run()
        job.mid_pass = True
        results = yield from self.runner.encode_in_slices(run)
        job.mid_pass = False
        self._take_sources({job: run}, results, self.runner)

    def _take_sources(self, runs: dict[Job, Run], results: NDArray[np.float32], runner: Runner) -> None:
        for job, run in runs.items():
            if job not in self.running:  # another of its request has failed
                continue
            try:
                job.take_source(run, results[run.rows], runner)
            except PunaError as error:
                self._fail(job.handle, error)
                continue
            self.store.commit(job.sequence, 0)
            if job.uses_cache:
                self.store.remember(job.sequence, job.scope, [])
            self._settle(job)

    def _decode(self, ready: list[Job], runner: Runner) -> bool:
        if runs := self._runs(ready):
            start = time.perf_counter()
            results = runner.decode(list(runs.values()))
            self._observe(runs, time.perf_counter() - start)
            self._take(runs, results, runner)
        return bool(runs)

    def _runs(self, ready: list[Job]) -> dict[Job, Run]:
        """Those of the next step, with their state reserved."""
        batch = ScheduledBatch(ready, self.runner.costs, self._budget(), self.runner.step_tokens)
        counts = self._in_whole_spans(batch.counts) if self.store.layout.longest_span else batch.counts
        decoding = [job for job in counts if isinstance(job, Generation) and job.unread == 1]
        speculator = self._speculator if decoding and len(decoding) == len(counts) else None
        drafts = speculator.propose(decoding, batch.draft_room()) if speculator else {}
        starts = {job: job.sequence.length for job in ready if job in counts}
        runs = {}
        for job, start in starts.items():
            job.served = self._steps
            if self._is_at(job, start) and (run := self._reserve(job, counts[job], drafts.get(job, []))):
                runs[job] = run
        return {job: run for job, run in runs.items() if self._is_at(job, run.start)}

    def _is_at(self, job: Job, length: int) -> bool:
        """False once another job has preempted it."""
        return job in self.running and job.sequence.length == length

    def _budget(self) -> float:
        """A step is short while one request could delay another's stream or task."""
        shared = len(by_request(self.running)) > 1 and (self.tasks.active or any(job.streams for job in self.running))
        return SHARED_BUDGET if shared else self.lone_budget

    def _observe(self, runs: dict[Job, Run], seconds: float) -> None:
        """Learn what drafts cost, from a step that only decodes."""
        if self._speculator and runs and all(run.sampler and run.end - run.start == 1 for run in runs.values()):
            self._speculator.cost.observe(sum(len(run.outputs) for run in runs.values()), seconds)

    def _take(self, runs: dict[Job, Run], results: NDArray[np.float32], runner: Runner) -> None:
        for job, run in runs.items():
            if job not in self.running:  # another of its request has failed
                continue
            try:
                length = job.take(run, results[run.rows], runner)
            except PunaError as error:
                self._fail(job.handle, error)
                continue
            for checkpoint in run.checkpoints:
                self._remember(job, checkpoint)
            self.store.commit(job.sequence, length)
            if self._speculator and self.runner.model.heads:
                states = runner.step.states[run.first_token :]
                self._speculator.follow(job, states[: length - run.start])
            self._settle(job)

    def _in_whole_spans(self, counts: dict[Job, int]) -> dict[Job, int]:
        """A run that would end within a span goes on to its end, or else stops before it. The oldest has room."""
        spare = self.runner.step.capacity - sum(counts.values())
        whole = {}
        for job, count in counts.items():
            before, after = (
                stop - job.sequence.length for stop in job.placeholders.stops_around(job.sequence.length + count)
            )
            if (kept := after if after - count <= spare else before) > 0:
                whole[job] = kept
                spare = spare - (kept - count)
        return whole

    def _checkpoints(self, job: Job, run: Run) -> list[int]:
        """The lengths within a run at which the state is worth remembering."""
        if not job.uses_cache:
            return []
        checkpoints = sorted(checkpoint for checkpoint in job.checkpoints if run.start < checkpoint <= run.end)
        return (
            [run.end] if self.store.layout.cuts_anywhere and (checkpoints or run.end - run.start > 1) else checkpoints
        )

    def _reserve(self, job: Job, count: int, draft: list[int]) -> Run | None:
        run = job.run(count, draft)
        end = run.end + len(draft)
        run.checkpoints = self._checkpoints(job, run)
        if self.store.reserve(job.sequence, end, [*run.checkpoints, *range(run.end, end)]):
            return run
        job.checkpoints = {
            checkpoint for checkpoint in job.checkpoints if checkpoint > run.end
        }  # neither snapshots nor drafts are needed
        run = job.run(count, [])
        run.checkpoints = self._checkpoints(job, run)
        return run if self._make_room(job, lambda: self.store.reserve(job.sequence, run.end)) else None

    def _make_room(self, job: Job, reserve: Callable[[], bool]) -> bool:
        """Preempt jobs of lower priority until a reservation succeeds. With none left, this job sits the step out."""
        while job in self.running and not reserve():
            priorities = Priorities(self.running, self.store)
            if (victim := priorities.order()[-1]) is job:
                has_all = len(self.running) == 1 and self.store.budget == self.store.full_budget
                assert not has_all, "the memory plan leaves room for any one sequence"
                job.handle.delayed += priorities.is_first(job)
                return False
            if priorities.is_first(victim) and self._can_trim(victim):
                self._drop_work(victim)
                self.store.commit(victim.sequence, (victim.sequence.length - 1) // PAGE * PAGE)
            else:
                self._preempt(victim)
        return job in self.running

    def _can_trim(self, job: Job) -> bool:
        """Whether it can give up its last page alone, and so need not prefill all of a long text again."""
        return self.store.layout.cuts_anywhere and job.sequence.length > PAGE and not (job.source or job.placeholders)

    def _preempt(self, job: Job) -> None:
        self._release(job)
        job.handle.waiting.appendleft(job)
        if job.handle in self.waiting:
            self.waiting.remove(job.handle)
        self.waiting.appendleft(job.handle)

    def _settle(self, job: Job) -> None:
        try:
            if not job.unencoded:
                job.settle(self.runner)
        except PunaError as error:
            self._fail(job.handle, error)
        if job.finished:
            self._retire(job)
            job.handle.unfinished -= 1
            if not job.handle.unfinished:
                job.handle.emit(None)

    def _retire(self, job: Job) -> None:
        if job.uses_cache and job.sequence.length:
            self._remember(job, job.sequence.length)
        self._release(job)

    def _remember(self, job: Job, length: int) -> None:
        """Where a chunk of a prompt happens to end is no place to share up to, unless the state cannot be cut."""
        is_end = length >= job.prompt_length or not self.store.layout.cuts_anywhere
        self.store.remember(job.sequence, job.scope, job.keys(length), job.ends | {length} if is_end else job.ends)

    def _release(self, job: Job) -> None:
        self.running.remove(job)
        self.store.release(job.sequence)
        self._drop_work(job)

    def _drop_work(self, job: Job) -> None:
        """Give up what was begun for a job on the state that it had."""
        if self._speculator:
            self._speculator.release(job)


def _kind(job: Job) -> str:
    """Jobs of one kind take the same program, and can share a step."""
    if job.placeholders.attended > job.sequence.source_length:
        return "cross"
    return ("encode" if job.unencoded else "decode") + (" values" if job.values else "")
