"""Reads multiple-choice questions from JSON Lines, a JSON list or CSV."""

import csv
import io
import json
import logging
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from puna.errors import RequestError
from puna.files import read_user_text

log = logging.getLogger("puna")

Rows = Iterable[tuple[str, Any]]  # each question as it was given, after where it was found

_NAMES = {
    "question": ("question", "query", "ctx"),
    "choices": ("choices", "options", "endings"),
    "answer": ("answer", "label", "gold"),
}
_CHOICE_COLUMN = re.compile(r"(?:(?:choice|option|ending)[ _]?)?([a-z])|(?:choice|option|ending)[ _]?(\d{1,3})")
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # the most that may stand above a header


class Question(NamedTuple):
    text: str
    choices: list[str]
    answer: int


class _Row(NamedTuple):
    place: str
    text: str
    choices: list[str]
    answer: str


def _numbered(first: int) -> Callable[[_Row], int]:
    return lambda row: int(found[1]) - first if (found := re.fullmatch(r"(\d{1,9})([.,]0+)?", row.answer)) else -1


def _lettered(row: _Row) -> int:
    return ord(found[1].lower()) - ord("a") if (found := re.fullmatch(r"\(?([A-Za-z])[.)]?", row.answer)) else -1


def _spelled(row: _Row) -> int:
    texts = [choice.strip() for choice in row.choices]
    return texts.index(row.answer) if row.answer in texts else -1


# The ways in which an answer names a choice.
STYLES = {"letter": _lettered, "from-0": _numbered(0), "from-1": _numbered(1), "text": _spelled}


def rows_of(path: Path) -> Rows:
    text = read_user_text(path)
    if text.lstrip().startswith("{"):
        lines = ((f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1))
        return ((place, _json(place, line)) for place, line in lines if line.strip())
    if text.lstrip().startswith("["):
        return ((f"{path}, question {number}", row) for number, row in enumerate(_json(str(path), text), 1))
    return _table(path, text)


def parse(rows: Rows, style: str | None) -> list[Question]:
    """Without `style`, it is the one that suits every answer."""
    if style is not None and style not in STYLES:
        raise RequestError(f"answers cannot be given as {style!r}; use one of {', '.join(STYLES)}")
    found = [_checked(place, row) for place, row in rows]
    if not found:
        raise RequestError("there are no questions")
    readings: dict[str, list[int]] = {name: [] for name in ([style] if style else STYLES)}
    for row in found:
        indices = {name: STYLES[name](row) for name in readings}
        suited = {name: readings[name] for name, index in indices.items() if 0 <= index < len(row.choices)}
        if not suited:
            raise RequestError(
                f"{row.place}: the answer {reprlib.repr(row.answer)} names none of the {len(row.choices)} choices"
                f" when answers are read as {' or '.join(readings)}"
            )
        readings = suited
        for name, answers in readings.items():
            answers.append(indices[name])
    answers, *others = readings.values()
    if any(other != answers for other in others):
        raise RequestError(f"the answers could be read as {' or '.join(readings)}; say which with the option `answers`")
    return [Question(row.text, row.choices, answer) for row, answer in zip(found, answers)]


def _json(place: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{place} is not JSON: {error}") from error


def _checked(place: str, row: Any) -> _Row:
    if not isinstance(row, Mapping):
        raise RequestError(f"{place} is not an object with a question, choices and an answer")
    fields = {str(key).strip().lower(): value for key, value in row.items()}
    text, choices, answer = (_field(place, fields, names) for names in _NAMES.values())
    if not isinstance(choices, list | tuple) or len(choices) < 2:
        raise RequestError(f"{place} needs a list of at least two choices")
    texts = [_text(place, "a choice", choice) for choice in choices]
    return _Row(place, _text(place, "its question", text), texts, _text(place, "its answer", answer).strip())


def _field(place: str, fields: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    for name in names:
        if name in fields:
            return fields[name]
    raise RequestError(f"{place} has no {names[0]}")


def _text(place: str, what: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise RequestError(f"{place} has {reprlib.repr(value)} for {what}; write it as text")
    return str(value)


def _table(path: Path, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    lines = io.StringIO(text)
    try:
        above, delimiter, names = _header(path, lines)
        choices = _choice_columns(path, names)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        for row in reader:
            place = f"{path}, line {above + reader.line_num}"
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                raise RequestError(f"{place} has more cells than the header; quote any text that holds {delimiter!r}")
            if any(cells):
                fields = dict.fromkeys(names, "") | dict(zip(names, cells))
                listed = [fields[name] for name in choices]
                while listed and not listed[-1]:  # this question has fewer choices than others
                    listed.pop()
                yield place, fields | {"choices": listed}
    except csv.Error as error:
        raise RequestError(f"{path} is not sound CSV: {error}") from error


def _header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Its line's number, its delimiter and its names."""
    for number, line in zip(range(1, _TITLE_LINES + 2), lines):
        for delimiter in _DELIMITERS:
            names = [
                name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            ]
            if all(set(names) & set(_NAMES[field]) for field in ("question", "answer")):
                if number > 1:
                    log.warning("%s has its header on line %d; what is above is not read", path, number)
                if len(named := list(filter(None, names))) > len(set(named)):
                    raise RequestError(f"{path} has two columns of one name; remove one")
                return number, delimiter, names
    raise RequestError(f"{path} is neither JSON Lines nor CSV with a header such as question,A,B,C,D,answer")


def _choice_columns(path: Path, names: list[str]) -> list[str]:
    """In the order of their letters or numbers, wherever they stand."""
    found = filter(None, map(_CHOICE_COLUMN.fullmatch, names))
    ranked = sorted((ord(match[1]) - ord("a") + 1 if match[1] else int(match[2]), match[0]) for match in found)
    if len(ranked) < 2 or ranked[0][0] > 1 or [rank - ranked[0][0] for rank, _ in ranked] != list(range(len(ranked))):
        raise RequestError(
            f"{path} needs a column for each choice, named A, B, C or choice1, choice2, with none missing"
        )
    return [name for _, name in ranked]
