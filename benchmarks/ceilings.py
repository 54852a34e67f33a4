"""The most that this machine can read and multiply, and how much of each a model needs for a token."""

import ctypes
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import puna
from puna.backends.cpu.calls import routine
from puna.backends.cpu.dot_products import Operands
from puna.backends.cpu.target import supported
from puna.kernels.ir import F32, I32
from puna.kernels.language import fma, loop, pin, zeros
from puna.kernels.native import compile_object, load_object
from puna.kernels.values import Var
from puna.models.model_file import read_model
from puna.system import Reserved

_MEMORY = 1 << 30  # far more than any cache holds
_ROUNDS = 4_000_000
_STEPS = 8
_SUMS = 12  # enough independent sums to hide the instruction's latency
_STAGGER = 1040  # words, which keep the streams out of each other's cache sets


class Ceilings(NamedTuple):
    read: float  # bytes a second
    int8: float  # multiply-adds a second
    float32: float

    def __str__(self):
        read, int8, float32 = (rate / 1e9 for rate in self)
        return f"{read:.0f} GB/s read, {int8:.0f} G int8 and {float32:.0f} G float32 multiply-adds a second"


@routine(I32)
def _read(target, data, words, streams):
    total = Var(zeros(I32 * 16))
    length = words // streams
    for i in loop(0, length, 16):
        for stream in range(streams):
            total.set(total ^ data.load(i + stream * (length - _STAGGER), 16))
    data[0] = total


@routine(I32)
def _multiply_int8(target, data):
    vectors, tokens = target.integer_tile
    weights = [data.load(r * target.lanes, target.lanes) for r in range(vectors)]
    sums = {(r, t): Var(zeros(I32 * target.lanes)) for r in range(vectors) for t in range(tokens)}
    for i in loop(_ROUNDS):
        activations = [data + (i & 1) + t * _STEPS for t in range(tokens)]  # they move, so nothing can be hoisted
        operands = Operands(target.lanes, _STEPS, 15, lambda step: weights, activations)
        for cell, total in target.dot.add(operands, {cell: total.get() for cell, total in sums.items()}).items():
            sums[cell].set(total)
    for i, total in enumerate(sums.values()):
        data[i * target.lanes] = total


@routine(F32)
def _multiply_float32(target, data):
    x = zeros(F32 * target.lanes) + data[_SUMS * target.lanes]
    sums = [Var(data.load(i * target.lanes, target.lanes)) for i in range(_SUMS)]
    for _ in loop(_ROUNDS * _STEPS):
        for total in sums:
            total.set(pin(fma(x, x, total)))
    for i, total in enumerate(sums):
        data[i * target.lanes] = total


def _best_seconds(kernel, target, arrays):
    address = load_object(compile_object(kernel.trace(target), target.processor))
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
    best = math.inf
    with ThreadPoolExecutor(len(arrays)) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(function, [array.ctypes.data for array in arrays]))
            best = min(best, time.perf_counter() - start)
    return best


def measure_ceilings(threads):
    target = supported()[0]
    words = _MEMORY // threads // 4096 * 1024
    large = [Reserved(4 * words).bytes for _ in range(threads)]
    for array in large:
        array.fill(1)
    small = [Reserved(4096).bytes.view(np.int32) for _ in range(threads)]
    reading = min(_best_seconds(_read(words=words, streams=n), target, large) for n in (1, 2, 4, 8))
    steps = threads * _ROUNDS * _STEPS * target.lanes
    return Ceilings(
        threads * 4 * words / reading,
        steps * 4 * math.prod(target.integer_tile) / _best_seconds(_multiply_int8(), target, small),
        steps * _SUMS / _best_seconds(_multiply_float32(), target, small),
    )


class Needs:
    """Prefill counts the layers' matrices alone. Decode counts the weights that it reads, and the cache."""

    def __init__(self, path):
        file = read_model(path)
        plan = puna.fit(path)
        family = file.metadata.text("general.architecture")
        used, experts = (file.metadata.get(f"{family}.expert_{key}") or 1 for key in ("used_count", "count"))
        self.cache_per_token = plan.cache / plan.context
        self._multiplies = self._bytes = self._layer_bytes = 0
        for name, tensor in file.tensors.items():
            share = used / experts if "_exps." in name else 1
            if name != "token_embd.weight" or "output.weight" not in file.tensors:
                self._bytes += share * tensor.data.size
            if "blk." in name and len(tensor.shape) > 1:
                self._multiplies += share * math.prod(tensor.shape)
                self._layer_bytes += share * tensor.data.size

    def prefill_limit(self, ceilings):
        quantized = self._layer_bytes < 2 * self._multiplies
        return (ceilings.int8 if quantized else ceilings.float32) / self._multiplies

    def decode_limit(self, ceilings, depth, streams):
        return streams * ceilings.read / (self._bytes + streams * depth * self.cache_per_token)
