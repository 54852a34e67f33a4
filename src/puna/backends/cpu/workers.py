"""Native threads that walk a command table.

A table is a list of phases, a phase a list of jobs, and a job some tiles that each run a chain of kernel calls. Each
thread owns a range of a phase's tiles, and when those are done it takes half of what another has left. A phase ends
when its tiles are done, not when every thread arrives, so a thread that the system has put aside holds nobody up
unless it has a tile. While a thread waits it prefetches the weights that it will need next.
"""

import ctypes
import sys
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from puna import forks
from puna.backends.cpu.calls import Library, routine
from puna.backends.cpu.target import Target
from puna.kernels.ir import I64, U8
from puna.kernels.language import (
    atomic_add,
    atomic_load,
    call,
    compare_and_swap,
    forever,
    leave_if,
    loop,
    minimum,
    prefetch,
    return_if,
    select,
    when,
)
from puna.kernels.values import Pointer, Record, Records, Value, Var
from puna.system import usable_cores

# `weights` and `weight_bytes` are what the next phase that reads any will read. A slice of a phase leaves
# out its `first` tiles and its `last` ones.
PHASE = np.dtype([(name, "i8") for name in ("jobs", "count", "weights", "weight_bytes", "first", "last")])
# A job has ceil(*count / 2**grain) * times tiles. Its calls are pairs of a kernel and the address of its arguments.
JOB = np.dtype([(name, "i8") for name in ("count", "grain", "times", "calls", "length")])

# The shared words. Those that change within a step each have two cache lines, which are fetched in pairs.
_THREADS, _PATIENCE, _YIELD, _NAP, _NAP_LENGTH, _TABLE, _PHASES, _STEPS = range(8)
_OPEN = 16
_INSIDE = 32
_DONE = 48
_RANGES = 64
_APART = 16
_TILE_BITS = 23  # a range is one word: its phase, its next tile and its end
_TILE_MASK = (1 << _TILE_BITS) - 1

_SPINS_BEFORE_YIELD = 2_000  # or none, if there are more threads than cores
_SPINS_IN_A_YIELD = 25
_SPINS_BEFORE_NAP = 20_000
_SPINS_BEFORE_SLEEP = 50_000  # about a millisecond, which spans the Python between two steps
_MOST_AHEAD = 256 << 10  # bytes prefetched while waiting, which must stay in the core's own cache


def _pointer(address: Value) -> Pointer:
    return Pointer.at(address, I64)


def _count_spin(shared: Pointer, spins: Var) -> None:
    """The thread that is awaited may need this core."""
    spins += 1
    with when(spins > shared[_PATIENCE]):
        call(shared.follow(_YIELD, U8).address)
        spins += _SPINS_IN_A_YIELD


def _wait(shared: Pointer, ready: Callable[[], Value], meanwhile: Callable[[], None]) -> None:
    spins = Var(0)
    with forever():
        leave_if(ready())
        meanwhile()
        _count_spin(shared, spins)
        with when(spins > _SPINS_BEFORE_NAP):
            call(shared.follow(_NAP, U8).address, shared[_NAP_LENGTH])


def _tiles(job: Record) -> Value:
    return -(-_pointer(job.count)[0] >> job.grain) * job.times


def _run_tile(jobs: Records, tile: Value, thread: Value) -> None:
    index = Var(0)
    rest = Var(tile)
    with forever():
        tiles = _tiles(jobs[index])
        leave_if(rest < tiles)
        index += 1
        rest -= tiles
    calls = _pointer(jobs[index].calls)
    for i in loop(0, 2 * jobs[index].length, 2):
        call(calls.follow(i, U8).address, calls.follow(i + 1, U8), rest, thread)


