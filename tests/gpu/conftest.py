import os

import pytest

from puna.backends import devices
from puna.backends.gpu import webgpu

os.environ.setdefault("LP_NUM_THREADS", "1")  # Mesa's driver would take the cores of the other workers
webgpu._MOST_BINDINGS = 8  # as on Metal, and wgpu then refuses more


@pytest.fixture(autouse=True)
def without_the_first_use_check(monkeypatch):
    """It is slow without a GPU, and has tests of its own."""
    monkeypatch.setattr(devices, "verify", lambda device: None)
