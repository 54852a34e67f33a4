"""Client libraries, unmodified, against one server. They call home if they can, so they are imported only in isolation.

Nothing can be downloaded there, so the models must be in the Hugging Face cache; docs/clients.md has the commands.
"""

import asyncio
from importlib.util import find_spec

import pytest
from support.apart import require_isolation
from support.errands import CALLER, CHAT, EMBEDDER, FORECAST, QUESTION, RERANKER, TEXTS, THINKER, create
from support.serving import serving

import puna


class Apart(pytest.Module):
    def collect(self):
        require_isolation("tests/clients")
        if not find_spec("litellm"):
            pytest.skip("these need the extra `clients`", allow_module_level=True)
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Apart.from_parent(parent, path=module_path)


@pytest.fixture(scope="package")
def base_url(home):
    create(CALLER)
    create(THINKER)
    with serving(CHAT, EMBEDDER, RERANKER, "--threads", 1) as running:
        yield running.url


@pytest.fixture(scope="package")
def answer(base_url):
    """Python's greedy reply to the question."""
    with puna.load(CHAT, threads=1) as model:
        return model.chat(QUESTION, temperature=0)


@pytest.fixture(scope="package")
def reasoning(base_url):
    with puna.load(THINKER, threads=1) as model:
        reasoning = model.chat(QUESTION).reasoning
    assert reasoning
    return reasoning


@pytest.fixture(scope="package")
def vectors(base_url):
    with puna.load(EMBEDDER, threads=1) as model:
        return pytest.approx(model.embed(TEXTS), abs=1e-6)


@pytest.fixture
def cities():
    """Those that the tool was called with."""
    return []


@pytest.fixture
def weather(cities):
    def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return FORECAST

    return weather


@pytest.fixture(scope="package")
def wait():
    """The result of a coroutine, or the items of an asynchronous iterator. Clients keep connections on the one loop."""

    async def listed(items):
        return [item async for item in items]

    with asyncio.Runner() as runner:
        yield lambda work: runner.run(work if asyncio.iscoroutine(work) else listed(work))
