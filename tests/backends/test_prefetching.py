"""Results cannot show what is prefetched, so here each prefetch marks its byte instead."""

import ctypes
from dataclasses import replace

import pytest

from puna.backends.cpu import prefetching
from puna.backends.cpu.target import choose
from puna.kernels.ir import ADDRESS, I64, U8
from puna.kernels.language import loop, trace
from puna.kernels.native import compile_object, host, load_object
from puna.kernels.values import Pointer, constant
from puna.system import Reserved

SIZE = 1 << 20


@pytest.fixture
def fetched(monkeypatch):
    """Gives the lines that a kernel prefetches."""
    monkeypatch.setattr(prefetching, "prefetch", lambda place: place.__setitem__(0, 1))

    def run(body):
        memory = Reserved(SIZE).bytes
        kernel = trace(lambda start: body(Pointer(start.op, U8)), [ADDRESS])
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(load_object(compile_object(kernel, host())))(memory.ctypes.data)
        return memory.reshape(-1, 64).any(axis=1)

    return run


@pytest.mark.parametrize(("streams", "step"), [(1, 64), (1, 58), (8, 512), (8, 461), (8, 288)])
def test_no_line_of_a_long_sequence_is_missed(fetched, streams, step):
    def read(memory):
        prefetcher = prefetching.Prefetcher(replace(choose(), streams=streams), memory + 1000, constant(I64, step))
        for _ in loop(SIZE // 2 // step):
            prefetcher.fetch(1)

    lines = fetched(read)
    assert lines[(80 << 10) // 64 : SIZE // 2 // 64].all() and not lines[(SIZE // 2 + (80 << 10)) // 64 :].any()


@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize("size", [32, 128])
def test_a_rotation_covers_as_many_pages_as_are_read(fetched, count, size):
    def read(memory):
        rotation = prefetching.RoundRobinPrefetcher([memory + 16384 * i for i in range(4)], constant(I64, count), 8192)
        for _ in loop(count * 8192 // size):
            rotation.fetch(size)

    halves = fetched(read)[: 4 * 256].reshape(4, 2, 128)
    assert halves[:count, 0].all() and not halves[count:].any() and not halves[:, 1].any()
