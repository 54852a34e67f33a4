"""Check a target against the reference, since no project can try every processor."""

import numpy as np

from puna.backends.cases import CASES, Trial
from puna.backends.cpu import CpuBackend
from puna.backends.cpu.target import Target
from puna.backends.reference import ReferenceBackend
from puna.errors import UnsupportedError

# Between them they use the dot products, byte shuffles and conversions in which targets differ, and compile quickly.
_CHECKS = ("MatMul MXFP4", "MatMul Q8_0", "Attention causal")


def verify(target: Target) -> None:
    backend = CpuBackend(target, threads=1)
    for case in (case for case in CASES if repr(case) in _CHECKS):
        native, reference = Trial(case, backend), Trial(case, ReferenceBackend())
        for tokens in (1, 5, 23):
            actual, expected = native.run([range(tokens)]), reference.run([range(tokens)])
            if not np.linalg.norm(actual - expected) <= case.tolerance * np.linalg.norm(expected):
                raise UnsupportedError(f"the {target.name} kernels give wrong results on this processor ({case})")