class _Range:
    """What one thread has left of a phase. Until someone touches it, its word still speaks of an earlier phase."""

    def __init__(self, shared: Pointer, phase: Value, tiles: Value, owner: Value) -> None:
        self._place = shared + _RANGES + owner * _APART
        self._tag = phase + 1
        threads = shared[_THREADS]
        self._word = word = atomic_load(self._place)
        tag = word >> 2 * _TILE_BITS
        first, end = ((tiles * share + threads - 1) // threads for share in (owner, owner + 1))
        self.next = select(tag < self._tag, first, word >> _TILE_BITS & _TILE_MASK)
        self.end = select(tag < self._tag, end, select(tag == self._tag, word & _TILE_MASK, 0))

    def become(self, first: Value, end: Value) -> Value:
        """Whether nobody changed it in the meantime."""
        word = (self._tag << _TILE_BITS | first) << _TILE_BITS | end
        return compare_and_swap(self._place, self._word, word) == self._word


def _work(shared: Pointer, phase: Value, jobs: Records, first: Value, tiles: Value, thread: Value) -> None:
    """Returns when no tile is left to take."""
    finished = Var(0)
    distance = Var(0)
    with forever():
        leave_if(distance == shared[_THREADS])
        theirs = _Range(shared, phase, tiles, (thread + distance) % shared[_THREADS])
        left = theirs.next < theirs.end
        own = distance == 0
        with when(left & own), when(theirs.become(theirs.next + 1, theirs.end)):
            _run_tile(jobs, first + theirs.next, thread)
            finished += 1
        middle = (theirs.next + theirs.end) // 2
        with when(left & ~own), when(theirs.become(theirs.next, middle)):
            _Range(shared, phase, tiles, thread).become(middle, theirs.end)  # nobody touches an empty range
            distance.set(0)
        with when(~left):
            with when(finished > 0):
                atomic_add(shared + _DONE, finished)
                finished.set(0)
            distance += 1


class _Prefetcher:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._weights = Var(0)
        self._next = Var(0)
        self._end = Var(0)

    def aim(self, phase: Record, thread: Value, threads: Value) -> None:
        with when(phase.weights != self._weights):
            share = phase.weight_bytes // threads
            self._weights.set(phase.weights)
            self._next.set(phase.weights + thread * share)
            self._end.set(self._next + minimum(share, _MOST_AHEAD))

    def spin(self) -> None:
        with when(self._next >= self._end):
            self._target.relax()
        with when(self._next < self._end):
            for line in range(4):
                prefetch(Pointer.at(self._next, U8) + 64 * line)
            self._next += 4 * 64


def _walk(target: Target, shared: Pointer, thread: Value) -> None:
    phases = Records(shared.follow(_TABLE, U8).op, PHASE)
    goal = Var(0)
    prefetcher = _Prefetcher(target)
    target.flush_subnormals(True)
    for p in loop(shared[_PHASES]):
        jobs = Records(_pointer(phases[p].jobs).op, JOB)
        tiles = Var(0)
        for j in loop(phases[p].count):
            tiles += _tiles(jobs[j])
        tiles -= phases[p].first + phases[p].last
        _work(shared, p, jobs, phases[p].first, tiles.get(), thread)
        goal += tiles
        prefetcher.aim(phases[p], thread, shared[_THREADS])
        _wait(shared, lambda: atomic_load(shared + _DONE) >= goal, prefetcher.spin)
    target.flush_subnormals(False)


@routine(I64, None, None)
def _lead(target: Target, shared: Pointer, table: Value, phases: Value) -> None:
    step = shared[_STEPS] + 1
    shared[_TABLE] = table
    shared[_PHASES] = phases
    shared[_STEPS] = step
    shared[_DONE] = 0
    for thread in loop(shared[_THREADS]):
        shared[_RANGES + thread * _APART] = 0
    atomic_add(shared + _OPEN, step)
    _walk(target, shared, Var(0))
    atomic_add(shared + _OPEN, -step)
    _wait(shared, lambda: atomic_load(shared + _INSIDE) == 0, target.relax)


@routine(I64, None)
def _follow(target: Target, shared: Pointer, thread: Value) -> None:
    """Join each step as it opens, and return once none has for a while."""
    walked = Var(0)
    spins = Var(0)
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
        _count_spin(shared, spins)
        return_if(spins > _SPINS_BEFORE_SLEEP)


def _ways_to_wait() -> list[int]:
    """The addresses of the system's functions that yield and that sleep, and the argument for a moment's sleep."""
    if sys.platform == "win32":
        functions = (ctypes.windll.kernel32.SwitchToThread, ctypes.windll.kernel32.Sleep)
        length = 0
    else:
        functions = (ctypes.CDLL(None).sched_yield, ctypes.CDLL(None).usleep)
        length = 20
    return [*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions), length]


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
        words = np.zeros(_RANGES + (threads + 1) * _APART, np.int64)
        self._shared = words[-words.ctypes.data % (8 * _APART) // 8 :]
        patience = _SPINS_BEFORE_YIELD if threads <= usable_cores() else 0
        self._shared[[_THREADS, _PATIENCE, _YIELD, _NAP, _NAP_LENGTH]] = threads, patience, *_ways_to_wait()
        self._address = self._shared.ctypes.data
        self._lead = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(library.address(_lead()))
        follow = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 2)(library.address(_follow()))
        self._signal = _Signal()
        self._turn = threading.Lock()  # a compiler's thread repacks weights between two steps
        forks.finalize(self, self._signal.close)
        for thread in range(1, threads):
            arguments = self._signal, follow, self._shared, thread
            threading.Thread(target=_serve, args=arguments, name=f"puna worker {thread}", daemon=True).start()

    def run(self, table: int, phases: int) -> None:
        with self._turn:
            with self._signal:
                self._signal.running = True
                self._signal.notify_all()
            try:
                self._lead(self._address, table, phases)
            finally:
                self._signal.running = False
