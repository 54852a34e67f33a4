"""A kernel's arguments may be nested in lists and tuples, which reach it in the same shape."""

from collections.abc import Callable
from typing import Any


def mapped(argument: Any, change: Callable[[Any], Any]) -> Any:
    """An argument with each of its leaves changed."""
    if not isinstance(argument, list | tuple):
        return change(argument)
    items = [mapped(item, change) for item in argument]
    return type(argument)(*items) if hasattr(argument, "_fields") else type(argument)(items)


def leaves(argument: Any) -> list[Any]:
    return [leaf for item in argument for leaf in leaves(item)] if isinstance(argument, list | tuple) else [argument]
