"""The grammar workers of a process, and the rules by which no request's grammar holds up another's.

Ordinary work runs in the quick workers. When a task there takes long, the others move to another worker, which rebuilds
their matchers. When it takes longer still, its workload is confined to the one slow worker, which has a low priority.
llguidance cannot be interrupted, so a task that is cancelled or over its budget is stopped by killing its worker.

Budgets count processor time and memory, never the clock, so a busy machine can delay a grammar but not fail it.
"""

import os
import pickle
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

from puna.errors import PunaError, RequestError, ResourceError
from puna.text.grammar.matchers import KEPT_VOCABULARIES
from puna.text.grammar.tasks import MASK_SECONDS, BudgetError, Task, Worker, Workload
from puna.text.grammar.worker import BUILD_SECONDS, EXPECT, MAX_SECONDS, QUESTION, STARTED

QUICK_WORKERS = 2
MAX_WORKERS = QUICK_WORKERS + 1
# Of each worker, besides its vocabularies. A workload that needs more than the first is charged for the difference.
USUAL_MEMORY = 64 << 20
MAX_MEMORY = 192 << 20
_STALLED_SECONDS = 30.0  # in which a worker with a task has had no processor time at all
_MAX_CRASHES = 3  # the last is in a new worker, where no other workload can be the cause
_STUCK_SECONDS = 0.1
_TICK_SECONDS = 0.02
_IDLE_SECONDS = 120.0  # after which all workers end but one


