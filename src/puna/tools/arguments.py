"""Refuses an argument of the wrong kind before a public function has done any of its work."""

import errno
import inspect
import os
import reprlib
from collections.abc import Callable, Sequence
from functools import wraps
from types import NoneType, UnionType
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

import numpy as np

from puna.errors import RequestError

P = ParamSpec("P")
T = TypeVar("T")

_STAND_INS: dict[Any, tuple[type, ...]] = {bool: (int, np.bool_, NoneType), int: (np.integer,), Sequence: (np.ndarray,)}


def checking_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Holds each to the classes in its annotation. What is inside a collection is left to the function."""
    signature = inspect.signature(function)

    @wraps(function)
    def checking(*arguments: P.args, **keywords: P.kwargs) -> T:
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            _check(name, value, _classes(signature.parameters[name].annotation))
        return function(*arguments, **keywords)

    return checking


def check_path(path: str | os.PathLike[str], what: str) -> None:
    """Refuse what no file can be called."""
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        if not isinstance(error, OSError) or error.errno == errno.ENAMETOOLONG:
            shown = reprlib.repr(os.fspath(path))
            raise RequestError(
                f"{what} cannot be {shown}: it is too long, or has a character that no path can"
            ) from error


def _check(name: str, value: object, classes: list[type]) -> None:
    if not any(isinstance(value, (cls, *_STAND_INS.get(cls, ()))) for cls in classes):
        wanted = " or ".join(dict.fromkeys(cls.__name__ for cls in classes if cls is not NoneType))
        raise RequestError(f"{name} must be of the type {wanted}, not {type(value).__name__}")
    if os.PathLike in classes and isinstance(value, str | os.PathLike) and name != "chat_template":  # which may be text
        check_path(value, name)


def _classes(annotation: Any) -> list[type]:
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        return [cls for member in get_args(annotation) for cls in _classes(member)]
    if origin is Literal:
        return list(map(type, get_args(annotation)))
    return [object if annotation is Any else origin or annotation]
