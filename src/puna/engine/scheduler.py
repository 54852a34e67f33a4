"""The scheduler, which does continuous batching.

Requests join and leave the batch between any two steps. In each step the scheduler admits the waiting jobs that fit,
asks each running job for its next work, and makes a batch: one token for each job that decodes, and then chunks of the
prompts that are in prefill, as far as the step's budget goes. It reserves their pages in the KV cache, has the executor
run the batch, and commits the results. When the KV cache is full it preempts the job of lowest priority, which gives up
its pages and waits to prefill again. Preemption costs time, but never changes a reply.

A model has named programs, such as its decoder and its encoder, and a batch runs one of them. A checkpoint is a length
within a prompt at which its state goes into the prefix cache.

The scheduler knows no kind of model or request: those are in `jobs`. `batching` divides a step's budget, `priorities`
ranks the jobs, and `prefix_sharing` makes jobs with the same prompt prefill it only once.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from puna.engine import prefix_sharing
from puna.engine.batching import LONE_BUDGET, SHARED_BUDGET, ScheduledBatch, by_request, in_turns
from puna.engine.costs import Costs
from puna.engine.executor import Executor
from puna.engine.jobs import Forward, Job, RequestHandle, Work
from puna.engine.long_tasks import LongTask, LongTaskQueue, Resumable
from puna.engine.priorities import PATIENCE, Priorities, cache_share
from puna.engine.runs import Run, StepOutput
from puna.engine.speculation import Speculator
from puna.errors import PunaError
from puna.graph.layout import PAGE
from puna.graph.step import MAX_RUNS

_IDLE_SECONDS = 0.01  # between two looks at jobs that cannot run, unless something wakes the scheduler


class _Launched(NamedTuple):
    """A batch that is with the executor."""

    pending: Any  # what the executor's `wait` takes
    runs: dict[Job, Run]  # that wait for its results
    began: float


class Scheduler:
    def __init__(
        self,
        executor: Executor,
        costs: Costs,
        speculator: Speculator | None = None,
        lone_budget: float = LONE_BUDGET,
        lend_spare: Callable[[], None] = lambda: None,
    ) -> None:
        """A step may cost `lone_budget` while no request's stream waits for another request.

        `lend_spare` is called before newly reserved pages are written, and when the KV cache is resized, so that
        whatever borrows its spare memory gives that back in time.
        """
        self.executor = executor
        self.runner = executor.runner
        self.kv_cache = executor.runner.kv_cache
        self.costs = costs
        self._speculator = speculator
        self._lone_budget = lone_budget
        self._lend_spare = lend_spare
        self.waiting: deque[RequestHandle] = deque()
        self.running: list[Job] = []  # the oldest is first
        self.wake = threading.Event()  # any thread sets it when there may be something new to do
        self.tasks = LongTaskQueue[Job](self.wake)
        self._launched: deque[_Launched] = deque()
        self._steps = 0
        self._last_ran: dict[Hashable, int] = {}  # the step in which each program last had its turn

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
        """Admit jobs, advance one long task, and run one batch. If nothing can be done, wait briefly."""
        self._steps += 1
        cancelled = [job for job in self.running if job.handle.cancelled and not job.in_flight]
        for job in cancelled:
            self._retire(job)
        admitted = self._admit()
        self._wait_for_blocked()
        work = {job: self._next_work(job) for job in self.running}
        advanced = self._advance_task(work)
        began = time.perf_counter()
        ran = self._run_batch(work)
        self.tasks.keep_pace(time.perf_counter() - began)
        if not (cancelled or admitted or advanced or ran or self.idle):
            self.wake.wait(_IDLE_SECONDS)
            self.wake.clear()

    def resize_cache(self, share: float) -> None:
        """Evict and preempt until the KV cache is within this share of its planned budget."""
        while not self.kv_cache.resize(share) and self.running:
            self._preempt(Priorities(self.running, self.kv_cache).order()[-1])
        if self._speculator:
            self._speculator.resize_cache(share)
        self._lend_spare()

    def cache_needs(self) -> list[float]:
        """The share of the planned budget that each running or next job needs.

        Any thread may ask, since each collection is copied in one call.
        """
        queues = (list(islice(handle.waiting, MAX_RUNS)) for handle in list(self.waiting) if not handle.cancelled)
        jobs = islice(chain(list(self.running), chain.from_iterable(queues)), MAX_RUNS + 1)
        return [cache_share(job, self.kv_cache) for job in jobs]

    def fail_all(self, error: Exception) -> None:
        for handle in {*self.waiting, *(job.handle for job in self.running)}:
            self._fail(handle, error)
        self.waiting.clear()
        self._launched.clear()
        self.tasks.update({})

    # Admission

    def _admit(self) -> bool:
        """Requests take turns, and one that does not fit lets smaller ones pass for a while. True if a job started."""
        if not self.waiting:
            return False
        priorities = Priorities(self.running, self.kv_cache)
        refused: set[Hashable] = set()
        turns = deque(self.waiting)
        admitted = False
        while turns:
            handle = turns.popleft()
            if handle.cancelled or not handle.waiting or handle.group in refused:
                continue
            job = handle.waiting[0]
            if not priorities.has_place(job):
                refused.add(handle.group)
            elif not priorities.has_memory(job):
                refused.add(handle.group)
                handle.delayed += priorities.leads_its_request(job)
                if handle.delayed > PATIENCE and priorities.leads_its_request(job):
                    break
            elif prefix_sharing.match_or_wait(job, self.running, self.runner):
                self.running.append(handle.waiting.popleft())
                job.start(self.runner)
                self._settle(job)
                priorities.add(job)
                turns.append(handle)
                admitted = True
        self.waiting = deque(handle for handle in self.waiting if handle.waiting and not handle.cancelled)
        return admitted

    # Scheduling

    def _wait_for_blocked(self) -> None:
        """A job is blocked while its grammar's mask is computed. If a brief wait is too short, it sits the step out."""
        for job in self.running[:]:
            if job.blocked and job in self.running:  # another job of its request may have failed
                job.wait_briefly()
                self._settle(job)

    def _next_work(self, job: Job) -> Work:
        """A run that cannot be chunked and is too long for a batch becomes a long task."""
        work = job.next_work(self.runner)
        if type(work) is Forward and (run := work.whole) and run.end - run.start > self.runner.step_tokens:
            return LongTask(self.runner, job.sequence, partial(self._run_in_slices, job, run))
        return work

    def _run_batch(self, work: dict[Job, Work]) -> bool:
        """Launch a batch of the program that has waited longest. With nothing to launch, wait for one in flight."""
        candidates: dict[tuple[str, bool], dict[Job, Run | None]] = {}
        for job, each in work.items():
            if type(each) is Forward:
                candidates.setdefault((each.program, each.whole is None), {})[job] = each.whole
        for kind in sorted(candidates, key=lambda kind: self._last_ran.get(kind, 0)):
            program, chunked = kind
            self._last_ran[kind] = self._steps
            jobs = {job: run for job, run in candidates[kind].items() if job in self.running}
            if not jobs or not self.executor.can_run(program):
                continue
            if runs := self._schedule_tokens(list(jobs)) if chunked else self._schedule_whole(jobs):
                self._launch(runs)
                return True
        if not self._launched:
            return False
        self._complete(self._launched.popleft())
        return True

    def _schedule_tokens(self, ready: list[Job]) -> dict[Job, Run]:
        """A batch of decodes with their drafts, and of prefill chunks, with the KV cache reserved for it."""
        if self.executor.depth > 1 and not (ready := self._micro_batch(ready)):
            return {}
        batch = ScheduledBatch(ready, self.costs, self._budget(), self.runner.step_tokens)
        if self.kv_cache.layout.longest_span:
            batch.keep_spans_whole(self.runner.step.capacity)
        drafts = self._speculator.propose(batch) if self._speculator else {}
        starts = {job: job.sequence.length for job in ready if job in batch.counts}
        runs = {}
        for job, start in starts.items():
            job.served = self._steps
            if self._is_at(job, start) and (run := self._reserve(job, batch.counts[job], drafts.get(job, []))):
                runs[job] = run
        return {job: run for job, run in runs.items() if self._is_at(job, run.start)}

    def _micro_batch(self, ready: list[Job]) -> list[Job]:
        """With several batches in flight, the jobs that decode are divided evenly among them."""
        share = math.ceil(sum(job.uncomputed == 1 for job in ready) / self.executor.depth)
        free = [job for job in ready if not job.in_flight]
        left_out = [job for job in free if job.uncomputed == 1][share:]
        return [job for job in free if job not in left_out]

    def _budget(self) -> float:
        """A step is short while one request could delay another's stream or long task."""
        several = len(self.running) > 1 and len(by_request(self.running)) > 1
        shared = several and (self.tasks.active or any(job.streams for job in self.running))
        return SHARED_BUDGET if shared else self._lone_budget

    def _schedule_whole(self, ready: dict[Job, Run | None]) -> dict[Job, Run]:
        """A batch of as many runs that cannot be chunked as fit, with the KV cache reserved for it."""
        runs: dict[Job, Run] = {}
        room = self.runner.step_tokens
        for job in chain.from_iterable(in_turns(ready)):
            run = ready[job]
            if not run or run.end - run.start > room or len(runs) == MAX_RUNS:
                break
            if self._reserve_whole(job, run):
                runs[job] = run
                room -= run.end - run.start
        runs = {job: run for job, run in runs.items() if job in self.running}
        self._end_turn(runs)
        return runs

    def _end_turn(self, jobs: Collection[Job]) -> None:
        """Send these jobs, and their requests, to the back of the queue."""
        groups = {job.handle.group for job in jobs}
        for job in jobs:
            job.served = self._steps
        for job in self.running:
            if job.handle.group in groups:
                job.request_served = self._steps

    # Long tasks

    def _advance_task(self, work: dict[Job, Work]) -> bool:
        tasks = {job: each for job, each in work.items() if type(each) is LongTask}
        if not tasks and not self.tasks.active:
            return False
        self.tasks.update({job: tasks[job] for turn in in_turns(tasks) for job in turn})
        self._lend_spare()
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

    def _run_in_slices(self, job: Job, run: Run) -> Resumable[None]:
        if self._reserve_whole(job, run):
            self._commit({job: run}, (yield from self.executor.run_in_slices(run)))
        elif len(self.running) == 1:
            self.wake.wait(_IDLE_SECONDS)

    # Reserving the KV cache, and preemption

    def _reserve(self, job: Job, count: int, draft: list[int]) -> Run | None:
        """The job's run, or None if there is no room. Its draft and checkpoints go before anyone is preempted."""
        run = job.make_run(count, draft)
        end = run.end + len(draft)
        run.checkpoints = prefix_sharing.checkpoints_in(run, job, self.kv_cache)
        if self.kv_cache.reserve(job.sequence, end, [*run.checkpoints, *range(run.end, end)]):
            return run
        job.checkpoints = {checkpoint for checkpoint in job.checkpoints if checkpoint > run.end}
        run = job.make_run(count, [])
        run.checkpoints = prefix_sharing.checkpoints_in(run, job, self.kv_cache)
        return run if self._preempt_until(job, partial(self.kv_cache.reserve, job.sequence, run.end)) else None

    def _reserve_whole(self, job: Job, run: Run) -> bool:
        return self._preempt_until(job, partial(self.kv_cache.reserve_source, job.sequence, run.end))

    def _preempt_until(self, job: Job, reserve: Callable[[], bool]) -> bool:
        """Preempt jobs of lower priority until a reservation succeeds. With none left, this job sits the step out."""
        while job in self.running and not reserve():
            priorities = Priorities(self.running, self.kv_cache)
            if (victim := priorities.order()[-1]) is job:
                has_all = len(self.running) == 1 and self.kv_cache.budget == self.kv_cache.full_budget
                assert not has_all, "the memory plan leaves room for any one sequence"
                job.handle.delayed += priorities.leads_its_request(job)
                return False
            # A request's only running job loses just its last page, if its state can be cut there.
            can_trim = self.kv_cache.layout.cuts_anywhere and victim.is_plain_text and victim.sequence.length > PAGE
            if can_trim and priorities.leads_its_request(victim):
                self._preempt_last_page(victim)
            else:
                self._preempt(victim)
        return job in self.running

    def _preempt(self, job: Job) -> None:
        """Free all its KV cache, and put it at the head of the queue."""
        self._release(job)
        job.handle.waiting.appendleft(job)
        if job.handle in self.waiting:
            self.waiting.remove(job.handle)
        self.waiting.appendleft(job.handle)

    def _preempt_last_page(self, job: Job) -> None:
        """It keeps running, and need not prefill all of a long text again."""
        self._drop_work(job)
        self.kv_cache.commit(job.sequence, (job.sequence.length - 1) // PAGE * PAGE)

    def _is_at(self, job: Job, length: int) -> bool:
        """False once another job has preempted it."""
        return job in self.running and job.sequence.length == length

    # Running and committing

    def _launch(self, runs: dict[Job, Run]) -> None:
        self._lend_spare()
        began = time.perf_counter()
        launched = _Launched(self.executor.launch(list(runs.values())), runs, began)
        self._launched.append(launched)
        if self.executor.depth > 1:
            # Batches run in order, so a prefill chunk without outputs is committed now, and the next can follow it.
            self._commit({job: runs.pop(job) for job, run in list(runs.items()) if not run.outputs}, None)
            for job in runs:
                job.in_flight = True
        if len(self._launched) == self.executor.depth:
            self._complete(self._launched.popleft())

    def _complete(self, launched: _Launched) -> None:
        output = self.executor.wait(launched.pending)
        if self._speculator:
            self._speculator.observe(launched.runs.values(), time.perf_counter() - launched.began)
        self._commit(launched.runs, output)

    def _commit(self, runs: dict[Job, Run], output: StepOutput | None) -> None:
        """Give each job its results, and keep as much of what its run wrote to the KV cache as it accepts."""
        for job, run in runs.items():
            job.in_flight = False
            if job not in self.running:  # another job of its request has failed
                continue
            try:
                length = job.update(run, output) if output else run.end
            except PunaError as error:
                self._fail(job.handle, error)
                continue
            for checkpoint in run.checkpoints:
                prefix_sharing.cache_prefix(job, checkpoint, self.kv_cache)
            self.kv_cache.commit(job.sequence, length)
            if self._speculator and output:
                self._speculator.follow(job, run, output)
            self._settle(job)

    def _settle(self, job: Job) -> None:
        try:
            job.settle()
        except PunaError as error:
            self._fail(job.handle, error)
        if job.finished:
            self._retire(job)
            job.handle.unfinished -= 1
            if not job.handle.unfinished:
                job.handle.emit(None)

    def _fail(self, handle: RequestHandle, error: Exception) -> None:
        for job in [job for job in self.running if job.handle is handle]:
            self._release(job)
        handle.cancelled = True
        handle.emit(error)

    def _retire(self, job: Job) -> None:
        if job.uses_cache and job.sequence.length:
            prefix_sharing.cache_prefix(job, job.sequence.length, self.kv_cache)
        self._release(job)

    def _release(self, job: Job) -> None:
        self.running.remove(job)
        self.kv_cache.release(job.sequence)
        job.stop(self.runner)
        self._drop_work(job)

    def _drop_work(self, job: Job) -> None:
        """Give up what was begun for a job on the KV cache that it had."""
        job.in_flight = False
        for launched in self._launched:
            launched.runs.pop(job, None)
        if self._speculator:
            self._speculator.release(job)
