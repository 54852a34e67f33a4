"""Sweeps of which a plain `pytest` runs only a few cases."""

import pytest


def sweep(cases, quick=None, every=1):
    """The cases as parameters, marked `slow` but for every nth, or for those that `quick` lists or accepts."""
    cases = list(cases)
    quick = list(filter(quick, cases)) if callable(quick) else quick or cases[::every]
    assert quick and all(case in cases for case in quick), "the quick cases must be among the sweep's"
    return [
        pytest.param(*(case if type(case) is tuple else [case]), marks=() if case in quick else pytest.mark.slow)
        for case in cases
    ]
