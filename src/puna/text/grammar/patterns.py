"""Rewrites the regular expressions of schemas, which are written for JavaScript or Python, for llguidance."""

import re

from puna.text.grammar import formats

_ESCAPE = r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\[pPxu]\{[^{}]*\}|\\c[A-Za-z]|\\k<\w+>|\\."
_COUNT = r"\{(?:\d+(?:,\d*)?|,\d+)\}"
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\[:\w+:\]|\\.|[^\]\\])*+\]|\(\?<?[=!]|\(\?P=\w+\)|{_COUNT}|.", re.DOTALL)
_MEMBER = re.compile(rf"{_ESCAPE}|\[:\w+:\]|.", re.DOTALL)
_QUANTIFIER = re.compile(rf"[*+?]|{_COUNT}")
_BACK_REFERENCE = re.compile(r"\\[1-9]|\\k<\w+>|\(\?P=\w+\)")
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_ONE_CLASS = re.compile(r"\^(\[(?:\\.|[^\]\\])+\]|\\[dwsDWS]|[\w.])([+*])\$")

_ANYWHERE = {r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_OUTSIDE_CLASSES = _ANYWHERE | {"[^]": "(?s:.)", "[]": r"[^\s\S]", r"\Z": "$", "{": r"\{", "}": r"\}"}
_INSIDE_CLASSES = _ANYWHERE | {r"\b": r"\x08", "[": r"\[", "&": r"\&", "~": r"\~"}
_PYDANTIC_DECIMAL = "^(?!^[-+.]*$)[+-]?0*"


def respelled(pattern: str) -> str:
    """The same pattern, without the spellings that Rust's regex syntax lacks or reads in another way."""
    if pattern.startswith(_PYDANTIC_DECIMAL):
        return _decimal(pattern)
    return "".join(map(_respelled_token, _TOKEN.findall(pattern)))


def without_assertions(pattern: str) -> str:
    """A pattern that matches at least as much, with no look-around, word boundary or back-reference."""
    kept: list[str] = []
    depth = 0  # of the groups within a look-around
    removed = False
    for token in _TOKEN.findall(pattern):
        if depth or token in _LOOK_AROUND:
            depth += (token == "(" or token in _LOOK_AROUND) - (token == ")")
            removed = True
        elif token in (r"\b", r"\B") or (removed and _QUANTIFIER.fullmatch(token)):
            removed = True
        else:
            kept.append("(?s:.*)" if _BACK_REFERENCE.fullmatch(token) else token)
            removed = False
    return "".join(kept)


def with_length(pattern: str | None, least: int, most: int | None) -> str | None:
    """One pattern that also limits the length, if it is simple enough for that."""
    if pattern is None:
        repeated = "(?s:.)"
    elif not least and most is None:
        return pattern
    elif found := _ONE_CLASS.fullmatch(pattern):
        repeated = found[1]
        least = max(least, int(found[2] == "+"))
    else:
        return None
    return f"^{repeated}{{{least},{'' if most is None else most}}}$"


def _respelled_token(token: str) -> str:
    if token in _OUTSIDE_CLASSES:
        return _OUTSIDE_CLASSES[token]
    if token.startswith("[") and len(token) > 1:
        members = _MEMBER.findall(token[1:-1])
        return f"[{''.join(_INSIDE_CLASSES.get(member) or _character(member) for member in members)}]"
    return "{0" + token[1:] if token.startswith("{,") else _character(token)


def _character(token: str) -> str:
    if re.fullmatch(r"\\c[A-Za-z]", token):
        return rf"\x{ord(token[2]) % 32:02x}"
    if re.fullmatch(r"(\\u[dD][0-9a-fA-F]{3}){2}", token):  # a surrogate pair
        return bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be")
    return token


def _decimal(pattern: str) -> str:
    """pydantic 2.12 describes a Decimal with look-ahead, from which its limits can be read."""
    length = re.search(r"\]\{1,([1-9]\d?)\}", pattern)  # with the point
    places = re.search(r"\\\.\??\\d\{0,(\d\d?)\}", pattern)
    return formats.anchored(formats.decimal(int(length[1]) - 1 if length else None, int(places[1]) if places else None))
