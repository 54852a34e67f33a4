"""The child process in which all work on a caller's schema or grammar is done, and all calls into llguidance.

It takes batches of tasks, and answers each in turn. Tasks are small, so that sending them never blocks, and a task asks
for whatever large input this process does not already have. The pipes join two of puna's own processes and nothing is
stored, so messages are pickles, in which a caller's input is only ever strings, numbers and containers.
"""

import os
import pickle
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from puna.errors import PunaError, RequestError
from puna.processes import deadline, limit_own_memory

MAX_SECONDS = 10.0  # of processor time for one task
BUILD_SECONDS = 1.0  # after which checking or compiling a grammar counts as slow
_ADDRESS_SPACE = 2 << 30  # for when the parent, which watches the memory in use, is not there

# The kinds of message to the parent.
STARTED = "started"
QUESTION = "question"
EXPECT = "expect"
RESULT = "result"

State = dict[Any, Any]  # what one workload keeps here between its tasks


def ask(question: object) -> Any:
    """What the running task's owner answers."""
    _tell(QUESTION, question)
    return pickle.load(sys.stdin.buffer)


def expect(seconds: float) -> None:
    """Begin a part of the running task that is not slow unless it takes longer than this."""
    _tell(EXPECT, seconds)


def run_call(state: State) -> bytes:
    """The task of `isolated`. Its result stays pickled until it reaches the caller."""
    function, arguments = pickle.loads(ask(None))
    expect(BUILD_SECONDS)
    return pickle.dumps(function(*arguments))


def _tell(kind: str, body: object) -> None:
    sys.stdout.buffer.write(pickle.dumps((kind, body)))
    sys.stdout.buffer.flush()


@contextmanager
def _own_deadline() -> Iterator[None]:
    """The parent ends a task that runs too long. This does so if the parent has been killed."""
    if sys.platform == "win32":
        with deadline(30 * MAX_SECONDS):
            yield
    else:
        signal.setitimer(signal.ITIMER_PROF, 2 * MAX_SECONDS)  # it counts processor time, and costs far less to set
        yield


def _outcome(function: Any, state: State, arguments: tuple[Any, ...]) -> object:
    try:
        with _own_deadline():
            return function(state, *arguments)
    except PunaError as error:
        return error
    except RecursionError:
        return RequestError("the schema or grammar nests too deeply; flatten it")
    except MemoryError:
        raise
    except Exception as error:
        return RequestError(f"the schema or grammar cannot be enforced: {type(error).__name__}: {str(error)[:300]}")


def main() -> None:
    limit_own_memory(_ADDRESS_SPACE)
    for module in ("llguidance", "puna.text.grammar.matchers", "puna.text.grammar.constraint"):
        import_module(module)
    _tell(STARTED, os.getpid())  # on Windows the process that the parent started may be only a launcher
    states = defaultdict[int, State](dict)
    with suppress(EOFError):
        while True:
            tasks, tenants = pickle.load(sys.stdin.buffer)
            for gone in states.keys() - tenants:
                del states[gone]
            for workload, function, arguments in tasks:
                _tell(RESULT, _outcome(function, states[workload], arguments))
