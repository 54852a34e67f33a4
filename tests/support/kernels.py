"""Kernels for processors that this one is not. It imports only what the emulated Python has."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np

from puna.backends import Memory
from puna.backends.cases import CASES, CompiledCase
from puna.backends.cases.harness import CaseBuilder
from puna.backends.cpu import CpuBackend
from puna.backends.cpu.calls import Library
from puna.backends.cpu.target import TARGETS
from puna.backends.cpu.thread_pool import ThreadPool
from puna.graph.build import build
from puna.graph.layout import Layout
from puna.graph.ops import Sample, SelectOutputs
from puna.graph.step import Step
from puna.graph.value import RowKind, Value, derive

SAMPLER = "the sampler"
# Every size of register tile, and runs that cross a page.
_STEPS = [
    [range(70), range(1)],
    *([range(0), range(n * (n - 1) // 2 + 1, n * (n + 1) // 2 + 1)] for n in range(1, 8)),
]
_CASES = {repr(case): case for case in CASES}


def results(name, backend):
    """What a back end makes of a case, or of the sampler, as an array for each step."""
    if name == SAMPLER:
        return _sampled(backend)
    compiled = CompiledCase(_CASES[name], backend)
    return [compiled.run(spans) for spans in _STEPS]


def tolerance(name):
    return 0 if name == SAMPLER else _CASES[name].tolerance


def _sampled(backend, rows=32, vocabulary=1003):
    builder = CaseBuilder()
    logits = Value(SelectOutputs(), (builder.rows(3 * builder.normal(rows, vocabulary)),), vocabulary, RowKind.OUTPUTS)
    step = Step(Layout(), rows, 8, vocabulary)
    memory = Memory([], np.zeros((1, 0), np.float32))
    program = backend.compile(build(logits, [derive(Sample(), logits, width=0)]), step, memory)
    step.token_count[0] = step.output_count[0] = rows
    step.tokens["id"] = step.outputs["token"] = step.outputs["random"] = np.arange(rows)
    step.masks[:] = 0x7BDEF7BD
    neutral = dict.fromkeys(("sample", "temperature", "top_p", "typical_p", "repeat_penalty"), 1)
    picks = []
    for settings in (
        {"temperature": 0},
        {},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.02},
        {"typical_p": 0.5},
        {"masked": 1},
    ):
        step.sampling[0] = tuple((neutral | settings).get(name, 0) for name in step.sampling.dtype.names)
        program.run()
        picks.append(step.picks["token"].copy())
    return picks


def routines(target, processor, names):
    """A target on some processor, and the routines that cases need there. Nothing is compiled or run."""
    target = replace(TARGETS[target], processor=processor)
    found = {}

    def note(library, routine):
        found[routine.key] = routine
        return 1

    with patch.object(Library, "address", note), patch.object(ThreadPool, "run", lambda *_: None):
        for name in names:
            results(name, CpuBackend(target, threads=1))
    return target, list(found.values())
