"""Sweeps of which a plain `pytest` runs only a few cases."""

import pytest


def sweep(cases, quick):
    """The cases as parameters, marked `slow` but for those in `quick`, which may also be a function of a case."""
    cases = list(cases)
    quick = list(filter(quick, cases)) if callable(quick) else quick
    assert quick and all(case in cases for case in quick), "the quick cases must be among the sweep's"
    return [
        pytest.param(*(case if type(case) is tuple else [case]), marks=() if case in quick else pytest.mark.slow)
        for case in cases
    ]
