"""What a target works with."""

import random
import reprlib
from contextlib import contextmanager
from pathlib import Path

import puna

TARGETS = {}
SETTINGS = {"threads": 1, "memory": 1 << 30, "device": "cpu"}  # of every load, which reserves that much
_LONGEST_MESSAGE = 20_000

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 600
_brief.maxlevel = 8
_brief.maxdict = 30
_brief.maxlist = 8


def target(function):
    """It is called with a Case, in an empty working folder."""
    TARGETS[function.__name__] = function
    return function


class Case(random.Random):
    def __init__(self, key, seeds, report):
        super().__init__(key)
        self.seeds = Path(seeds)
        self._report = report

    def note(self, *parts):
        """Say what the input is before using it, since that may end the process."""
        self._report(note=" ".join(map(_brief.repr, parts)))

    def seed_file(self, pattern):
        return self.choice(sorted(self.seeds.glob(pattern)))


def check_refusal(error):
    message = str(error)
    assert len(message) < _LONGEST_MESSAGE, f"the message is far too long: {message[:60]!a}"


@contextmanager
def refusable():
    """For a step after which the others are still worth taking."""
    try:
        yield
    except puna.PunaError as error:
        check_refusal(error)
