"""Check a GPU against the reference, since no project can try every card and driver."""

import numpy as np
from numpy.typing import NDArray

from puna.backends import Backend
from puna.backends.cases import CASES, Case, CompiledCase
from puna.backends.cases.agreement import worst_error
from puna.backends.cases.harness import CaseBuilder
from puna.backends.gpu import GpuBackend
from puna.backends.gpu.device import Device
from puna.backends.reference import ReferenceBackend
from puna.errors import DeviceError
from puna.graph import ops
from puna.graph.value import RowKind, Value, derive

# Between them they use every primitive, and each kind of workgroup.
_CHECKS = ("MatMul Q4_K", "MatMul MXFP4", "Norm centred", "ApplyRope halves", "Attention window")
_STEPS = [[range(70), range(3)], [range(70, 71)]]
_WRONG = 2e-3  # a relative error that rounding cannot explain, not even to float16


def _logits(builder: CaseBuilder) -> Value:
    vocabulary = builder.size(700, 32000)
    logits = Value(ops.SelectOutputs(), (builder.input(vocabulary, 3),), vocabulary, RowKind.OUTPUTS)
    builder.stores.append(derive(ops.Sample(), logits, width=0))
    return logits


SAMPLE = Case("Sample", "", _logits)


def draws(backend: Backend) -> NDArray[np.int32]:
    """Tokens picked greedily, and with the usual cuts."""
    compiled = CompiledCase(SAMPLE, backend)
    rows = compiled.prepare([range(3), range(9)])
    settings = compiled.step.sampling[:2]
    settings[["sample", "top_k", "top_p", "min_p", "typical_p", "repeat_penalty"]] = 1, 40, 0.95, 0.05, 1, 1
    settings["temperature"] = [0, 1.5]
    compiled.step.outputs["random"][:rows] = np.arange(rows) << 29
    compiled.program.run()
    return compiled.step.picks["token"][:rows]


def verify(device: Device) -> None:
    cases = (case for case in CASES if repr(case) in _CHECKS)
    wrong = [repr(case) for case in cases if not worst_error(case, GpuBackend(device), _STEPS) <= _WRONG]
    wrong += ["Sample"] * (not np.array_equal(draws(GpuBackend(device)), draws(ReferenceBackend())))
    if wrong:
        raise DeviceError(f"{device.name} gives wrong results ({', '.join(wrong)}); update its driver")
