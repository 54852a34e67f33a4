import os

import pytest

from puna.backends import devices

os.environ.setdefault("LP_NUM_THREADS", "1")  # Mesa's driver would take the cores of the other workers


@pytest.fixture(autouse=True)
def without_the_first_use_check(monkeypatch):
    """It is slow without a GPU, and has tests of its own."""
    monkeypatch.setattr(devices, "verify", lambda device: None)
