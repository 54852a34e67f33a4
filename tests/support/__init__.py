"""Tiny models and oracles that the tests share."""

import numpy as np


def relative_error(actual, expected):
    """The length of the difference over the length of what was expected."""
    assert np.shape(actual) == np.shape(expected)
    return float(np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected))


def worst_row_error(actual, expected):
    """The largest relative error of any one row, which the other rows cannot dilute."""
    return max(map(relative_error, np.atleast_2d(actual), np.atleast_2d(expected)))
