"""Runs one target's cases in a worker, and in another whenever that has died."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from puna.files import home


@dataclass
class Tally:
    cases: int = 0
    refusals: Counter = field(default_factory=Counter)
    faults: dict[str, str] = field(default_factory=dict)  # the first case of each kind
    slowest: tuple[float, str] = (0, "")


def run(name, seeds, seed, numbers):
    """`numbers` are those of the cases, counting up."""
    tally = Tally()
    numbers = iter(numbers)
    for number in numbers:
        with _worker(name, seeds, seed, number) as (worker, log):
            while number is not None:
                _count(tally, number, _ask(worker, log))
                number = next(numbers, None) if worker.returncode is None else None
    return tally


@contextmanager
def _worker(name, seeds, seed, first):
    """It has a home of its own, but shares the compiled kernels."""
    with tempfile.TemporaryDirectory(prefix="puna-fuzz-") as folder:
        (home() / "kernels").mkdir(0o700, parents=True, exist_ok=True)
        Path(folder, "kernels").symlink_to(home() / "kernels")
        environment = os.environ | dict.fromkeys(["PUNA_HOME", "HOME", "HF_HOME", "OLLAMA_MODELS", "TMPDIR"], folder)
        environment |= {"PUNA_DEVICE": "cpu", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
        command = [sys.executable, "-m", "fuzz.worker", name, Path(seeds).absolute(), str(seed), str(first)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[1]}
        path = Path(folder, "log")
        with (
            path.open("ab") as errors,
            path.open(errors="replace") as log,
            subprocess.Popen(command, stderr=errors, env=environment, bufsize=0, **pipes) as worker,
        ):
            yield worker, log


def _ask(worker, log):
    worker.stdin.write(b"\n")
    said = {"note": ""}
    for line in worker.stdout:
        if "seconds" in (said := said | json.loads(line)):
            return said | {"log": log.read()}
    status = worker.wait()
    text = log.read()
    where = text.rpartition("Current thread")[2].partition("\n  File ")[2].partition("\n")[0]
    return said | {"fault": f"the process ended with {status} at {where}", "detail": "", "log": text, "seconds": 0}


def _count(tally, number, said):
    case = f"case {number}: {said['note'][:3000]}"
    tally.cases += 1
    tally.refusals.update([said["refused"]] if "refused" in said else [])
    tally.slowest = max(tally.slowest, (said["seconds"], case))
    if fault := said.get("fault") or ("Traceback" in said["log"] and "a traceback was printed"):
        tally.faults.setdefault(fault, "\n".join([case, said.get("detail", ""), said["log"][-2500:]]))
