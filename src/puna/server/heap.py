"""Gives the system back what a large request has used, since the budget counts that as free from then on."""

import ctypes
import gc
import sys
import threading

WORTH_TRIMMING = 32 << 20  # bytes that a request has used

_DELAY_SECONDS = 0.2  # in which the request's last references go, and others may end too
_pending = threading.Lock()


def trim_soon() -> None:
    if _pending.acquire(blocking=False):
        timer = threading.Timer(_DELAY_SECONDS, _trim)
        timer.daemon = True
        timer.start()


def _trim() -> None:
    """A failed request hangs on its exception's cycle of references, and glibc keeps freed pages for later."""
    _pending.release()
    gc.collect()
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
