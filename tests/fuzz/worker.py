"""The process in which cases run, under caps on its memory and time. It reports in lines of JSON."""

import faulthandler
import json
import logging
import os
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import chdir
from itertools import count
from pathlib import Path

import puna
from fuzz import arguments, files, growth, models, requests, texts  # noqa: F401
from fuzz.case import TARGETS, Case, check_refusal

MEMORY = 6 << 30  # bytes of address space, for this process and each that it starts
CPU_SECONDS = 20  # for a case
WAITING_SECONDS = 240  # since it may have to compile kernels on a busy machine


def report(**fields):
    print(json.dumps(fields), flush=True)


def _refuse_network(event, _):
    """A mutated name must never be fetched."""
    if event in ("socket.getaddrinfo", "socket.connect"):
        raise PermissionError("the fuzzer has no network")


def _outcome(function, case):
    try:
        try:
            function(case)
        except puna.PunaError as error:
            check_refusal(error)
            return {"refused": re.sub(r"\d+", "N", str(error)[:50])}
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a library's panic is no Exception
        frames = traceback.extract_tb(error.__traceback__)
        last = ([frame for frame in frames if frame.filename.startswith(puna.__path__[0])] or frames)[-1]
        kind = str(error)[:60] if isinstance(error, AssertionError) else type(error).__name__
        detail = "".join([*traceback.format_list(frames[-4:]), f"{type(error).__name__}: {str(error)[:400]!a}"])
        return {"fault": f"{kind} in {Path(last.filename).name}, {last.name}", "detail": detail}
    return {}


def work(name, seeds, seed, first):
    """Runs a case for each line of input."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    sys.addaudithook(_refuse_network)
    warnings.simplefilter("error", RuntimeWarning)
    logging.getLogger("puna").addHandler(logging.NullHandler())
    logging.getLogger("puna.server").addHandler(logging.StreamHandler())
    faulthandler.enable()
    for alarm in (signal.SIGPROF, signal.SIGALRM):  # which show where they struck, and then end the process
        faulthandler.register(alarm, chain=True)
    for number, _ in zip(count(int(first)), sys.stdin):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.setitimer(signal.ITIMER_REAL, WAITING_SECONDS)
        began = time.process_time()
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            outcome = _outcome(TARGETS[name], Case(f"{name} {seed} {number}", seeds, report))
        report(seconds=time.process_time() - began, **outcome)


if __name__ == "__main__":
    work(*sys.argv[1:])
    os._exit(0)  # the processes of models and templates end with their input
