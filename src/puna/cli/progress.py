"""Shows how far a long job has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import click

from puna.cli.tables import amount
from puna.cli.terminal import note, one_line

if TYPE_CHECKING:
    from puna.store.progress import ProgressEvent, Report


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """A progress callback whose bar appears only if it is called."""
    with ExitStack() as stack:
        bar = None

        def advance(done: int, total: int) -> None:
            nonlocal bar
            if bar is None:
                bar = stack.enter_context(click.progressbar(length=total, label=label, file=sys.stderr))
            bar.update(done - bar.pos)
            if done == total:
                stack.close()
                bar = None

        yield advance


@contextmanager
def progress_steps() -> Iterator["Report"]:
    """Each step gets a line, with a bar if it has a size and this is a terminal."""
    with ExitStack() as stack:
        status = ""
        bar = None
        finished: set[str] = set()

        def report(event: "ProgressEvent") -> None:
            nonlocal status, bar
            if event.status in finished:
                return
            if event.status != status:
                stack.close()
                status = event.status
                bar = None
                if event.total:
                    label = f"{one_line(status)} ({amount(event.total)})"
                    bar = stack.enter_context(click.progressbar(length=event.total, label=label, file=sys.stderr))
                else:
                    note(status)
            if bar is not None:
                bar.update(event.completed - bar.pos)
            if event.digest and event.completed == event.total:
                finished.add(status)

        yield report
