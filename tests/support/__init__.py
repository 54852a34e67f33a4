"""Tiny models and oracles that the tests share."""

import numpy as np


def relative_error(actual, expected):
    """The length of the difference over the length of what was expected."""
    assert np.shape(actual) == np.shape(expected)
    return float(np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected))
