"""Runs a stage's parts and saves what they give at once. It imports nothing of puna's, which may be what is broken."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path

import psutil

VERSION = 1  # of the saved results
RECORD = "\x1e"  # begins a worker's line of JSON; all its other output is the part's log
_LOG_LINES = 200


@dataclass(frozen=True)
class Setup:
    """What every part is given. `work` is the folder for models and kernels."""

    driver: str
    tiny: bool
    exhaustive: bool
    work: str


@dataclass(frozen=True)
class Part:
    """`function` is "module.name" in this package. A `tool` is the command under which the process runs."""

    name: str
    function: str
    arguments: list = field(default_factory=list)
    tool: list = field(default_factory=list)


def function_named(dotted):
    module, name = dotted.split(".")
    return getattr(import_module(f"{__package__}.{module}"), name)


class Results:
    """A stage's file, which is whole and up to date whenever the run is cut off."""

    def __init__(self, path, setup):
        self._path = path
        self._lock = threading.Lock()
        self._heading = {"version": VERSION, "stage": path.stem, "device": setup.driver, "tiny": setup.tiny}
        self._parts = {}
        self._save()

    def update(self, name, row=None, **facts):
        with self._lock:
            part = self._parts.setdefault(name, {"name": name, "verdict": "unfinished", "rows": []})
            part["rows"] += [row] * bool(row)
            part |= facts
            self._save()
            if row:
                print(f"{'':<8}{name}: {json.dumps(row)}", flush=True)
            if "verdict" in facts:
                cause = facts.get("error", "").strip().rpartition("\n")[2]
                print(f"{facts['verdict']:<8}{name}{cause and ': '}{cause}", flush=True)

    def verdicts(self):
        return Counter(part["verdict"] for part in self._parts.values())

    def _save(self):
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(self._heading | {"parts": list(self._parts.values())}, indent=1), "utf-8")
        partial.replace(self._path)


class Worker:
    """A process that is replaced after any failure, since a kernel's fault spoils a CUDA context for good."""

    def __init__(self, setup, results, reused):
        self._setup = setup
        self._results = results
        self._reused = reused
        self._process = None

    def run(self, part, seconds):
        start = time.monotonic()
        log = deque(maxlen=_LOG_LINES)
        self._process = self._process or self._start(part.tool)
        watchdog = threading.Timer(seconds, self._kill)
        watchdog.start()
        try:
            self._results.update(part.name)
            outcome = self._outcome(part, log)
        finally:
            watchdog.cancel()
        elapsed = time.monotonic() - start
        if outcome["verdict"] == "crashed" and elapsed >= seconds:
            outcome = {"verdict": "late", "error": f"stopped after {seconds:.0f} s"}
        self._results.update(part.name, seconds=round(elapsed, 1), log="".join(log), **outcome)

    def close(self):
        if self._process:
            self._kill()
            self._process.communicate()
            self._process = None

    def _start(self, tool):
        command = [*tool, sys.executable, "-u", "-X", "faulthandler", "-m", f"{__package__}.worker"]
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        own = {"PYTHONPATH": path, "PUNA_HOME": self._setup.work, "TMPDIR": self._setup.work, "OMP_NUM_THREADS": "1"}
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=os.environ | own, encoding="utf-8", errors="replace", **streams)

    def _outcome(self, part, log):
        with suppress(OSError):  # a process that has died leaves its reason in the log
            print(
                json.dumps([part.function, asdict(self._setup), part.arguments]), file=self._process.stdin, flush=True
            )
        outcome = self._listen(part, log)
        if outcome and outcome["verdict"] == "passed" and self._reused and not part.tool:
            return outcome
        # A tool gives its findings in its status, once the process has ended.
        with suppress(OSError):
            self._process.stdin.close()
        with self._process.stdout as rest:
            log += rest
        status = self._process.wait()
        self._process = None
        if outcome and (not status or outcome["verdict"] != "passed"):
            return outcome
        verdict = "wrong" if outcome and part.tool and status > 0 else "crashed"
        return {"verdict": verdict, "error": f"the process ended with status {status}; see its log"}

    def _listen(self, part, log):
        for line in self._process.stdout:
            text, marked, record = line.partition(RECORD)
            log += [text] * bool(text)
            if marked and record.endswith("\n"):
                kind, content = json.loads(record, parse_constant=str)  # JSON has no NaN
                if kind == "outcome":
                    return content
                self._results.update(part.name, content)
        return None

    def _kill(self):
        with suppress(psutil.NoSuchProcess, AttributeError):  # it has just ended
            process = psutil.Process(self._process.pid)
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def run_parts(parts, setup, results, deadline, longest, workers, reused):
    """No part may take more than `longest` seconds, and those that the deadline leaves no time for are skipped."""
    waiting = deque(parts)

    def work(_):
        with closing(Worker(setup, results, reused)) as worker, suppress(IndexError):
            while (seconds := min(longest, deadline - time.monotonic())) > 0:
                worker.run(waiting.popleft(), seconds)

    with ThreadPoolExecutor(workers) as pool:
        try:
            list(pool.map(work, range(workers)))
        except KeyboardInterrupt:
            waiting.clear()
            raise
    for part in waiting:
        results.update(part.name, verdict="skipped", error="no time was left")
