"""Ollama's keep_alive: seconds, or a duration in Go's notation."""

import math
import re

from puna.errors import RequestError

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})", re.ASCII)
_DURATION = re.compile(rf"[-+]?(?:(?P<bare>{_NUMBER})|(?:{_PART.pattern}){{1,8}})", re.ASCII)
_FOR_EVER = 1e9


def seconds(given: str | float) -> float:
    """Less than 0 is for ever."""
    if isinstance(given, str):
        if not (found := _DURATION.fullmatch(given.strip())):
            raise RequestError(f"keep_alive cannot be {given[:40]!r}; give seconds, or a duration such as 1h30m")
        length = float(found["bare"] or sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(given)))
        given = -length if "-" in given else length
    return given if 0 <= given < _FOR_EVER else math.inf
