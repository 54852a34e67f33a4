import os
import signal

import pytest

pytest_plugins = ["support.clients"]

# A shell starts background jobs with interrupts ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long sweeps")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory, worker_id):
    """A store for each worker and one kernel cache for the whole run, apart from the user's."""
    folder = tmp_path_factory.mktemp("home")
    if worker_id != "master" and os.name == "posix":
        kernels = tmp_path_factory.getbasetemp().parent / "kernels"
        kernels.mkdir(mode=0o700, exist_ok=True)
        (folder / "kernels").symlink_to(kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PUNA_HOME", str(folder))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        patch.setenv("PUNA_REGISTRY", "none")  # no test may reach Ollama's registry
        patch.delenv("OLLAMA_HOST", raising=False)  # nor the user's server
        patch.setenv("PUNA_DEVICE", "cpu")  # tests of GPUs name them
        yield
