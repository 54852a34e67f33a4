"""One table of cases for every operation and weight format. It drives the tests, the timings and the support page."""

from puna.backends.cases import attention, recurrent, rows, weights
from puna.backends.cases.harness import Case, CompiledCase

CASES = [*weights.CASES, *rows.CASES, *attention.CASES, *recurrent.CASES]

__all__ = ["CASES", "Case", "CompiledCase"]
