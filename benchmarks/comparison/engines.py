"""The kinds of engine. All have `run(method, **arguments)`, which does one job and returns a dict of numbers."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import click
import psutil

from comparison.model_files import CACHE
from comparison.workers.protocol import Unsupported, timed

os.environ["PUNA_DEVICE"] = "cpu"  # as for the peers, even where a GPU could be used

_WORKERS = Path(__file__).with_name("workers")


class Engine:
    """A subclass has a method for each job that it can do, which is timed from the outside."""

    name: str

    def run(self, method, **arguments):
        return timed(self, method, arguments)

    def variants(self, method):
        """The configurations in which to do a job. The best of them counts."""
        return [self]


@dataclass(frozen=True)
class OneShotWorker(Engine):
    """A script in `workers`, which is started anew for each job."""

    name: str
    script: str
    python: Path | None = None
    settings: dict = field(default_factory=dict)  # further arguments of every job
    cold: bool = False  # whether each run has an empty PUNA_HOME, and so no compiled kernels

    def interpreter(self):
        return self.python or sys.executable

    def run(self, method, *, watch_memory=False, **arguments):
        """The result has the peak `memory` if that was watched, and counts `finished` from the start of the process."""
        command = [self.interpreter(), _WORKERS / self.script]
        with tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory() as home:
            environment = os.environ | ({"PUNA_HOME": home} if self.cold else {})
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            started = time.time()
            with psutil.Popen(command, env=environment, text=True, **pipes) as process:
                with suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(_request(method, self.settings | arguments))
                peak = _peak_memory(process) if watch_memory else 0
                line = process.stdout.read()
            result = _result("" if process.returncode else line, f"{self.name} failed at {method}", log)
        return result | {"finished": result.get("finished", started) - started, "memory": peak}


class LlamaCpp(OneShotWorker):
    """llama.cpp's C interface, as llama-cpp-python binds it."""

    def __init__(self, python=None, **fields):
        super().__init__(**{"name": "llama.cpp", "script": "llama_cpp_engine.py", "python": python} | fields)

    def interpreter(self):
        return self.python or _environment("peer", "llama-cpp-python")

    def variants(self, method):
        """Flash attention off and on, and for embeddings one text or eight in each batch."""
        batches = [{"together": 1}, {"together": 8}] if method == "embed" else [{}]
        settings = [self.settings | batch | {"flash": flash} for batch in batches for flash in (False, True)]
        return [replace(self, settings=each) for each in settings]


class OnnxRuntime(OneShotWorker):
    """ONNX Runtime on the published int8 export of all-MiniLM-L6-v2, with the texts sorted by length."""

    def __init__(self, **fields):
        super().__init__(**{"name": "onnxruntime", "script": "onnx_engine.py"} | fields)

    def interpreter(self):
        return _environment("onnxruntime", "onnxruntime", "tokenizers<1")

    def variants(self, method):
        return [replace(self, settings={"together": count}) for count in (8, 32)] if method == "embed" else []


class IkLlamaBench(Engine):
    """ik_llama.cpp's `llama-bench`, with run-time repacking and flash attention."""

    name = "ik_llama.cpp"

    def __init__(self, program):
        self._program = program

    def generate(self, path, threads, prompt, tokens, streams, sample):
        if streams > 1:
            raise Unsupported
        settings = ["-rtr", 1, "-fa", 1, "-r", 1, "-o", "json", "-p", prompt, "-n", 0, "-gp", f"{prompt},{tokens}"]
        command = [self._program, "-m", path, "-t", threads, *settings]
        output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
        prefill, decode = map(float, re.findall(r'"avg_ts": ([\d.]+)', output))  # it prints more than JSON
        return {"prefill": prefill, "decode": decode}


PUNA = OneShotWorker("puna", "puna_engine.py")


class ResidentWorker(Engine):
    """A script in `workers` that does every job in one process, which ends when `stack` is closed."""

    def __init__(self, stack, name, script, python, threads, environment):
        self.name = name
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command = [python, _WORKERS / script, str(threads)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = stack.enter_context(subprocess.Popen(command, env=os.environ | environment, text=True, **pipes))

    def run(self, method, **arguments):
        print(_request(method, arguments), file=self._process.stdin, flush=True)
        return _result(self._process.stdout.readline(), f"{self.name} failed at {method}", self._log)


def _request(method, arguments):
    return json.dumps({"method": method, "arguments": arguments}, default=str)


def _result(line, failure, log):
    if not line:
        log.seek(0)
        raise click.ClickException(f"{failure}:\n{log.read().decode(errors='replace')[-2000:]}")
    if (result := json.loads(line)) is None:
        raise Unsupported
    return result


def _peak_memory(process):
    """The most that the process and its children hold together, until it ends."""
    peak = 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]))
        time.sleep(0.002)
    return peak


@cache
def _environment(name, *packages):
    """The Python of an environment that has these packages. It is made only once."""
    folder = CACHE / name
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    ready = folder / "ready"
    if not ready.exists():
        click.echo(f"Installing {packages[0]} in {folder}; this may take some minutes", err=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", *packages], stdout=sys.stderr, check=True)
        ready.touch()
    return python
