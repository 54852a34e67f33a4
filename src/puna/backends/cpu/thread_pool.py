"""The thread pool: native threads that run a program's command table, with work stealing.

A table is a list of phases, and a phase is a list of dispatches. A dispatch is a number of tiles, each of which runs
the same chain of kernel calls. Each thread owns a range of a phase's tiles, and when it has finished them it steals
half of what another has left. A phase ends when its tiles are done, not when every thread arrives, so a thread that the
system has descheduled delays nobody unless it holds a tile. A waiting thread prefetches the weights that it needs next.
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
    break_if,
    call,
    compare_and_swap,
    forever,
    loop,
    minimum,
    prefetch,
    return_if,
    select,
    when,
)
from puna.kernels.values import Pointer, Record, Records, Value, Var
from puna.system import usable_cores

# `weights` and `weight_bytes` say what to prefetch for the next phase that reads weights. To run part of a phase,
# `first` and `last` give the numbers of tiles to skip at each end.
PHASE = np.dtype([(name, "i8") for name in ("dispatches", "count", "weights", "weight_bytes", "first", "last")])
# A dispatch has ceil(*count / 2**grain) * times tiles. Each call is a kernel's address and that of its arguments.
DISPATCH = np.dtype([(name, "i8") for name in ("count", "grain", "times", "calls", "length")])

# Indices of the words that the threads share. Those that change within a step get two cache lines each, since lines are
# fetched in pairs.
_THREADS, _PATIENCE, _YIELD, _NAP, _NAP_LENGTH, _TABLE, _PHASES, _STEPS = range(8)
_OPEN = 16  # the number of the running step, or 0
_INSIDE = 32  # how many workers have joined it
_DONE = 48  # how many of its tiles are finished
_RANGES = 64
_RANGE_STRIDE = 16
_TILE_BITS = 23  # a range is one word: its phase, its next tile and its end
_TILE_MASK = (1 << _TILE_BITS) - 1

_SPINS_BEFORE_YIELD = 2_000  # or none, if there are more threads than cores
_SPINS_IN_A_YIELD = 25
_SPINS_BEFORE_NAP = 20_000
_SPINS_BEFORE_SLEEP = 50_000  # about a millisecond, which spans the Python between two steps
_MAX_AHEAD = 256 << 10  # bytes prefetched while waiting, which must stay in the core's own cache


def _pointer(address: Value) -> Pointer:
    return Pointer.at(address, I64)


def _count_spin(shared: Pointer, spins: Var) -> None:
    """After enough spins, yield the core, which the awaited thread may need."""
    spins += 1
    with when(spins > shared[_PATIENCE]):
        call(shared.follow(_YIELD, U8).address)
        spins += _SPINS_IN_A_YIELD


def _wait(shared: Pointer, ready: Callable[[], Value], meanwhile: Callable[[], None]) -> None:
    spins = Var(0)
    with forever():
        break_if(ready())
        meanwhile()
        _count_spin(shared, spins)
        with when(spins > _SPINS_BEFORE_NAP):
            call(shared.follow(_NAP, U8).address, shared[_NAP_LENGTH])


def _tiles(dispatch: Record) -> Value:
    return -(-_pointer(dispatch.count)[0] >> dispatch.grain) * dispatch.times


def _run_tile(dispatches: Records, tile: Value, thread: Value) -> None:
    index = Var(0)
    rest = Var(tile)
    with forever():
        tiles = _tiles(dispatches[index])
        break_if(rest < tiles)
        index += 1
        rest -= tiles
    calls = _pointer(dispatches[index].calls)
    for i in loop(0, 2 * dispatches[index].length, 2):
        call(calls.follow(i, U8).address, calls.follow(i + 1, U8), rest, thread)


class _Range:
    """The tiles that one thread has left. A word that is tagged with an earlier phase means its whole share."""

    def __init__(self, shared: Pointer, phase: Value, tiles: Value, owner: Value) -> None:
        self._place = shared + _RANGES + owner * _RANGE_STRIDE
        self._tag = phase + 1
        threads = shared[_THREADS]
        self._word = word = atomic_load(self._place)
        tag = word >> 2 * _TILE_BITS
        first, end = ((tiles * share + threads - 1) // threads for share in (owner, owner + 1))
        self.next = select(tag < self._tag, first, word >> _TILE_BITS & _TILE_MASK)
        self.end = select(tag < self._tag, end, select(tag == self._tag, word & _TILE_MASK, 0))

    def try_set(self, first: Value, end: Value) -> Value:
        """Compare and swap. Returns false if another thread has changed the range since it was read."""
        word = (self._tag << _TILE_BITS | first) << _TILE_BITS | end
        return compare_and_swap(self._place, self._word, word) == self._word


def _work_and_steal(
    shared: Pointer, phase: Value, dispatches: Records, first: Value, tiles: Value, thread: Value
) -> None:
    """Run this thread's tiles and then steal from the others, until no tile is left to take."""
    finished = Var(0)
    distance = Var(0)
    with forever():
        break_if(distance == shared[_THREADS])
        theirs = _Range(shared, phase, tiles, (thread + distance) % shared[_THREADS])
        left = theirs.next < theirs.end
        own = distance == 0
        with when(left & own), when(theirs.try_set(theirs.next + 1, theirs.end)):
            _run_tile(dispatches, first + theirs.next, thread)
            finished += 1
        middle = (theirs.next + theirs.end) // 2
        with when(left & ~own), when(theirs.try_set(theirs.next, middle)):
            _Range(shared, phase, tiles, thread).try_set(middle, theirs.end)  # nobody touches an empty range
            distance.set(0)
        with when(~left):
            with when(finished > 0):
                atomic_add(shared + _DONE, finished)
                finished.set(0)
            distance += 1


