"""How far a back end is from the reference."""

from collections.abc import Iterable, Sequence

import numpy as np

from puna.backends import Backend
from puna.backends.cases.harness import Case, CompiledCase
from puna.backends.reference import ReferenceBackend


def worst_error(case: Case, backend: Backend, steps: Iterable[Sequence[range]]) -> float:
    """The largest relative error of some steps, or NaN."""
    both = CompiledCase(case, backend), CompiledCase(case, ReferenceBackend())
    results = ([compiled.run(spans) for compiled in both] for spans in steps)
    return float(np.max([np.linalg.norm(ours - right) / np.linalg.norm(right) for ours, right in results]))