class Pool:
    """Any thread may submit. A thread for each worker reads its messages, and one more watches them all."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # a model that is collected while this is held lets go of the pool
        self._workers: list[Worker] = []
        self._queue: list[Task] = []
        self._slow_keys: deque[bytes] = deque(maxlen=64)  # of work that was slow to compile
        self._users: set[object] = set()
        self._turns = count()
        self._watching = False
        self._woken = threading.Event()

    def hold(self) -> Callable[[], None]:
        """Keep a worker ready, until the function that this returns is called."""
        user = object()
        with self.lock, suppress(ResourceError):  # the request that needs one will meet this again, and report it
            self._users.add(user)
            if not self._workers:
                self._add_worker(slow=False)
        return partial(self._release, user)

    def _release(self, user: object) -> None:
        with self.lock:
            self._users.discard(user)
            ended = [] if self._users else [worker for worker in self._workers if _is_unwanted(worker)]
            for worker in ended:
                self._remove(worker)
            self._woken.set()
        for worker in ended:
            if worker.reader and worker.reader is not threading.current_thread():
                worker.reader.join(1)  # it reaps the process

    def submit(self, task: Task) -> Task:
        with self.lock:
            self._queue.append(task)
            self._dispatch()
            if not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, name="puna grammar watch", daemon=True).start()
            if not self._woken.is_set():
                self._woken.set()
        return task

    def promote(self, workload: Workload) -> None:
        """Let a workload whose tasks have proved quick leave the slow worker, unless it is slow to build."""
        with self.lock:
            if workload.key not in self._slow_keys and not workload.granted:
                workload.slow = False

    def _dispatch(self) -> None:
        """Send each idle worker all that is waiting for it.

        Of new workloads the latest goes first, so that it does not wait for a whole burst of slow ones to be found out.
        In the slow worker workloads take turns, so that one with many choices holds up another for only one task.
        """
        batches = defaultdict[Worker, list[Task]](list)
        queue = self._queue
        self._queue = []
        for task in sorted(queue, key=_turn):
            if task.workload.cancelled():
                task.finish(cancellation())
            try:
                worker = None if task.done else self._worker_for(task, batches)
            except ResourceError as error:
                task.finish(error)
                continue
            if worker:
                _move_in(task, worker)
                task.workload.served = next(self._turns)
                batches[worker].append(task)
            elif not task.done:
                self._queue.append(task)
        for worker, tasks in batches.items():
            worker.start(tasks)
            if not worker.reader:
                worker.reader = threading.Thread(target=self._read, args=(worker,), name="puna masks", daemon=True)
                worker.reader.start()

    def _worker_for(self, task: Task, batches: dict[Worker, list[Task]]) -> Worker | None:
        """An idle one, or None if the task must wait."""
        home = task.workload.home
        task.workload.slow |= task.is_first and task.workload.key in self._slow_keys
        if task.workload.slow:
            worker = next((worker for worker in self._workers if worker.slow), None) or self._add_worker(slow=True)
            return None if worker.tasks or worker in batches else worker
        if home and home in self._workers and not home.slow and not _should_leave(task.workload, home):
            return None if home.tasks else home
        quick = [worker for worker in self._workers if not worker.slow]
        # Nothing is known of a new workload, so only one at a time is let in.
        if task.is_first and any(each.is_first for worker in quick for each in batches.get(worker, worker.tasks)):
            return None
        idle = min((worker for worker in quick if not worker.tasks), key=lambda each: len(each.tenants), default=None)
        if len(quick) < QUICK_WORKERS and (not idle or (task.is_first and idle.tenants)):
            return self._add_worker(slow=False)
        return idle

    def _add_worker(self, slow: bool) -> Worker:
        self._workers.append(Worker(slow))
        return self._workers[-1]

    def _read(self, worker: Worker) -> None:
        with suppress(Exception):  # however its output ends or is garbled, the worker is lost
            while True:
                self._receive(worker, *pickle.load(worker.child.output))
        worker.child.end()
        with self.lock:
            if worker in self._workers:
                crash = over_budget("crashed the library that enforces it")
                self._crashed(worker, _lost("was killed") if worker.child.was_killed else crash)
            self._requeue(worker, list(worker.tasks))
            self._dispatch()

    def _receive(self, worker: Worker, kind: str, body: object) -> None:
        if kind == QUESTION:
            worker.child.send(pickle.dumps(worker.tasks[0].workload.answer(body)))
            return
        with self.lock:
            if kind == STARTED:
                assert isinstance(body, int)
                worker.attach(body)
            elif kind == EXPECT:
                assert isinstance(body, float)
                worker.restart_clock(body)
            else:
                task = worker.tasks.popleft()
                worker.restart_clock(MASK_SECONDS)
                worker.stuck = False
                if not task.workload.vocabulary_bytes:  # it has no matchers to leave there
                    worker.tenants.discard(task.workload)
                task.finish(body)
                if self._queue and not worker.tasks:
                    self._dispatch()

    def _watch(self) -> None:
        while self._tick():
            if self._woken.wait(_IDLE_SECONDS / 4):
                time.sleep(_TICK_SECONDS)

    def _tick(self) -> bool:
        """False once there is nothing to watch."""
        with self.lock:
            for worker in list(self._workers):
                if worker in self._workers:
                    self._inspect(worker)
            self._dispatch()
            if not self._queue and not any(worker.tasks or worker.granted for worker in self._workers):
                self._woken.clear()
            self._watching = bool(self._workers or self._queue)
            return self._watching

    def _inspect(self, worker: Worker) -> None:
        elapsed = time.monotonic() - worker.began
        seconds, memory = worker.usage() if worker.is_due(_TICK_SECONDS) else (0, 0)
        if worker.granted and not any(tenant.granted and not tenant.cancelled() for tenant in worker.tenants):
            self._remove(worker)  # it would keep memory that nobody is charged for
        elif memory > USUAL_MEMORY + worker.granted + KEPT_VOCABULARIES * worker.vocabulary_bytes:
            self._outgrown(worker)
        elif not worker.tasks:
            is_kept = self._users and worker is self._workers[0] and not worker.slow
            if elapsed > _IDLE_SECONDS and not is_kept:
                self._remove(worker)
        elif elapsed > _STUCK_SECONDS:
            self._restrain(worker, seconds)

    def _restrain(self, worker: Worker, seconds: float) -> None:
        """Deal with a task that is taking long."""
        task = worker.tasks[0]
        if task.done or task.workload.cancelled():
            task.finish(cancellation())
            self._remove(worker)
        elif seconds > MAX_SECONDS:
            task.finish(over_budget(f"takes more than {MAX_SECONDS:g} seconds to compile, or for one token"))
            self._remove(worker)
        elif not worker.slow and seconds > worker.expected:
            self._slow_keys += [task.workload.key] * task.is_first
            self._demote(worker, task)
        elif _is_new(task) and worker.expected <= BUILD_SECONDS and seconds > MASK_SECONDS and self._has_newcomers():
            self._demote(worker, task)
        elif time.monotonic() - worker.worked_at > _STALLED_SECONDS:
            self._crashed(worker, _lost("stalled"))
        else:
            worker.stuck = True
            self._requeue(worker, [each for each in worker.tasks if each.workload is not task.workload])

    def _has_newcomers(self) -> bool:
        return any(map(_is_new, self._queue))

    def _demote(self, worker: Worker, task: Task) -> None:
        """The worker becomes the slow one, unless that is busy. Then the task starts again in its turn."""
        task.workload.slow = True
        slow = next((each for each in self._workers if each.slow), None)
        if slow and slow.tasks:
            self._remove(worker)
            return
        if slow:
            self._remove(slow)
        worker.lower_priority()
        self._requeue(worker, list(worker.tasks)[1:])

    def _outgrown(self, worker: Worker) -> None:
        """A task that outgrows the slow worker too is held back until its request has been granted more."""
        task = worker.tasks[0] if worker.tasks else None
        if task and task.worker is worker and task.crashes and not task.workload.granted:
            task.worker = None
            task.crashes = 1
            threading.Thread(target=self._enlarge, args=(task,), name="puna grammar memory", daemon=True).start()
        self._crashed(worker, over_budget(f"needs more than {MAX_MEMORY >> 20} MiB of memory"))

    def _enlarge(self, task: Task) -> None:
        try:
            task.workload.quota.charge(MAX_MEMORY - USUAL_MEMORY)
        except PunaError as error:
            with self.lock:
                task.finish(ResourceError(f"there is no memory for the schema or grammar: {error}"))
            return
        task.workload.granted = MAX_MEMORY - USUAL_MEMORY
        self.submit(task)

    def _crashed(self, worker: Worker, error: PunaError) -> None:
        """The running task is the suspect. It is tried again where it can harm no ordinary request."""
        if worker.tasks and worker.tasks[0].worker is worker:
            task = worker.tasks[0]
            task.workload.slow = True
            task.crashes += 1
            if task.crashes >= _MAX_CRASHES:
                task.finish(error)
        self._remove(worker)

    def _remove(self, worker: Worker) -> None:
        self._workers.remove(worker)
        self._requeue(worker, list(worker.tasks))
        if worker.reader:
            worker.child.kill()
        else:
            worker.child.end()

    def _requeue(self, worker: Worker, tasks: list[Task]) -> None:
        """The worker may yet run them too, which does no harm."""
        own = [task for task in tasks if task.worker is worker and not task.done]
        for task in own:
            task.worker = None
        self._queue[:0] = own


def _move_in(task: Task, worker: Worker) -> None:
    workload = task.workload
    task.worker = worker
    worker.granted = max(worker.granted, workload.granted)
    if workload.home is not worker:
        if workload.home:
            workload.home.tenants.discard(workload)
        workload.home = worker
        worker.tenants.add(workload)
        worker.vocabulary_bytes = max(worker.vocabulary_bytes, workload.vocabulary_bytes)


def _turn(task: Task) -> tuple[bool, int]:
    return (True, -task.workload.number) if _is_new(task) else (False, task.workload.served)


def _is_new(task: Task) -> bool:
    return task.is_first and not task.workload.slow


def _should_leave(workload: Workload, home: Worker) -> bool:
    return home.stuck and home.tasks[0].workload is not workload


def _is_unwanted(worker: Worker) -> bool:
    return all(task.workload.cancelled() for task in worker.tasks)


def cancellation() -> RequestError:
    return RequestError("the request was cancelled, or its model was closed")


def _lost(fate: str) -> ResourceError:
    return ResourceError(f"the process that enforces grammars {fate}; send the request again")


def over_budget(cause: str) -> BudgetError:
    return BudgetError(f"the schema or grammar {cause}; simplify it, and look for ambiguous or endless rules")


_pools: dict[int, Pool] = {}


def shared_pool() -> Pool:
    """All models share one, so that the workers are few. A forked process gets its own."""
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), Pool())
