"""Check a target against the reference, since no project can try every processor."""

from puna.backends.cases import CASES
from puna.backends.cases.agreement import worst_error
from puna.backends.cpu import CpuBackend
from puna.backends.cpu.target import Target
from puna.errors import UnsupportedError

# Between them they use the dot products, byte shuffles and conversions in which targets differ, and compile quickly.
_CHECKS = ("MatMul MXFP4", "MatMul Q8_0", "Attention causal")


def verify(target: Target) -> None:
    backend = CpuBackend(target, threads=1)
    for case in (case for case in CASES if repr(case) in _CHECKS):
        if not worst_error(case, backend, ([range(tokens)] for tokens in (1, 5, 23))) <= case.tolerance:
            raise UnsupportedError(f"the {target.name} kernels give wrong results on this processor ({case})")
