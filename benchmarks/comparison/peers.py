"""The table of engines. Each entry opens one of them, given the `Testbed`.

To add a peer, give it an entry for each interface. Its engine needs only the jobs that it can do, with the arguments
and results of puna's: see `workers/puna_engine.py` for the interface `engine`, and `workers/puna_library.py` for the
others. A Python library is a script in `workers`, and a program is a subclass of `Engine`.
"""

import sys

from comparison.engines import PUNA, IkLlamaBench, OnnxRuntime, ResidentWorker
from comparison.programs import OllamaCommand, OllamaServer, PunaCommand, PunaServer

INTERFACES = ("engine", "python", "cli", "http")


def _puna_environment(bed):
    """It must not see the user's own models."""
    return {"PUNA_HOME": str(bed.scratch / "puna"), "OLLAMA_MODELS": str(bed.scratch / "none"), "PUNA_REGISTRY": "none"}


def _puna_library(bed):
    return ResidentWorker(bed.stack, "puna", "puna_library.py", sys.executable, bed.threads, _puna_environment(bed))


def _llama_cpp_library(bed):
    python = bed.llama_cpp.interpreter()
    return ResidentWorker(bed.stack, "llama-cpp-python", "llama_cpp_library.py", python, bed.threads, {})


def _ollama_server(bed):
    home = bed.scratch / "ollama"
    home.mkdir()
    return OllamaServer(bed.stack, bed.program("ollama"), home)


ENGINES = {
    "puna": {
        "engine": lambda bed: PUNA,
        "python": _puna_library,
        "cli": lambda bed: PunaCommand(_puna_environment(bed)),
        "http": lambda bed: PunaServer(bed.stack, _puna_environment(bed)),
    },
    "llama.cpp": {"engine": lambda bed: bed.llama_cpp},
    "ik_llama.cpp": {"engine": lambda bed: IkLlamaBench(bed.program("ik_llama.cpp"))},
    "onnxruntime": {"engine": lambda bed: OnnxRuntime()},
    "llama-cpp-python": {"python": _llama_cpp_library},
    "ollama": {"cli": lambda bed: OllamaCommand(bed.engine("ollama", "http")), "http": _ollama_server},
}
PEERS = [name for name in ENGINES if name != "puna"]
DEFAULT_PEERS = ("llama.cpp", "llama-cpp-python", "ollama")