class _IdlePrefetcher:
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
            self._end.set(self._next + minimum(share, _MAX_AHEAD))

    def spin(self) -> None:
        with when(self._next >= self._end):
            self._target.relax()
        with when(self._next < self._end):
            for line in range(4):
                prefetch(Pointer.at(self._next, U8) + 64 * line)
            self._next += 4 * 64


def _run_phases(target: Target, shared: Pointer, thread: Value) -> None:
    phases = Records(shared.follow(_TABLE, U8).op, PHASE)
    goal = Var(0)
    prefetcher = _IdlePrefetcher(target)
    target.flush_subnormals(True)
    for p in loop(shared[_PHASES]):
        dispatches = Records(_pointer(phases[p].dispatches).op, DISPATCH)
        tiles = Var(0)
        for j in loop(phases[p].count):
            tiles += _tiles(dispatches[j])
        tiles -= phases[p].first + phases[p].last
        _work_and_steal(shared, p, dispatches, phases[p].first, tiles.get(), thread)
        goal += tiles
        prefetcher.aim(phases[p], thread, shared[_THREADS])
        _wait(shared, lambda: atomic_load(shared + _DONE) >= goal, prefetcher.spin)
    target.flush_subnormals(False)


@routine(I64, None, None)
def _run_as_leader(target: Target, shared: Pointer, table: Value, phases: Value) -> None:
    step = shared[_STEPS] + 1
    shared[_TABLE] = table
    shared[_PHASES] = phases
    shared[_STEPS] = step
    shared[_DONE] = 0
    for thread in loop(shared[_THREADS]):
        shared[_RANGES + thread * _RANGE_STRIDE] = 0
    atomic_add(shared + _OPEN, step)
    _run_phases(target, shared, Var(0))
    atomic_add(shared + _OPEN, -step)
    _wait(shared, lambda: atomic_load(shared + _INSIDE) == 0, target.relax)


@routine(I64, None)
def _run_as_worker(target: Target, shared: Pointer, thread: Value) -> None:
    """Join each step as it starts, and return to Python once none has started for a while."""
    last_step = Var(0)
    spins = Var(0)
    with forever():
        step = atomic_load(shared + _OPEN)
        with when(step > last_step):
            atomic_add(shared + _INSIDE, 1)
            with when(atomic_load(shared + _OPEN) == step):
                _run_phases(target, shared, thread)
            atomic_add(shared + _INSIDE, -1)
            last_step.set(step)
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


def _serve(signal: _Signal, work: Callable[[int, int], None], shared: NDArray[np.int64], thread: int) -> None:
    while True:
        with signal:
            signal.wait_for(lambda: signal.running or signal.closed)
            if signal.closed:
                return
        work(shared.ctypes.data, thread)


class ThreadPool:
    """The caller is one of the threads. The others sleep in Python while there is nothing to do."""

    def __init__(self, library: Library, threads: int) -> None:
        self.threads = threads
        words = np.zeros(_RANGES + (threads + 1) * _RANGE_STRIDE, np.int64)
        self._shared = words[-words.ctypes.data % (8 * _RANGE_STRIDE) // 8 :]
        patience = _SPINS_BEFORE_YIELD if threads <= usable_cores() else 0
        self._shared[[_THREADS, _PATIENCE, _YIELD, _NAP, _NAP_LENGTH]] = threads, patience, *_ways_to_wait()
        self._address = self._shared.ctypes.data
        self._run_as_leader = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(library.address(_run_as_leader()))
        work = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 2)(library.address(_run_as_worker()))
        self._signal = _Signal()
        self._turn = threading.Lock()  # a compiler's thread repacks weights between two steps
        forks.finalize(self, self._signal.close)
        for thread in range(1, threads):
            arguments = self._signal, work, self._shared, thread
            threading.Thread(target=_serve, args=arguments, name=f"puna worker {thread}", daemon=True).start()

    def run(self, table: int, phases: int) -> None:
        with self._turn:
            with self._signal:
                self._signal.running = True
                self._signal.notify_all()
            try:
                self._run_as_leader(self._address, table, phases)
            finally:
                self._signal.running = False
