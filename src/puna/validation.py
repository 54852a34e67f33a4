"""Checks of what callers pass to the public interface. msgspec checks the types, and a fault is a `RequestError`."""

import errno
import os
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from puna.errors import ContextError, RequestError

T = TypeVar("T")

MAX_INT32 = 2**31 - 1
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_INT32)]
Positive = Annotated[int, msgspec.Meta(ge=1)]
Flag = bool | int | None  # Not a text, since "false" is true.


def checked(value: object, type: type[T], what: str) -> T:
    """An argument as a type that msgspec knows. NumPy's numbers and arrays are welcome."""
    try:
        return msgspec.convert(msgspec.to_builtins(value, enc_hook=_plain, builtin_types=[bytes]), type)
    except (msgspec.ValidationError, TypeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"invalid {what}: {error}".replace("`$.", "`")) from error


def check_each(type: Any, /, **arguments: object) -> None:
    for name, value in arguments.items():
        checked(value, type, name)


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):  # It is NumPy's, which this module must not import.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be used here")


def refuse_unknown(given: Iterable[str], known: Collection[str], what: str) -> None:
    if unknown := [name for name in given if name not in known]:
        raise RequestError(f"there is no {what} {min(unknown)[:80]!r}; there are {', '.join(known)}")


def check_path(path: object, what: str) -> None:
    """Refuse what is no path, and a path that no file can have."""
    if not isinstance(path, str | os.PathLike):
        raise RequestError(f"{what} must be a text or a path, not {type(path).__name__}")
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        if not isinstance(error, OSError) or error.errno == errno.ENAMETOOLONG:
            shown = reprlib.repr(os.fspath(path))
            raise RequestError(
                f"{what} cannot be {shown}: it is too long, or has a character that no path can"
            ) from error


def check_optional_paths(**paths: object) -> None:
    for name, path in paths.items():
        if path is not None:
            check_path(path, name)


def check_callback(function: object, what: str = "progress") -> None:
    if function is not None and not callable(function):
        raise RequestError(f"{what} must be a function, not {type(function).__name__}")


def check_length(ids: list[int], context: int, what: str) -> None:
    if len(ids) > context:
        message = f"{what} has {len(ids)} tokens, but the context holds {context}; shorten it"
        raise ContextError(message, len(ids), context)


def check_ids(ids: list[int], vocabulary: int, what: str) -> None:
    if ids and not (min(ids) >= 0 and max(ids) < vocabulary):
        wrong = next(token for token in ids if not 0 <= token < vocabulary)
        raise RequestError(f"{what} has the token id {wrong}; this model's are 0 to {vocabulary - 1}")
