"""Progress reports and cancellation for long jobs."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from puna.errors import PunaError


@dataclass(frozen=True)
class ProgressEvent:
    """A step of a long job, as Ollama streams it. The last has the status "success"."""

    status: str
    digest: str = ""
    total: int = 0
    completed: int = 0


Report = Callable[[ProgressEvent], None]
SUCCESS = ProgressEvent("success")


class CancelledError(PunaError):
    """The caller stopped the job. What was downloaded is kept for the next try."""


def reporter(progress: Report | None, cancel: threading.Event | None) -> Report:
    """A callback that passes events on, and raises `CancelledError` at the first event after `cancel` is set."""

    def report(event: ProgressEvent) -> None:
        if cancel is not None and cancel.is_set() and event is not SUCCESS:
            raise CancelledError("the job was cancelled")
        if progress is not None:
            progress(event)

    return report
