"""`puna serve`, started as a user starts it, on a free port of loopback."""

import os
import re
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from support.clients import TIMEOUT, Server
from support.command import COMMAND


@dataclass
class Running:
    process: psutil.Popen
    url: str
    log: Path
    http: Server

    def engines(self):
        """The processes that have a model open, as the spare one has not."""
        return [child for child in self.process.children() if _has_model(child)]

    def loaded(self):
        return [model["name"] for model in self.http.client.get("/api/ps").json()["models"]]

    def metric(self, name):
        return float(re.search(rf"^llamacpp:{name} (.+)$", self.http.client.get("/metrics").text, re.M)[1])


def _has_model(process):
    with suppress(psutil.NoSuchProcess):
        return any(re.search(r"\.gguf|/sha256-", mapped.path) for mapped in process.memory_maps())


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def eventually(condition):
    """Its first true value."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


@contextmanager
def serving(*arguments, **environment):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        inherited = {name: value for name, value in os.environ.items() if not re.match("OLLAMA_|PUNA_.*_KEY", name)}
        command = [*COMMAND, "serve", "--host", "127.0.0.1", "--port", "0", *map(str, arguments)]
        with log.open("wb") as file:
            process = psutil.Popen(command, stderr=file, env=inherited | {"OLLAMA_MODELS": folder} | environment)

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"listening on (\S+)\n", log.read_text())

        try:
            url = eventually(address)[1]
            with httpx.Client(base_url=url, timeout=TIMEOUT, trust_env=False) as client:
                yield Running(process, url, log, Server(client))
        finally:
            if process.poll() is None:
                process.terminate()
            process.wait(TIMEOUT)
            print(text := log.read_text())
        assert "Traceback" not in text and "Error" not in text
