"""The time of each kernel launch in a real step, and of each operation by itself.

A launch's time is what it adds to a replay of the launches before it. So it runs in its true order and on its true
inputs, through any driver and with no profiler. Noise can make a very short one negative.
"""

import re
import time
from contextlib import contextmanager
from itertools import product
from unittest import mock

import numpy as np

from gpu_suite import models
from gpu_suite.checks import first_device
from gpu_suite.runner import Part
from puna.backends.cases import CASES
from puna.workshop.bench import operations

_REPLAY_SECONDS = 0.01
_MOST_REPLAYS = 200


class Spy:
    """Stands between a program and its device, and keeps the launches of the last step."""

    def __init__(self, device):
        self._device = device
        self._load = device.load
        self._record = device.record
        self._names = {}
        self.launches = []

    def load(self, key, trace):
        kernel = self._load(key, trace)
        self._names[id(kernel)] = " + ".join(re.findall(r"backends\.\w+\.([\w.]+)", key.partition("]")[0]))
        return kernel

    def record(self, launches):
        start = self._record(launches)

        def started():
            self.launches = launches
            start()

        return started

    def name(self, launch):
        return self._names[id(launch.kernel)]

    def microseconds(self, count, runs):
        """Of the step's first launches. The least of the runs is the one that was disturbed least."""
        start = self._record(self.launches[:count])
        once = self._seconds(start, 1)
        replays = max(1, min(_MOST_REPLAYS, int(_REPLAY_SECONDS / once)))
        # One recording holds all the replays, or the host's work in starting each would hide the short ones.
        start = self._record(self.launches[:count] * replays)
        return 1e6 * min(self._seconds(start, replays) for _ in range(runs))

    def _seconds(self, start, replays):
        began = time.perf_counter()
        start()
        self._device.read(self.launches[0].handles[0], 0, np.empty(1, np.uint32))  # waits for the launches
        return (time.perf_counter() - began) / replays


@contextmanager
def spying(setup):
    device = first_device(setup)
    spy = Spy(device)
    with mock.patch.multiple(device, load=spy.load, record=spy.record):
        yield spy


def steps(setup, model):
    """Runs steps of several sizes at several depths, and describes each as soon as it has run."""
    random = np.random.default_rng(0)
    for depth, rows in product(*(([0], [1, 20]) if setup.tiny else ([0, 8192], [1, 512, 16, 64]))):
        ids = random.integers(model.tokenizer.size, size=depth + rows).tolist()
        if depth:
            model.generate(ids[:depth], max_tokens=1)
        cached = model.generate(ids, max_tokens=1).usage.cached_tokens
        yield {"depth": cached, "rows": len(ids) - cached}


def each_launch(setup, name):
    with spying(setup) as spy, models.load_on_gpu(setup, name) as model:
        for step in steps(setup, model):
            ends = [spy.microseconds(count + 1, 1 if setup.tiny else 3) for count in range(len(spy.launches))]
            launches = [
                {"kernel": spy.name(launch), "grid": launch.grid, "microseconds": round(end - start, 1)}
                for launch, start, end in zip(spy.launches, [0, *ends], ends)
            ]
            yield step | {"microseconds": round(ends[-1], 1), "launches": launches}


def one_operation(setup, name):
    """At a real model's sizes, with the host's work and the copy of the result."""
    (case,) = (case for case in CASES if repr(case) == name)
    depths, counts, runs = ([0], [1], 1) if setup.tiny else ([0, 8192] if "Attention" in name else [0], [1, 16, 512], 3)
    yield from operations.sweep([case], {"device": setup.driver}, [1], depths, counts, runs)


def launch_parts(setup):
    yield from (Part(name, "launches.each_launch", [name]) for name in models.MODELS if name.startswith("4 layers"))
    yield from (Part(f"operation {case}", "launches.one_operation", [repr(case)]) for case in CASES)
