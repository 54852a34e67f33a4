"""Native threads that walk a command table.

A table is a list of phases, a phase a list of jobs, and a job some tiles that each run a chain of kernel calls. Each
thread owns a range of a phase's tiles, and when those are done it takes from the others. A phase ends when its tiles
are done, not when every thread arrives, so a thread that the system has put aside holds nobody up unless it has a tile.
Tiles are numbered on from phase to phase and from step to step, so no counter is ever reset.
"""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from puna.backends.cpu.calls import Library, routine
from puna.backends.cpu.target import Target
from puna.kernels.form import I64, U8
from puna.kernels.language import (
    atomic_add,
    atomic_load,
    call,
    compare_and_swap,
    forever,
    leave_if,
    loop,
    maximum,
    return_if,
    when,
)
from puna.kernels.values import Pointer, Record, Records, Value, Var

PHASE = np.dtype([("jobs", "i8"), ("count", "i8")])
# A job has ceil(*count / 2**grain) * times tiles. Its calls are pairs of a kernel and the address of its arguments.
JOB = np.dtype([(name, "i8") for name in ("count", "grain", "times", "calls", "length")])

# The shared words. Those that change within a step each have two cache lines, which are fetched in pairs.
_THREADS, _NAP, _NAP_LENGTH, _TABLE, _PHASES, _START, _STEPS = range(7)
_OPEN, _INSIDE, _DONE, _CURSORS, _APART = 16, 32, 48, 64, 16

_SPINS_BEFORE_NAP = 10_000
_SPINS_BEFORE_SLEEP = 50_000  # about a millisecond, which spans the Python between two steps


def _pointer(address: Value) -> Pointer:
    return Pointer.at(address, I64)


def _wait(target: Target, shared: Pointer, ready: Callable[[], Value]) -> None:
    spins = Var(0)
    with forever():
        leave_if(ready())
        target.relax()
        spins += 1
        with when(spins > _SPINS_BEFORE_NAP):
            call(shared.follow(_NAP, U8).address, shared[_NAP_LENGTH])


def _tiles(job: Record) -> Value:
    return -(-_pointer(job.count)[0] >> job.grain) * job.times


def _run_tile(jobs: Records, tile: Value, thread: Value) -> None:
    index, rest = Var(0), Var(tile)
    with forever():
        tiles = _tiles(jobs[index])
        leave_if(rest < tiles)
        index += 1
        rest -= tiles
    calls = _pointer(jobs[index].calls)
    for i in loop(0, 2 * jobs[index].length, 2):
        call(calls.follow(i, U8).address, calls.follow(i + 1, U8), rest, thread)


def _drain(shared: Pointer, jobs: Records, start: Value, tiles: Value, owner: Value, thread: Value) -> None:
    """Run what is left of one thread's range of a phase."""
    threads, cursor, finished = shared[_THREADS], shared + _CURSORS + owner * _APART, Var(0)
    first, end = (start + (tiles * share + threads - 1) // threads for share in (owner, owner + 1))
    with forever():
        seen = atomic_load(cursor)
        tile = maximum(seen, first)
        leave_if(tile >= end)
        with when(compare_and_swap(cursor, seen, tile + 1) == seen):
            _run_tile(jobs, tile - start, thread)
            finished += 1
    with when(finished > 0):
        atomic_add(shared + _DONE, finished)


def _walk(target: Target, shared: Pointer, thread: Value) -> None:
    phases, start = Records(shared.follow(_TABLE, U8).op, PHASE), Var(shared[_START])
    target.flush_subnormals(True)
    for p in loop(shared[_PHASES]):
        jobs, tiles = Records(_pointer(phases[p].jobs).op, JOB), Var(0)
        for j in loop(phases[p].count):
            tiles += _tiles(jobs[j])
        for distance in loop(shared[_THREADS]):
            _drain(shared, jobs, start.get(), tiles.get(), (thread + distance) % shared[_THREADS], thread)
        start += tiles
        _wait(target, shared, lambda: atomic_load(shared + _DONE) >= start)
    target.flush_subnormals(False)


@routine(I64, None, None)
def _lead(target: Target, shared: Pointer, table: Value, phases: Value) -> None:
    step = shared[_STEPS] + 1
    shared[_TABLE], shared[_PHASES], shared[_START], shared[_STEPS] = table, phases, shared[_DONE], step
    atomic_add(shared + _OPEN, step)
    _walk(target, shared, Var(0))
    atomic_add(shared + _OPEN, -step)
    _wait(target, shared, lambda: atomic_load(shared + _INSIDE) == 0)


@routine(I64, None)
def _follow(target: Target, shared: Pointer, thread: Value) -> None:
    """Join each step as it opens, and return once none has for a while."""
    walked, spins = Var(0), Var(0)
    with forever():
        step = atomic_load(shared + _OPEN)
        with when(step > walked):
            atomic_add(shared + _INSIDE, 1)
            with when(atomic_load(shared + _OPEN) == step):
                _walk(target, shared, thread)
            atomic_add(shared + _INSIDE, -1)
            walked.set(step)
            spins.set(0)
        target.relax()
        spins += 1
        return_if(spins > _SPINS_BEFORE_SLEEP)


def _nap() -> tuple[int, int]:
    """The address of a system function that gives the core away for a moment, and its argument."""
    if sys.platform == "win32":
        function, length = ctypes.windll.kernel32.Sleep, 0
    else:
        function, length = ctypes.CDLL(None).usleep, 20
    return ctypes.cast(function, ctypes.c_void_p).value or 0, length


class _Signal(threading.Condition):
    running = closed = False

    def close(self) -> None:
        with self:
            self.closed = True
            self.notify_all()


def _serve(signal: _Signal, follow: Callable[[int, int], None], shared: NDArray[np.int64], thread: int) -> None:
    while True:
        with signal:
            signal.wait_for(lambda: signal.running or signal.closed)
            if signal.closed:
                return
        follow(shared.ctypes.data, thread)


class Workers:
    """The caller is one of the threads. The others sleep in Python while there is nothing to do."""

    def __init__(self, library: Library, threads: int) -> None:
        self.threads = threads
        words = np.zeros(_CURSORS + (threads + 1) * _APART, np.int64)
        self._shared = words[-words.ctypes.data % (8 * _APART) // 8 :]
        self._shared[[_THREADS, _NAP, _NAP_LENGTH]] = threads, *_nap()
        self._address = self._shared.ctypes.data
        self._lead = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(library.address(_lead()))
        follow = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 2)(library.address(_follow()))
        self._signal = _Signal()
        weakref.finalize(self, self._signal.close)
        for thread in range(1, threads):
            arguments = self._signal, follow, self._shared, thread
            threading.Thread(target=_serve, args=arguments, name=f"puna worker {thread}", daemon=True).start()

    def run(self, table: int, phases: int) -> None:
        with self._signal:
            self._signal.running = True
            self._signal.notify_all()
        try:
            self._lead(self._address, table, phases)
        finally:
            self._signal.running = False
