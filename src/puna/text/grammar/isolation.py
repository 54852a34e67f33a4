"""Runs a function of a schema or grammar in a worker, where it can neither crash this process nor hold its GIL."""

import hashlib
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar, cast

from puna.text.grammar.callers import waiting_for_worker
from puna.text.grammar.pool import cancellation, shared_pool
from puna.text.grammar.tasks import BudgetError, Task, Workload
from puna.text.grammar.worker import run_call

T = TypeVar("T")

CACHE_BYTES = 8 << 20
_ENTRY_BYTES = 512  # the overhead of a cache entry


class _Results:
    """An LRU cache of results and budget errors, since an agent sends the same tools with every turn."""

    def __init__(self) -> None:
        self._entries = OrderedDict[bytes, bytes]()
        self._size = 0

    def get(self, key: bytes) -> bytes | None:
        with shared_pool().lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, result: bytes) -> None:
        with shared_pool().lock:
            if key not in self._entries and len(result) < CACHE_BYTES // 2:
                self._entries[key] = result
                self._size += len(result) + _ENTRY_BYTES
            while self._size > CACHE_BYTES:
                self._size -= len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES


_results = _Results()


def isolated(function: Callable[..., T], *arguments: object, answer: Callable[[Any], object] | None = None) -> T:
    """The function must depend only on its arguments and on what it asks `answer`, through `worker.ask`."""
    call = pickle.dumps((function, arguments))
    key = hashlib.sha256(call).digest()
    result = pickle.loads(_results.get(key) or _run(call, key, answer))
    if isinstance(result, BudgetError):
        raise result
    return cast(T, result)


def _run(call: bytes, key: bytes, answer: Callable[[Any], object] | None) -> bytes:
    has_asked = False

    def reply(question: object) -> object:
        nonlocal has_asked
        has_asked |= question is not None
        return answer(question) if answer and question is not None else call

    with waiting_for_worker() as cancelled:
        if cancelled():
            raise cancellation()
        workload = Workload(key, reply, cancelled)
        try:
            result: bytes = shared_pool().submit(Task(workload, run_call)).result()
        except BudgetError as error:
            result = pickle.dumps(error)
        finally:
            workload.quota.charge(-workload.granted)
    if not has_asked:
        _results.put(key, result)
    return result
