import pytest
from support.tiny import tiny

import puna


@pytest.fixture
def path():
    return tiny("llama").gguf


@pytest.fixture
def model(path):
    with puna.load(path) as loaded:
        yield loaded
