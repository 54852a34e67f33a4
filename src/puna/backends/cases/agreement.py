"""How far a back end is from the reference."""

from collections.abc import Iterable, Sequence

import numpy as np

from puna.backends import Backend
from puna.backends.cases.rig import Case, Trial
from puna.backends.reference import ReferenceBackend


def worst_error(case: Case, backend: Backend, steps: Iterable[Sequence[range]]) -> float:
    """The largest relative error of some steps, or NaN."""
    trials = Trial(case, backend), Trial(case, ReferenceBackend())
    results = ([trial.run(spans) for trial in trials] for spans in steps)
    return float(np.max([np.linalg.norm(ours - right) / np.linalg.norm(right) for ours, right in results]))
