"""The two engines as programs that do one job a process, and the model files that they share."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import click
import platformdirs
import psutil
from huggingface_hub import snapshot_download
from shapes import SHAPES, write_random_model

from puna.files import replacing
from puna.workshop.convert.api import convert

os.environ["PUNA_DEVICE"] = "cpu"  # as for the peers, even where a GPU could be used

CACHE = platformdirs.user_cache_path("puna-benchmarks", appauthor=False)
REPOSITORIES = {
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "marco": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
}


@dataclass(frozen=True)
class Engine:
    python: Path
    worker: str

    def run(self, job, *, watch_memory=False, environment=None, **arguments):
        """The job's result, with when its process `started` and, if that was watched, its peak `memory`."""
        command = [self.python, Path(__file__).with_name(self.worker), job]
        with tempfile.TemporaryFile() as log:
            started = time.time()
            peak = 0
            pipe = subprocess.PIPE
            with psutil.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=os.environ | (environment or {})) as p:
                with suppress(BrokenPipeError), p.stdin:
                    p.stdin.write(json.dumps(arguments, default=str).encode())
                while watch_memory and p.poll() is None:
                    peak = max(peak, _resident(p))
                    time.sleep(0.002)
                result = p.stdout.read()
            if p.returncode:
                log.seek(0)
                raise click.ClickException(
                    f"{self.worker} {job} failed:\n{log.read().decode(errors='replace')[-2000:]}"
                )
        return json.loads(result) | {"started": started, "memory": peak}


def _resident(process):
    try:
        return sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])
    except psutil.NoSuchProcess:
        return 0


PUNA = Engine(Path(sys.executable), "puna_worker.py")


def find_peer(python):
    """Without a `python` that has it, llama-cpp-python is built once in an environment of its own."""
    if python is None:
        folder = CACHE / "peer"
        python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        ready = folder / "ready"
        if not ready.exists():
            click.echo(f"Building llama-cpp-python in {folder}; this takes some minutes", err=True)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            subprocess.run([python, "-m", "pip", "install", "llama-cpp-python"], stdout=sys.stderr, check=True)
            ready.touch()
    return Engine(python, "peer_worker.py")


def checkpoint(model):
    return snapshot_download(REPOSITORIES[model], allow_patterns=["*.json", "model.safetensors"])


def model_file(folder, name, peer):
    """The file for a name such as 1.7b-q4_k_m. If it is missing, puna converts it and llama.cpp quantizes it."""
    path = folder / f"{name}.gguf"
    (model, type) = name.split("-")
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        click.echo(f"Making {path}", err=True)
        if model == "random":
            write_random_model(SHAPES[type], path)
        elif type in ("f32", "f16"):
            convert(checkpoint(model), path, type)
        else:
            source = model_file(folder, f"{model}-f16", peer)
            with replacing(path) as partial:
                peer.run("quantize", source=source, out=partial, type=type)
    return path
