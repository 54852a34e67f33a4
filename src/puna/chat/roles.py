"""The roles that a template takes. Some templates build a control token from the role, so it cannot be free text."""

import re
import reprlib

from puna.errors import RequestError

STANDARD = ("system", "developer", "user", "assistant", "tool")
# What other APIs and model families call a tool's result.
_RESULTS = ("function", "ipython", "observation", "environment")
_MAX_LENGTH = 1024

_WORD = r"""["'`]([A-Za-z][\w-]{0,63})["'`]"""
_ROLE = r"""[Rr]ole\w{0,16}["'\])]{0,3}(?: ?\| ?\w{1,16})?"""
_WORDS = rf"((?:{_WORD},? ?){{1,32}})"
# Each pattern's first group has the words that a template compares a role with, first in Jinja and then in Go.
_COMPARED = (
    rf"""{_ROLE} ?(?:[=!]=|(?:not )?in|, ?["'](?:equalto|eq|in)["'],) ?[\[(]? ?{_WORDS}""",
    rf"{_WORDS}[=!]= ?[\w.\[\"']{{0,32}}[Rr]ole",
    rf"\b(?:eq|ne) [\w$.]{{0,32}}[Rr]ole {_WORDS}",
    rf"\b(?:eq|ne) {_WORDS}[\w$.]{{0,32}}[Rr]ole",
)
# The same for a prefix of a role, as in Granite's "document 3".
_BEGINNINGS = (
    rf"{_ROLE}(?:\.startswith\(\(?|\[0?:\d+\] ?== ?){_WORDS}",
    rf"\bslice [\w$.]{{0,32}}[Rr]ole 0 \d+ ?\) {_WORDS}",
)
# A template that prints a role, by itself or joined to other text.
_WRITTEN = rf"""(?:\{{\{{-?|[+~]) ?[\w$.\["']{{0,32}}{_ROLE} ?(?:[+~]|-?\}}\}})"""


class Roles:
    """The standard roles, and those that a template's source compares a role with."""

    def __init__(self, source: str) -> None:
        source = " ".join(source.split())
        self._named = _words(_COMPARED, source)
        self._beginnings = _words(_BEGINNINGS, source)
        # GLM-4's template, for one, knows nothing of tools and writes each role as it is given.
        self._passes_results = "tool" not in self._named and bool(re.search(_WRITTEN, source))

    def checked(self, role: object, where: str) -> str:
        """Check a role, and return it as the template should get it."""
        if isinstance(role, str) and len(role) <= _MAX_LENGTH:
            if role in STANDARD or role in self._named or self.stem(role) != role or role in self._beginnings:
                return role
            if role in _RESULTS:
                return role if self._passes_results else "tool"
        known = dict.fromkeys([*STANDARD, *self._named, *self._beginnings])
        raise RequestError(f"{where} has the role {reprlib.repr(role)}; use one of {', '.join(known)[:400]}")

    def stem(self, role: str) -> str:
        """The part of a role that is the template's own word. Whatever follows it is the caller's text."""
        if role in STANDARD or role in self._named:
            return role
        return next((word for word in self._beginnings if role.startswith(word)), role)


def _words(patterns: tuple[str, ...], source: str) -> dict[str, None]:
    lists = (found[1] for pattern in patterns for found in re.finditer(pattern, source))
    return dict.fromkeys(word for each in lists for word in re.findall(_WORD, each))
